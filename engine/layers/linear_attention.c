// Gated DeltaNet and Mamba-2. Their state is a matrix for each head, and their convolution's
// inputs. A layer's query heads are its heads, and its KV heads are its groups.
#include "config/base/memory.h"
#include "engine/layers/layer.h"

static LinearLayout layout_of(const WeightLoader *loader) {
    return (LinearLayout){loader->architecture->shape.linear,
                          .is_tiled = loader_tiles_heads(loader)};
}

// All that follows the projections.
static Status load_recurrence(WeightLoader *loader, Layer *layer) {
    LinearAttention *attention = &layer->linear;
    const LinearShape *shape = &attention->layout.shape;
    loader->needs.linear = *shape;
    loader->needs.linear_rule = attention->rule;
    attention->state =
        loader_take_state(loader, (int64_t)loader->sizes[DIM_MIXED] * shape->key_size);
    TRY(loader_convolution(loader, ROLE_LINEAR_CONV, 1, linear_channels(shape),
                           &attention->convolution));
    TRY(loader_vector(loader, ROLE_LINEAR_STEP_BIAS, &attention->step_biases));
    TRY(layer_load_rates(loader, ROLE_LINEAR_RATES, &attention->rates));
    TRY(loader_norm(loader, ROLE_LINEAR_NORM, &attention->norm));
    return layer_load_output(loader, ROLE_LINEAR_OUTPUT, layer);
}

// A matrix for `count` inputs, from the tensor of the role `joined`, or else from the two after it.
static Status load_inputs(WeightLoader *loader, TensorRole joined, const LinearInput *inputs,
                          int32_t count, LinearLayout *layout, const Matrix **matrix) {
    bool by_group = tensors_find(loader->tables, joined)->flags & TENSOR_BY_GROUP;
    bool is_joined = by_group ? !loader_has(loader, joined + 1) : loader_has(loader, joined);
    loader->sizes[DIM_INPUTS] = linear_arrange(layout, inputs, count, is_joined && by_group);
    return loader_matrix(loader, MATRIX_STACKED, is_joined ? joined : joined + 1, is_joined ? 1 : 2,
                         matrix);
}

// The steps and betas have a matrix of their own, since files keep it in 16 bits beside FP8.
static Status load_gated_delta(WeightLoader *loader, Layer *layer) {
    static const LinearInput wide[] = {LINEAR_QUERY, LINEAR_KEY, LINEAR_VALUE, LINEAR_GATE};
    static const LinearInput narrow[] = {LINEAR_BETA, LINEAR_STEP};
    LinearAttention *attention = &layer->linear;
    *attention = (LinearAttention){LINEAR_GATED_DELTA, .layout = layout_of(loader)};
    LinearLayout *layout = &attention->layout;
    loader->sizes[DIM_CONVOLVED] = linear_channels(&layout->shape);
    TRY(load_inputs(loader, ROLE_LINEAR_INPUTS, wide, COUNT_OF(wide), layout, &layer->input));
    TRY(load_inputs(loader, ROLE_LINEAR_BETAS_STEPS, narrow, COUNT_OF(narrow), layout,
                    &attention->steps));
    return load_recurrence(loader, layer);
}

static Status load_mamba2(WeightLoader *loader, Layer *layer) {
    static const LinearInput inputs[] = {LINEAR_GATE, LINEAR_VALUE, LINEAR_KEY, LINEAR_QUERY,
                                         LINEAR_STEP};
    LinearAttention *attention = &layer->linear;
    *attention = (LinearAttention){LINEAR_MAMBA2, .layout = layout_of(loader)};
    const LinearShape *shape = &attention->layout.shape;
    loader->sizes[DIM_CONVOLVED] = linear_channels(shape);
    loader->sizes[DIM_GROUP] = loader->sizes[DIM_MIXED] / shape->groups;
    loader->sizes[DIM_INPUTS] = linear_arrange(&attention->layout, inputs, COUNT_OF(inputs), false);
    TRY(loader_linear(loader, ROLE_LINEAR_INPUTS, &layer->input));
    TRY(loader_vector(loader, ROLE_LINEAR_SKIPS, &attention->skips));
    if (loader->architecture->shape.convolution_bias) {
        TRY(loader_vector(loader, ROLE_LINEAR_CONV_BIAS, &attention->convolution.bias));
    }
    return load_recurrence(loader, layer);
}

static void run_linear(Instance *instance, const Layer *layer, const Activations *activations) {
    op_attend_linear(instance, activations->normed, layer->input, &layer->linear,
                     activations->mixed);
}

const Mixer gated_delta_mixer = {load_gated_delta, run_linear};
const Mixer mamba2_mixer = {load_mamba2, run_linear};
