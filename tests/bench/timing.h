// What the programs that time a backend's operations share.
#pragma once

#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "config/base/clock.h"
#include "config/base/memory.h"
#include "kernels/ops.h"
#include "kernels/sampling.h"
#include "kernels/work.h"

#define TIMING_LEAST_SECONDS 0.05

// Sequences that are all alike.
typedef struct {
    int32_t sequences;
    int32_t rows; // Of each.
    int32_t length;
} Load;

typedef struct {
    const char *name;
    void (*run)(void);
} Part;

static inline void require(Status status, const Error *error) {
    if (status != STATUS_OK) {
        fprintf(stderr, "%s: %s\n", program_invocation_short_name, error->message);
        exit(EXIT_FAILURE);
    }
}

// As format_pack, but a lattice, which cannot be written, gets random blocks of a like size.
static inline void pack_noise(Format format, const float *values, size_t count, char *packed) {
    if (format < FORMAT_IQ2_XXS) {
        format_pack(format, values, count, packed);
        return;
    }
    for (size_t i = 0; i < format_bytes(format, count); i++) {
        packed[i] = (char)sampling_mix(i);
    }
    for (size_t i = 0; i < count; i += format_block_size(format)) {
        format_pack(FORMAT_F16, &(float){values[i] / 64}, 1, packed + format_bytes(format, i));
    }
}

// On a device of its own.
static inline Instance *open_instance(DeviceKind kind, DeviceOptions options, Format format) {
    Device *device = NULL;
    Error error;
    require(device_open(kind, &options, &(Log){.level = LOG_LEVEL_WARNING}, &device, &error),
            &error);
    Instance *instance = instance_open(device, format);
    device_release(device);
    return instance;
}

// Runs those that the arguments name, or else all. Returns the program's status.
static inline int run_parts(const Part *parts, size_t count, int argc, char **argv) {
    for (int i = 1; i < argc; i++) {
        size_t index = 0;
        while (index < count && strcmp(parts[index].name, argv[i]) != 0) {
            index++;
        }
        if (index == count) {
            fprintf(stderr,
                    "%s: no part is named %s. The parts are:", program_invocation_short_name,
                    argv[i]);
            for (index = 0; index < count; index++) {
                fprintf(stderr, " %s", parts[index].name);
            }
            fputs("\n", stderr);
            return EXIT_FAILURE;
        }
        parts[index].run();
    }
    for (size_t index = 0; argc == 1 && index < count; index++) {
        parts[index].run();
    }
    return EXIT_SUCCESS;
}

// Blocks 1 to `count`. The caller frees them.
static inline int32_t *shuffled_blocks(int32_t count) {
    int32_t *blocks = memory_allocate((size_t)count, sizeof *blocks);
    for (int32_t i = 0; i < count; i++) {
        int32_t other = (int32_t)(sampling_uniform(i, 2) * (i + 1));
        blocks[i] = blocks[other];
        blocks[other] = i + 1;
    }
    return blocks;
}

static inline void finish_step(Instance *instance) {
    instance_fence(instance);
    const StepResult *results;
    Error error;
    require(instance_wait(instance, &results, &error), &error);
}

// The seconds that one `call` takes, in a step of many. The first step only warms up.
static inline double time_calls(Instance *instance, const StepBatch *batch,
                                void (*call)(void *context, int32_t index), void *context,
                                int32_t first_calls) {
    for (int32_t calls = first_calls;; calls *= 4) {
        double start = clock_seconds();
        instance_plan(instance, batch);
        for (int32_t i = 0; i < calls; i++) {
            call(context, i);
        }
        finish_step(instance);
        double seconds = clock_seconds() - start;
        if (seconds >= TIMING_LEAST_SECONDS && calls > first_calls) {
            return seconds / calls;
        }
    }
}

// With the share of the device's bandwidth or arithmetic, whichever binds it, if those are known.
static inline void print_rate(const Instance *instance, const char *name, Work work,
                              double seconds) {
    double bytes = work.bytes / seconds;
    double operations = work.operations / seconds;
    printf("  %-20s %8.1f us", name, 1e6 * seconds);
    if (instance->device->peak_bandwidth == 0) {
        printf(" %5.1f GB/s %4.0f GFLOP/s\n", bytes / 1e9, operations / 1e9);
        return;
    }
    double of_bandwidth = bytes / instance->device->peak_bandwidth;
    double of_arithmetic =
        instance->device->peak_arithmetic > 0 ? operations / instance->device->peak_arithmetic : 0;
    printf(" %5.2f TB/s %4.0f TFLOP/s %3.0f%% of %s\n", bytes / 1e12, operations / 1e12,
           100 * fmax(of_bandwidth, of_arithmetic),
           of_bandwidth > of_arithmetic ? "bandwidth" : "arithmetic");
}
