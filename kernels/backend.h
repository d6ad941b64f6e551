// What a backend provides. Where a member has the type of a function, that function describes it.
#pragma once

#include "kernels/ops.h"

struct DeviceOperations {
    void (*close)(Device *device);
    __typeof__(device_memory) *memory;
    Status (*allocate)(Device *device, size_t bytes, void **memory, Error *error);
    // NULL unless a buffer's size is limited. The items may then lie in several, which only `copy`
    // and the backend's own kernels see as one run.
    Status (*allocate_pool)(Device *device, size_t item_bytes, size_t count, void **memory,
                            Error *error);
    void (*free)(Device *device, void *memory);
    // Queues a copy, either end of which may be the host's. `waits` waits for it.
    void (*copy)(Device *device, void *to, const void *from, size_t bytes, bool waits);
    // Sets the operations, the fusions and the formats, and may set the description.
    __typeof__(instance_open) *open_instance;
    __typeof__(device_reserve) *reserve; // If it is NULL, so are the next five.
    __typeof__(device_unreserve) *unreserve;
    __typeof__(device_commit) *commit;
    __typeof__(device_decommit) *decommit;
    // Host memory that a copy reaches at full speed.
    Status (*pin)(Device *device, size_t bytes, void **memory, Error *error);
    void (*unpin)(Device *device, void *memory);
    // These two are NULL if the operations run as they are called, and `join` if `reserve` is.
    __typeof__(device_finish) *finish;
    __typeof__(device_join) *join;

    // For a host tier. With no copy_strided there can be none. Only an accelerator needs the rest.
    void (*copy_strided)(Device *device, const StridedCopy *copy, bool to_host); // Queues it.
    // Makes its later work wait for what those that have joined `leader` have queued so far.
    void (*follow)(Device *device, Device *leader);
    // Pins memory that the caller has, for all cards. Any thread may call these at any time.
    Status (*lock_pages)(Device *device, void *memory, size_t bytes, Error *error);
    void (*unlock_pages)(Device *device, void *memory);
};

struct InstanceOperations {
    // Frees what the backend holds, the Instance too. Its device memory is freed afterwards.
    void (*close)(Instance *instance);
    __typeof__(instance_load_matrix) *load_matrix;
    __typeof__(instance_load_matrix_group) *load_matrix_group;
    Status (*prepare)(Instance *instance, Error *error); // For the instance's limits.
    __typeof__(instance_plan) *plan;
    __typeof__(instance_run) *run;
    __typeof__(instance_fence) *fence;
    __typeof__(instance_wait) *wait;
    __typeof__(op_set_history) *set_history;
    __typeof__(op_set_masks) *set_masks;
    // Queues *nanoseconds = the time at which the work before it ends, in device memory.
    void (*read_clock)(Instance *instance, uint64_t *nanoseconds);

    // The primitives. `gemm` leaves matrix * input + bias in scratch memory, in a form of the
    // backend's own, for the next call to finish. That is one of the nine after it.
    // The product has each row's adapter in it, as lora.h says.
    void (*gemm)(Instance *instance, View input, const Matrix *matrix);
    void (*activate)(Instance *instance, const Matrix *matrix, Activation activation, View output);
    void (*glu)(Instance *instance, const Matrix *matrix, Glu glu, View output);
    void (*modulate)(Instance *instance, const Matrix *matrix, const LayerEmbedding *embedding,
                     View output);
    void (*add_product)(Instance *instance, const Matrix *matrix, const ResidualUpdate *update);
    void (*rope_and_store)(Instance *instance, const Attention *attention);
    void (*attend_encoder)(Instance *instance, const EncoderAttention *attention, View output);
    // Where MLA has a query_map, this stores the token's key and leaves the normed query_latents.
    // attend_mla then gets that map's product, which holds no key.
    void (*store_latents)(Instance *instance, const Matrix *matrix, const Mla *attention);
    void (*attend_mla)(Instance *instance, const Matrix *matrix, const Mla *attention, View output);
    void (*convolve)(Instance *instance, const Convolution *convolution, View output);
    void (*attend_linear)(Instance *instance, const Matrix *matrix,
                          const LinearAttention *attention, View output);
    // As `gemm`, but the product is kept apart, for the attend_linear that finishes the next.
    void (*project_steps)(Instance *instance, View input, const Matrix *matrix);
    // Before and after the `gemm` of a matrix that has a Clipping.
    void (*clip_input)(Instance *instance, View input, const Matrix *matrix);
    void (*clip_product)(Instance *instance, const Matrix *matrix);
    __typeof__(op_normalize) *normalize;
    __typeof__(op_add_given) *add_given;
    void (*add_positions)(Instance *instance, View positions, View residual);
    // Applies the update's norm, which is a post norm, and does nothing else of it.
    void (*post_norm)(Instance *instance, int32_t width, const ResidualUpdate *update);
    __typeof__(op_pool) *pool;
    // No other primitive is given an update with a `norm`, or with others.
    __typeof__(op_embed) *embed;
    __typeof__(op_run_moe) *run_moe;
    __typeof__(op_sum_experts) *sum_experts;
    __typeof__(op_attend) *attend;
    __typeof__(op_project_logits) *project_logits;
    __typeof__(op_sample) *sample;
    __typeof__(op_move_blocks) *move_blocks;

    // These are NULL in a backend that cannot speculate.
    __typeof__(op_copy_rows) *copy_rows;
    __typeof__(op_draft) *draft;
    __typeof__(op_advance) *advance;
    __typeof__(instance_drafts) *drafts;
    __typeof__(op_void_draft) *void_draft;
    __typeof__(op_accept) *accept;
};

// Operations that a backend can do faster whole. Any may be NULL.
struct Fusions {
    __typeof__(op_embed) *embed;
    __typeof__(op_project) *project;
    __typeof__(op_project_glu) *project_glu;
    __typeof__(op_project_residual) *project_residual;
    __typeof__(op_run_moe) *run_moe;
    __typeof__(op_keep_sampled_rows) *keep_sampled_rows;
};

// For a device that is movable. Memory that `changes` is copied to the host each time it leaves.
Status movable_allocate(Device *device, size_t bytes, bool changes, void **address, Error *error);
void movable_close(Device *device);

// Device memory that lasts until the instance closes. `pointer` is the address of any pointer.
Status instance_reserve(Instance *instance, size_t bytes, void *pointer, Error *error);
// Likewise for `count` items, which may pass any limit on one buffer.
Status instance_reserve_pool(Instance *instance, size_t item_bytes, size_t count, void *pointer,
                             Error *error);

typedef struct {
    void *pointer; // As for instance_reserve.
    size_t bytes;
} ScratchPart;

// Call it once. The device's other instances may overwrite these between two forward passes. They
// never move, so a recorded step stays valid.
Status instance_take_scratch(Instance *instance, const ScratchPart *parts, size_t count,
                             Error *error);
