// Low-rank adaptation (LoRA, arXiv 2106.09685). For a row whose sequence has an adapter, each part
// of a matrix gives
//
//   weights * input + bias + B * (A * input)
//
// The first product *shrinks* the input to the adapter's rank, and the second *expands* it. That
// holds for every matrix in every operation, but for an embedding and the groups of experts.
//
// An adapter is one run of memory, the same for every backend, so that one copy puts it in a slot
// of an instance. It begins with a LoraEntry for each of the instance's matrices. The rest is
// numbers in the format of the activations.
#pragma once

#include "config/base/bytes.h"
#include "config/base/numbers.h"
#include "kernels/instance.h"

enum {
    LORA_RANK_UNIT = 4, // Ranks are padded to it, with zeros.
};

typedef struct {
    int32_t first_rank; // Among the entry's. Parts may share theirs.
    int32_t rank;       // 0 if the part is not adapted.
    size_t b;           // The offset in bytes of B, transposed: [rank][lora_stride(its outputs)].
} LoraPart;

typedef struct {
    size_t a;     // The offset in bytes of the parts' A, stacked: [rank][inputs].
    int32_t rank; // Of them all.
    LoraPart parts[MATRIX_MAX_PARTS];
} LoraEntry;

static inline int32_t lora_stride(int32_t outputs) {
    return ROUND_UP(outputs, BACKEND_WIDTH_UNIT);
}

// The most that LoraEntry.rank may be.
static inline int32_t lora_stacked_rank(const StepLimits *limits) {
    return MATRIX_MAX_PARTS * ROUND_UP(limits->adapter_rank, LORA_RANK_UNIT);
}

// What is in a slot, or NULL for STEP_NO_ADAPTER.
static inline char *lora_slot(const Instance *instance, int32_t slot) {
    return slot != STEP_NO_ADAPTER
               ? instance->adapter_pool + (slot - 1) * instance->limits.adapter_bytes
               : NULL;
}

static inline const LoraEntry *lora_entry(const char *adapter, const Matrix *matrix) {
    return (const LoraEntry *)adapter + matrix->index;
}

// One part's, on its way into an adapter.
typedef struct {
    const float *a; // [rank][inputs]. It is stored once if it is also that of the part before.
    const float *b; // [rank][outputs], transposed, with any scale in it.
    int32_t rank;   // 0 if the part is not adapted.
} LoraFactors;

// These read only what is fixed once the weights are loaded, so any thread may call them.

// The size of an adapter that adapts nothing, and what a matrix adds at most if each part has
// `rank`.
size_t lora_empty_bytes(const Instance *instance);
size_t lora_matrix_bytes(const Instance *instance, const Matrix *matrix, int32_t rank);

// Makes the empty `adapter` one that adapts nothing, and then adapts one matrix at a time.
void lora_begin(const Instance *instance, Bytes *adapter);
void lora_append(const Instance *instance, const Matrix *matrix, const LoraFactors *parts,
                 Bytes *adapter);
