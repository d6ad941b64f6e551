// The bookkeeping of a backend that works in host memory and runs each operation as it is called.
// The reference and the CPU backend share it. It does hardly any arithmetic.
#pragma once

#include "kernels/backend.h"
#include "kernels/random_weights.h"

typedef struct {
    int32_t token; // Never STEP_LAST_SAMPLED.
    int32_t position;
    StepPlace place;
    const StepSequence *sequence;
} HostRow;

typedef struct {
    MatrixGroup shape;
    Matrix *members[];
} HostGroup;

static inline const Matrix *host_member(const MatrixGroup *group, int32_t index) {
    return ((const HostGroup *)group)->members[index];
}

// The first member of each host backend's instance.
typedef struct {
    Instance base;
    RandomStocks stocks;

    float *product; // [rows][outputs], from `gemm`, in scratch memory.
    float *steps;   // [rows][outputs], from `project_steps`.

    // The batch last planned.
    int32_t row_count;
    HostRow *rows;
    int32_t sequence_count;
    StepSequence *sequences;
    float *given;
    int32_t *blocks;
    size_t block_capacity;
    StepSample *samples;
    StepResult *results;
    int32_t *bans;
    TokenBias *biases;
    uint32_t *masks;
    StepPool *pools;
    int32_t pool_count;
    float *pooled; // [sequences][pooled_width]

    StepSpeculation *speculation; // Or NULL.

    int32_t *last_tokens; // [slot], and then the draft tokens.
    int32_t *accepted;    // [slot]
    uint32_t *histories;  // [slot][vocabulary], as sampling.h describes.
} Host;

typedef enum {
    HOST_KEYS,
    HOST_VALUES,
} HostKvPart;

// If the part's weights are to be random, gives it some. Returns those for the caller to free, or
// else NULL.
void *host_dummy_weights(Host *host, MatrixPart *part);

// The numbers of a row's embedding, or NULL if its token is an id.
const float *host_given_row(const Host *host, int32_t row);
// Its id, or 0 if it is given.
int32_t host_row_token(const Host *host, int32_t row);

typedef struct {
    int32_t begin;
    int32_t end;
} HostKeys;

// The positions that a row's queries see.
HostKeys host_visible(const Host *host, const Attention *attention, int32_t row);

static inline float *host_state(const Host *host, int32_t slot, int32_t offset) {
    return host->base.state_pool + (size_t)slot * host->base.limits.state_size + offset;
}

// After `row` has changed `count` floats of its sequence's state. Copies them to its checkpoint, if
// it has one.
void host_checkpoint(const Host *host, int32_t row, int32_t offset, int32_t count);
// Likewise, for the channels of a convolution from `first` up to `end`.
void host_checkpoint_channels(const Host *host, int32_t row, const Convolution *convolution,
                              int32_t first, int32_t end);
// The part of host_plan that takes StepSpeculation.
void host_plan_speculation(Host *host, const StepBatch *batch);

// Whether its state starts from zeros.
static inline bool host_sequence_begins(const StepSequence *sequence) {
    return sequence->length == sequence->row_count;
}

// Copies a move's page in one row of the pool. Returns the layer whose keys are then to be turned,
// or NULL.
const AttentionSpec *host_copy_block(const Host *host, int32_t row, const BlockMove *move);

static inline const AttentionSpec *host_spec(const Host *host, int32_t layer) {
    return &host->base.limits.attention[layer];
}

static inline const int32_t *host_blocks(const Host *host, const AttentionSpec *spec, int32_t row) {
    return host->rows[row].sequence->blocks[spec->group];
}

// The block_size * head_size numbers that hold one head of the token at `position` in `blocks`.
// Their order is the backend's own. A page is [keys, values][kv head] of such tiles, or one tile of
// latents. A vector that begins in a tile may be loaded whole.
char *host_kv_tile(const Host *host, const AttentionSpec *spec, const int32_t *blocks,
                   int32_t position, HostKvPart part, int32_t head);

uint32_t *host_history(const Host *host, int32_t slot);
// Of a sample that has one.
const uint32_t *host_mask(const Host *host, const StepSample *sample);

// Remembers that `sample` chose `token`.
void host_record_choice(const Host *host, const StepSample *sample, int32_t token);

// Operations of backend.h.
DeviceMemory host_memory(Device *device);
Status host_allocate(Device *device, size_t bytes, void **memory, Error *error);
void host_free(Device *device, void *memory);
void host_copy(Device *device, void *to, const void *from, size_t bytes, bool waits);
__typeof__(device_reserve) host_reserve;
__typeof__(device_unreserve) host_unreserve;
__typeof__(device_commit) host_commit;
__typeof__(device_decommit) host_decommit;
void host_close(Instance *instance);
Status host_prepare(Instance *instance, Error *error);
void host_read_clock(Instance *instance, uint64_t *nanoseconds);
void host_project_steps(Instance *instance, View input, const Matrix *matrix);
void host_clip_input(Instance *instance, View input, const Matrix *matrix);
void host_clip_product(Instance *instance, const Matrix *matrix);
__typeof__(instance_load_matrix_group) host_load_matrix_group;
__typeof__(instance_plan) host_plan;
__typeof__(instance_run) host_run;
__typeof__(instance_fence) host_fence;
__typeof__(instance_wait) host_wait;
__typeof__(op_set_history) host_set_history;
__typeof__(op_set_masks) host_set_masks;
__typeof__(op_add_given) host_add_given;
void host_add_positions(Instance *instance, View positions, View residual);
__typeof__(op_pool) host_pool;
__typeof__(op_copy_rows) host_copy_rows;
__typeof__(op_draft) host_draft;
__typeof__(op_advance) host_advance;
__typeof__(instance_drafts) host_drafts;
__typeof__(op_void_draft) host_void_draft;
__typeof__(op_accept) host_accept;
void host_copy_strided(Device *device, const StridedCopy *copy, bool to_host);

// Those that no backend has to add to.
#define HOST_DEVICE_OPERATIONS                                                                     \
    .memory = host_memory, .allocate = host_allocate, .free = host_free, .copy = host_copy,        \
    .reserve = host_reserve, .unreserve = host_unreserve, .commit = host_commit,                   \
    .decommit = host_decommit, .pin = host_allocate, .unpin = host_free,                           \
    .copy_strided = host_copy_strided
#define HOST_OPERATIONS                                                                            \
    .close = host_close, .load_matrix_group = host_load_matrix_group, .run = host_run,             \
    .fence = host_fence, .wait = host_wait, .set_history = host_set_history,                       \
    .set_masks = host_set_masks, .read_clock = host_read_clock,                                    \
    .project_steps = host_project_steps, .add_given = host_add_given,                              \
    .clip_input = host_clip_input, .clip_product = host_clip_product,                              \
    .add_positions = host_add_positions, .pool = host_pool, .copy_rows = host_copy_rows,           \
    .draft = host_draft, .drafts = host_drafts, .void_draft = host_void_draft,                     \
    .accept = host_accept
