// The device reads its clock after each operation, into a log of its own that is fetched only when
// full. So profiling never makes a step wait for the one before.
#include "kernels/profile.h"

#include <stdlib.h>

#include "config/base/memory.h"
#include "kernels/backend.h"

enum {
    LOG_ENTRIES = 1 << 18,
};

struct Profile {
    Report report;
    StepBatch batch; // It owns the sequences.
    Activity last;
    View log;         // [LOG_ENTRIES] nanoseconds.
    TimedSpan *spans; // Span i ends at reading i, and begins at the one before.
    int32_t count;
    uint64_t origin;
};

Status profile_open(Instance *instance, const char *path, Error *error) {
    Profile profile = {0};
    TRY(instance_allocate(instance, LOG_ENTRIES * sizeof(uint64_t), &profile.log, error));
    TRY(report_open(&profile.report, path, instance->device, error));
    profile.spans = memory_allocate(LOG_ENTRIES, sizeof *profile.spans);
    instance->profile = memory_copy(&profile, 1, sizeof profile);
    return STATUS_OK;
}

void profile_restart(Instance *instance) {
    instance->profile->count = 0;
}

static void empty_log(Instance *instance) {
    Profile *profile = instance->profile;
    AUTO_FREE uint64_t *times = memory_allocate(LOG_ENTRIES, sizeof *times);
    instance_download(instance, profile->log, times, profile->count * sizeof *times);
    profile->origin = profile->origin > 0 ? profile->origin : times[0];
    for (int32_t i = 1; i < profile->count; i++) {
        report_add(&profile->report, &profile->spans[i],
                   1e-9 * (double)(times[i - 1] - profile->origin),
                   1e-9 * (double)(times[i] - times[i - 1]));
    }
    profile->count = 0;
}

void profile_close(Instance *instance) {
    Profile *profile = instance->profile;
    if (profile != NULL) {
        empty_log(instance);
        report_close(&profile->report, stdout);
        free((void *)profile->batch.sequences);
        free(profile->spans);
        free(profile);
    }
}

void profile_mark(Instance *instance, Activity activity, Work work) {
    Profile *profile = instance->profile;
    uint64_t *log = view_address(profile->log);
    profile->last = activity;
    profile->spans[profile->count] = (TimedSpan){activity, profile->batch.row_count, work};
    instance->operations->read_clock(instance, log + profile->count++);
    if (profile->count == LOG_ENTRIES) {
        empty_log(instance);
        // The time that this took is the profile's own, so no span covers it.
        instance->operations->read_clock(instance, log + profile->count++);
    }
}

void profile_begin_step(Instance *instance, const StepBatch *batch) {
    Profile *profile = instance->profile;
    if (profile != NULL) {
        profile_mark(instance, ACTIVITY_IDLE, (Work){0});
        free((void *)profile->batch.sequences);
        profile->batch = *batch;
        profile->batch.sequences =
            memory_copy(batch->sequences, batch->sequence_count, sizeof *batch->sequences);
    }
}

// Its time counts towards the product that follows.
void profile_drop_rows(Instance *instance) {
    if (instance->profile != NULL && step_drops_rows(&instance->profile->batch)) {
        instance->profile->batch.row_count = instance->profile->batch.sample_count;
    }
}

const StepBatch *profile_batch(const Instance *instance) {
    return &instance->profile->batch;
}

int32_t profile_rows(const Instance *instance) {
    return instance->profile->batch.row_count;
}

Activity profile_residual_activity(const Instance *instance) {
    Activity last = instance->profile->last;
    return last >= ACTIVITY_ATTEND && last <= ACTIVITY_CONVOLVED ? ACTIVITY_ATTENTION_OUTPUT
                                                                 : ACTIVITY_DOWN;
}
