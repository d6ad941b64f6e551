// The operations of a step. Each only queues work, on all the rows of the batch last planned, and
// cannot fail: a device's error comes from instance_wait. ops.c has those that are one of a
// backend's primitives, and compose.c those that are made of several.
#pragma once

#include "kernels/instance.h"
#include "kernels/pooling.h"

typedef struct {
    View view;
    size_t row_bytes;
} ViewRows;

// The first three come between a fence and the next plan, and take effect in order.
// Copies an adapter, as lora.h lays it out, to a slot. The caller may free it at once.
void op_load_adapter(Instance *instance, int32_t slot, const void *adapter, size_t bytes);
void op_copy_state(Instance *instance, int32_t from_slot, int32_t to_slot);
// In every row of the pool. No move's `to` is another's `from` or `to`. Only a model with one
// cache group may give a distance, by which each layer's own RoPE then turns its keys. RoPE's
// scale is already in them, and is not applied again.
void op_move_blocks(Instance *instance, const BlockMove *moves, int32_t count);

// residual = scale * table[token], or the given row as it is; then the norm. The table may be
// NULL if every row is given, and may be of any width if none is.
void op_embed(Instance *instance, const Matrix *table, const ResidualUpdate *update);
// As op_embed with a post norm, before which a row gains the row of `positions` that the time of
// its StepPlace names. Those are float32, and as wide as the residual.
void op_embed_placed(Instance *instance, const Matrix *table, View positions,
                     const ResidualUpdate *update);
// Projects to queries, keys and values; gives them their norms, and queries and keys their RoPE;
// stores keys and values.
void op_project_qkv(Instance *instance, View input, const Matrix *matrix,
                    const Attention *attention);
// Paged attention of each row over its sequence's blocks. `output` is shaped as the queries.
void op_attend(Instance *instance, const Attention *attention, View output);
// On the queries, keys and values that `matrix` gives. `output` is [rows][heads][head_size].
void op_attend_encoder(Instance *instance, View input, const Matrix *matrix,
                       const EncoderAttention *attention, View output);
// MLA. `matrix` gives each head's query, own part then shared part, or else the queries' latent,
// and lastly the token's latent and shared key. Stores those two, and attends. `output` is
// [rows][query_heads][a value's size].
void op_attend_mla(Instance *instance, View input, const Matrix *matrix, const Mla *attention,
                   View output);
// On the inputs that `matrix` gives. `output` is [rows][heads][a value's size].
void op_attend_linear(Instance *instance, View input, const Matrix *matrix,
                      const LinearAttention *attention, View output);
// `matrix` gives b, c and x, each as wide as the convolution. output = c * convolution(b * x)
void op_project_convolved(Instance *instance, View input, const Matrix *matrix,
                          const Convolution *convolution, View output);
// output = activation(matrix * input), for any number of outputs.
void op_project(Instance *instance, View input, const Matrix *matrix, Activation activation,
                View output);
// To the residual of each row whose token is STEP_GIVEN_ROW(i), adds the given row i + `offset`.
void op_add_given(Instance *instance, int32_t offset, View residual);
// Of rows of `width` numbers, whose `format` is float32 or that of the activations.
void op_normalize(Instance *instance, View input, Format format, int32_t width, const Norm *norm,
                  View output);
// output = glu(gate * input, up * input)
void op_project_glu(Instance *instance, View input, const Matrix *matrix, Glu glu, View output);
// output = ACTIVATION_GELU_TANH(matrix * input) * the layer's embedding, whose width is the
// matrix's outputs.
void op_project_modulated(Instance *instance, View input, const Matrix *matrix,
                          const LayerEmbedding *embedding, View output);
// Projects, and updates the residual with the product.
void op_project_residual(Instance *instance, View input, const Matrix *matrix,
                         const ResidualUpdate *update);
// Updates the residual with the result of each row's experts. Any input may be one of the update's
// normed rows.
void op_run_moe(Instance *instance, View input, const Moe *experts, const ResidualUpdate *update);
// output = that result, of experts that have a `router_input`, no `norm` and nothing shared. Their
// input and output may be narrower than the residual.
void op_sum_experts(Instance *instance, View input, const Moe *experts, View output);

// Says that only the samples' logits are still wanted of this step, and only these views' rows
// to find them. If step_drops_rows, a backend may move the samples' rows to the front of each
// view, and compute no others from then on. No attention or convolution may follow.
void op_keep_sampled_rows(Instance *instance, const ViewRows *views, int32_t count);

// For `count` samples from `first`: logits[count][vocabulary] = scale * matrix * input[row],
// in float32.
void op_project_logits(Instance *instance, View input, const Matrix *matrix, float scale,
                       int32_t first, int32_t count, View logits);
// Gives those samples their results, and may overwrite the logits. A chosen token becomes its
// slot's last, and under penalties joins its history. It is in range even if logits are NaN.
void op_sample(Instance *instance, int32_t first, int32_t count, View logits);
// For each of the batch's pools, of rows that are [hidden] activations. One that finishes gives its
// row of Instance.pooled.
void op_pool(Instance *instance, View input, const PoolingHead *head);

// Speculation, for a batch that has StepSpeculation.

// output[row][column...] = norm(input[row]), for `width` numbers. It may work in place.
typedef struct {
    View input;
    Format input_format; // Float32 or that of the activations, as the output's is.
    int32_t width;
    bool is_by_slot; // The input has a row for each slot.
    Norm norm;       // With no bias, or absent.
    View output;
    Format output_format;
    int32_t output_width;
    int32_t column;
} RowCopy;

// What a draft head takes from the model.
typedef struct {
    ViewRows rows;
    View by_slot; // [sequences], as wide.
} DraftFeatures;

void op_copy_rows(Instance *instance, const RowCopy *copy);
// In a drafter's batch. Each row's best of `width` logits becomes its token, and its slot's draft
// token at `index`. `ids` has the int32 token of each logit, or is absent if that is its place.
void op_draft(Instance *instance, View logits, int32_t width, View ids, int32_t index);
// Moves each row of a drafter's batch one position on.
void op_advance(Instance *instance);
// Between the forward pass and op_accept: this sample's draft token is not to be accepted.
void op_void_draft(Instance *instance, int32_t sample);
// After all the samples. A sequence's draft tokens are accepted for as long as each is the token
// that the row before it chose. The last row that then stands gives the slot its last token, and
// the sequence its state, and later choices leave the slot's history. With `features`, it gives the
// slot those too. Each row that stands then takes the token after its own, and the rest the last.
void op_accept(Instance *instance, const DraftFeatures *features);

// Replaces a slot's history, which only penalties read. Call it between plan and sample.
void op_set_history(Instance *instance, int32_t slot, const int32_t *tokens, int32_t prompt_count,
                    int32_t count);
// Copies the step's masks, [count][STEP_MASK_WORDS], at most one a slot. Each allows some token
// that its sample does not ban. A step whose samples have none leaves this out.
void op_set_masks(Instance *instance, const uint32_t *masks, int32_t count);
