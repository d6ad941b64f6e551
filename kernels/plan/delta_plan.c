#include "kernels/plan/delta_plan.h"

#include "config/base/numbers.h"

static int32_t chunk_rows(const StepLimits *limits) {
    return limits->linear.heads > 0 ? LINEAR_CHUNK_ROWS : DELTA_CHUNK_ROWS;
}

// A prefill has at least two rows.
int32_t delta_chunk_capacity(const StepLimits *limits, int32_t rows, int32_t sequences) {
    return MIN(rows / 2, rows / chunk_rows(limits) + sequences);
}

void delta_plan(const StepLimits *limits, const AttentionSequence *sequences,
                int32_t sequence_count, DeltaPlan *plan) {
    for (int32_t i = 0; i < sequence_count; i++) {
        if (sequences[i].row_count == 1) {
            continue;
        }
        plan->prefills[plan->prefill_count++] = plan->chunk_count;
        for (int32_t offset = 0; offset < sequences[i].row_count; offset += chunk_rows(limits)) {
            plan->chunks[plan->chunk_count++] = (DeltaChunk){sequences[i], offset};
        }
    }
}
