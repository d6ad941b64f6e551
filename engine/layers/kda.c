// Kimi Delta Attention (KDA). Its state is a square matrix for each head, and its convolution's
// inputs.
#include "config/base/numbers.h"
#include "engine/layers/layer.h"

static Status load_kda(WeightLoader *loader, Layer *layer) {
    int32_t width = loader->sizes[DIM_MIXED];
    DeltaAttention *attention = &layer->delta.attention;
    attention->state = loader_take_state(loader, (int64_t)width * loader->sizes[DIM_HEAD]);
    loader->needs.projected = MAX(loader->needs.projected, 3 * width);
    loader->needs.has_delta = true;
    TRY(loader_matrix(loader, MATRIX_STACKED, ROLE_QUERY, 3, &layer->input));
    TRY(loader_has(loader, ROLE_KDA_CONV)
            ? loader_convolution(loader, ROLE_KDA_CONV, 1, 3 * width, &attention->convolution)
            : loader_convolution(loader, ROLE_KDA_QUERY_CONV, 3, 3 * width,
                                 &attention->convolution));
    TRY(loader_linear(loader, ROLE_KDA_DECAY_IN, &layer->delta.decay.in));
    TRY(loader_linear(loader, ROLE_KDA_DECAY_OUT, &layer->delta.decay.out));
    TRY(loader_vector(loader, ROLE_KDA_DECAY_BIAS, &attention->decay_biases));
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
    DeltaAttention attention = layer->delta.attention;
    attention.qkv = project(instance, activations->normed, layer->input, activations->projected);
    attention.decays =
        project_low_rank(instance, activations, layer->delta.decay, activations->decays);
    attention.gates =
        project_low_rank(instance, activations, layer->delta.gate, activations->gates);
    attention.betas = project(instance, activations->normed, layer->delta.beta, activations->betas);
    op_attend_delta(instance, &attention, activations->mixed);
}

const Mixer kda_mixer = {load_kda, run_kda};
