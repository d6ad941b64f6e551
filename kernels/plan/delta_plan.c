#include "kernels/plan/delta_plan.h"

#include "config/base/numbers.h"

// A prefill has at least two rows.
int32_t delta_chunk_capacity(int32_t rows, int32_t sequences) {
    return MIN(rows / 2, rows / LINEAR_CHUNK_ROWS + sequences);
}

void delta_plan(const AttentionSequence *sequences, int32_t sequence_count, DeltaPlan *plan) {
    for (int32_t i = 0; i < sequence_count; i++) {
        if (sequences[i].row_count == 1) {
            continue;
        }
        plan->prefills[plan->prefill_count++] = plan->chunk_count;
        for (int32_t offset = 0; offset < sequences[i].row_count; offset += LINEAR_CHUNK_ROWS) {
            plan->chunks[plan->chunk_count++] = (DeltaChunk){sequences[i], offset};
        }
    }
}
