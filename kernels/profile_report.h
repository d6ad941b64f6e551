// What a profile writes: a trace in Chrome's JSON format, which Perfetto opens, and a table.
#pragma once

#include <stdio.h>

#include "kernels/work.h"

// X(constant, name). The mixers lie together, from ACTIVITY_ATTEND to ACTIVITY_CONVOLVED.
#define FOR_EACH_ACTIVITY(X)                                                                       \
    X(ACTIVITY_LOAD_ADAPTER, "copy an adapter")                                                    \
    X(ACTIVITY_COPY_STATE, "copy a state")                                                         \
    X(ACTIVITY_MOVE_BLOCKS, "move blocks")                                                         \
    X(ACTIVITY_UPLOAD_BATCH, "copy the batch")                                                     \
    X(ACTIVITY_EMBED, "embed")                                                                     \
    X(ACTIVITY_QKV, "project QKV")                                                                 \
    X(ACTIVITY_ATTEND, "attend")                                                                   \
    X(ACTIVITY_MLA, "latent attention")                                                            \
    X(ACTIVITY_ATTEND_LINEAR, "linear attention")                                                  \
    X(ACTIVITY_CONVOLVED, "project and convolve")                                                  \
    X(ACTIVITY_PROJECT, "project")                                                                 \
    X(ACTIVITY_NORMALIZE, "normalize")                                                             \
    X(ACTIVITY_ATTENTION_OUTPUT, "project attention")                                              \
    X(ACTIVITY_GLU, "project gate and up")                                                         \
    X(ACTIVITY_DOWN, "project down")                                                               \
    X(ACTIVITY_MOE, "experts (estimated)")                                                         \
    X(ACTIVITY_UPLOAD_HISTORY, "copy a history")                                                   \
    X(ACTIVITY_UPLOAD_MASKS, "copy masks")                                                         \
    X(ACTIVITY_LOGITS, "project logits")                                                           \
    X(ACTIVITY_SAMPLE, "sample")                                                                   \
    X(ACTIVITY_POOL, "pool")                                                                       \
    X(ACTIVITY_IDLE, "idle")

typedef enum {
#define CONSTANT(constant, name) constant,
    FOR_EACH_ACTIVITY(CONSTANT)
#undef CONSTANT
} Activity;

enum {
    ACTIVITY_COUNT = ACTIVITY_IDLE + 1,
    REPORT_MOST_EVENTS = 2000000, // In the trace: some 200 MB. The table counts the rest too.
};

typedef struct {
    Activity activity;
    int32_t rows;
    Work work;
} TimedSpan;

typedef struct {
    int64_t calls;
    double seconds;
    double least_seconds; // At the device's peak rates.
    Work work;
} Total;

typedef struct {
    FILE *trace;
    const Device *device;
    int64_t events;
    Total totals[ACTIVITY_COUNT];
} Report;

Status report_open(Report *report, const char *path, const Device *device, Error *error);
// `start` counts from the start of the profile.
void report_add(Report *report, const TimedSpan *span, double start, double seconds);
void report_close(Report *report, FILE *table);
