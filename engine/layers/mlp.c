// The feed-forwards that every row takes whole: the gated MLP, down * glu(gate * x, up * x), and
// the plain one, down * gelu(up * x).
#include "engine/layers/layer.h"

Status mlp_load(WeightLoader *loader, TensorRole gate, Mlp *mlp) {
    mlp->glu = loader_layer(loader)->glu;
    TRY(loader_matrix(loader, MATRIX_GATE_UP, gate, 2, &mlp->gate_up));
    return loader_linear(loader, gate + 2, &mlp->down);
}

static Status load_glu(WeightLoader *loader, Layer *layer) {
    return mlp_load(loader, ROLE_GATE, &layer->mlp);
}

static void run_glu(Instance *instance, const Layer *layer, const Activations *activations,
                    const ResidualUpdate *update) {
    op_project_glu(instance, activations->normed, layer->mlp.gate_up, layer->mlp.glu,
                   activations->gated);
    op_project_residual(instance, activations->gated, layer->mlp.down, update);
}

static Status load_gelu(WeightLoader *loader, Layer *layer) {
    layer->mlp.activation = loader_layer(loader)->activation;
    TRY(loader_linear(loader, ROLE_UP, &layer->mlp.gate_up));
    return loader_linear(loader, ROLE_DOWN, &layer->mlp.down);
}

static void run_gelu(Instance *instance, const Layer *layer, const Activations *activations,
                     const ResidualUpdate *update) {
    op_project(instance, activations->normed, layer->mlp.gate_up, layer->mlp.activation,
               activations->gated);
    op_project_residual(instance, activations->gated, layer->mlp.down, update);
}

const FeedForward glu_feed_forward = {load_glu, run_glu};
const FeedForward gelu_feed_forward = {load_gelu, run_gelu};
