// The feed-forwards that every row takes whole: SwiGLU, down * (silu(gate * x) * (up * x)), and the
// plain MLP, down * gelu(up * x).
#include "engine/layers/layer.h"

Status mlp_load(WeightLoader *loader, TensorRole gate, Mlp *mlp) {
    TRY(loader_matrix(loader, MATRIX_GATE_UP, gate, 2, &mlp->gate_up));
    return loader_linear(loader, gate + 2, &mlp->down);
}

static Status load_swiglu(WeightLoader *loader, Layer *layer) {
    return mlp_load(loader, ROLE_GATE, &layer->mlp);
}

static void run_swiglu(Instance *instance, const Layer *layer, const Activations *activations,
                       const ResidualUpdate *update) {
    op_project_glu(instance, activations->normed, layer->mlp.gate_up, GLU_SWIGLU,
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

const FeedForward swiglu_feed_forward = {load_swiglu, run_swiglu};
const FeedForward gelu_feed_forward = {load_gelu, run_gelu};
