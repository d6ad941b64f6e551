// One model on a device: its weights, pools, sampler and recorded steps, which it frees as it
// closes. It knows rows, heads and blocks, but no model family and no request. The instances of a
// device may take turns anywhere but within a forward pass.
//
// Setting up:  open, load the weights, prepare, create_state_pool, create_kv_pool.
// Each step:   copy_state and move_blocks, plan, run (the forward pass), set_masks, project_logits
//              and sample, fence; later, wait. A mask depends on the token before, so the wait for
//              one step may also come between the next one's run and its set_masks.
#pragma once

#include "kernels/batch.h"
#include "kernels/spec.h"

typedef struct InstanceOperations InstanceOperations;
typedef struct Fusions Fusions;
typedef struct Profile Profile;

typedef struct {
    Device *device;
    const InstanceOperations *operations;
    const Fusions *fusions;
    char description[128]; // The device's, with whatever kernels the format decides.
    Format activation_format;
    Format default_kv_format;
    // What a matrix in each format takes on the device, over what it was given in. 0 is 1.
    float growth[FORMAT_COUNT];

    StepLimits limits;
    int32_t group_count; // How many of a sequence's block tables the layers reach.
    char *kv_pool;       // [kv_rows][kv_blocks] pages
    int32_t kv_rows;
    int32_t kv_blocks;
    int32_t kv_block_limit; // Every block's number is below it.
    size_t page_bytes;
    float *state_pool; // [slot][state_size]
    int32_t matrix_count;
    char *adapter_pool; // [limits.adapters][adapter_bytes]
    // Whether the batch last planned goes through the adapters' kernels. In deterministic mode all
    // do, so that a row with no adapter does not depend on whether its neighbours have one.
    bool adapts;
    // [pool][pooled_width], on the host: of the step last waited for, until the next plan.
    const float *pooled;

    void **allocations;
    size_t allocation_count;
    size_t allocation_capacity;
    size_t allocated_bytes;
    Scratch *scratch;
    Profile *profile; // NULL unless it is being timed.
} Instance;

enum {
    INSTANCE_MAX_PASSES = 4,
};

typedef void ForwardPass(void *context);

// `format` is the weights', which may be quantised, or --dtype's. A backend computes in the nearest
// that it has.
Instance *instance_open(Device *device, Format format);
void instance_close(Instance *instance);

bool instance_can_speculate(const Instance *instance);

Status instance_allocate(Instance *instance, size_t bytes, View *view, Error *error);
// Both wait for the queued work, and for the copy.
void instance_upload(Instance *instance, View view, const void *data, size_t bytes);
void instance_download(Instance *instance, View view, void *data, size_t bytes);
// Copies the parts, which have the same inputs but may differ in format. Biases are not
// quantised. The error names the tensor.
Status instance_load_matrix(Instance *instance, MatrixKind kind, const MatrixPart *parts,
                            int32_t part_count, Matrix **matrix, Error *error);
// As load_matrix, for `count` matrices whose parts are alike in shape, in format and in having
// biases. `parts` is [count][part_count].
Status instance_load_matrix_group(Instance *instance, MatrixKind kind, const MatrixPart *parts,
                                  int32_t part_count, int32_t count, MatrixGroup **group,
                                  Error *error);
// Setting up calls each once, in this order, and create_state_pool only if there is state, of
// which a slot takes `state_size` floats. The KV pool is [rows][blocks] pages of
// step_page_numbers in `kv_format`, and may have no rows. A page's layout is the backend's own.
// Neither is cleared: no result depends on what was never written.
Status instance_prepare(Instance *instance, const StepLimits *limits, Error *error);
Status instance_create_state_pool(Instance *instance, int32_t slots, View *pool, Error *error);
Status instance_create_kv_pool(Instance *instance, int32_t rows, int32_t blocks, View *pool,
                               Error *error);

// In place of create_kv_pool: memory that is not the instance's. A block's number may pass
// `blocks`, which is only the distance from one row to the next.
void instance_borrow_kv_pool(Instance *instance, char *pool, int32_t rows, int32_t blocks,
                             int32_t block_limit);

// Begins a step, and copies what it needs of `batch`.
void instance_plan(Instance *instance, const StepBatch *batch);
// Queues what `pass` queues. The backend may record that, and replay it for later batches
// without calling `pass`, so `pass` must make the same calls every time. It never calls
// project_logits, sample, pool, draft, advance, accept, set_history or set_masks. An instance is
// given at most INSTANCE_MAX_PASSES different ones.
void instance_run(Instance *instance, ForwardPass *pass, void *context);
// Of a batch that verifies and has masks: waits for its drafter alone, and returns the draft tokens
// of `slot`.
const int32_t *instance_drafts(Instance *instance, int32_t slot);
// Ends the step. At most `steps_in_flight` may be fenced and not yet waited for.
void instance_fence(Instance *instance);
// Waits for the oldest fenced step. Its results, one a sample, last until the next plan.
Status instance_wait(Instance *instance, const StepResult **results, Error *error);
