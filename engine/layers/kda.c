// Kimi Delta Attention (KDA). Its state is a square matrix for each head, and its convolution's
// inputs.
#include "config/base/memory.h"
#include "engine/layers/layer.h"

static Status load_kda(WeightLoader *loader, Layer *layer) {
    static const LinearInput inputs[] = {LINEAR_QUERY, LINEAR_KEY, LINEAR_VALUE};
    int32_t width = loader->sizes[DIM_MIXED];
    LinearAttention *attention = &layer->delta.attention;
    int32_t size = loader->sizes[DIM_HEAD];
    *attention =
        (LinearAttention){LINEAR_KDA, .layout.shape = {width / size, width / size, size, size}};
    linear_arrange(&attention->layout, inputs, COUNT_OF(inputs), false);
    attention->state = loader_take_state(loader, (int64_t)width * size);
    loader->needs.linear = attention->layout.shape;
    loader->needs.linear_rule = attention->rule;
    TRY(loader_matrix(loader, MATRIX_STACKED, ROLE_QUERY, 3, &layer->input));
    TRY(loader_has(loader, ROLE_KDA_CONV)
            ? loader_convolution(loader, ROLE_KDA_CONV, 1, 3 * width, &attention->convolution)
            : loader_convolution(loader, ROLE_KDA_QUERY_CONV, 3, 3 * width,
                                 &attention->convolution));
    TRY(loader_linear(loader, ROLE_KDA_DECAY_IN, &layer->delta.decay.in));
    TRY(loader_linear(loader, ROLE_KDA_DECAY_OUT, &layer->delta.decay.out));
    TRY(loader_vector(loader, ROLE_KDA_DECAY_BIAS, &attention->step_biases));
    TRY(layer_load_rates(loader, ROLE_KDA_RATES, &attention->rates));
    TRY(loader_linear(loader, ROLE_KDA_BETA, &layer->delta.beta));
    TRY(loader_linear(loader, ROLE_KDA_GATE_IN, &layer->delta.gate.in));
    TRY(loader_linear(loader, ROLE_KDA_GATE_OUT, &layer->delta.gate.out));
    TRY(loader_norm(loader, ROLE_KDA_NORM, &attention->norm));
    return layer_load_output(loader, ROLE_OUTPUT, layer);
}

static View project(Instance *instance, View input, const Matrix *matrix, View output) {
    op_project(instance, input, matrix, ACTIVATION_NONE, output);
    return output;
}

static View project_low_rank(Instance *instance, const Activations *activations, LowRank map,
                             View output) {
    View narrow = project(instance, activations->normed, map.in, activations->narrow);
    return project(instance, narrow, map.out, output);
}

static void run_kda(Instance *instance, const Layer *layer, const Activations *activations) {
    LinearAttention attention = layer->delta.attention;
    attention.kda.steps =
        project_low_rank(instance, activations, layer->delta.decay, activations->decays);
    attention.kda.gates =
        project_low_rank(instance, activations, layer->delta.gate, activations->gates);
    attention.kda.betas =
        project(instance, activations->normed, layer->delta.beta, activations->betas);
    op_attend_linear(instance, activations->normed, layer->input, &attention, activations->mixed);
}

const Mixer kda_mixer = {load_kda, run_kda};
