// The feed-forwards that every row takes whole: the gated MLP, down * glu(gate * x, up * x), and
// the plain one, down * activation(up * x).
#include "engine/layers/layer.h"

static Status load_joined(WeightLoader *loader, TensorRole gate, TensorRole role,
                          const Matrix **matrix) {
    MatrixPart whole;
    MatrixPart parts[2];
    int32_t width = loader->sizes[DIM_MLP];
    TRY(loader_part(loader, role, &whole));
    TRY(loader_slice(loader, &whole, 0, width, &parts[0]));
    TRY(loader_slice(loader, &whole, width, width, &parts[1]));
    TRY(loader_join(loader, MATRIX_GATE_UP, parts, 2, matrix));
    loader_name(loader, *matrix, parts, (TensorRole[]){gate, gate + 1});
    return STATUS_OK;
}

Status mlp_load(WeightLoader *loader, TensorRole gate, Mlp *mlp) {
    TensorRole joined = gate + ROLE_GATE_UP - ROLE_GATE;
    mlp->glu = loader_layer(loader)->glu;
    mlp->activation = loader_layer(loader)->activation;
    TRY(mlp->activation != ACTIVATION_NONE ? loader_linear(loader, gate + 1, &mlp->gate_up)
        : loader_has(loader, joined) || tensors_find(loader->tables, gate) == NULL
            ? load_joined(loader, gate, joined, &mlp->gate_up)
            : loader_matrix(loader, MATRIX_GATE_UP, gate, 2, &mlp->gate_up));
    return loader_linear(loader, gate + 2, &mlp->down);
}

void mlp_run_up(Instance *instance, const Mlp *mlp, View input, View output) {
    if (mlp->activation != ACTIVATION_NONE) {
        op_project(instance, input, mlp->gate_up, mlp->activation, output);
    } else {
        op_project_glu(instance, input, mlp->gate_up, mlp->glu, output);
    }
}

static Status load_mlp(WeightLoader *loader, Layer *layer) {
    return mlp_load(loader, ROLE_GATE, &layer->mlp);
}

static void run_mlp(Instance *instance, const Layer *layer, const Activations *activations,
                    const ResidualUpdate *update) {
    mlp_run_up(instance, &layer->mlp, activations->normed, activations->gated);
    op_project_residual(instance, activations->gated, layer->mlp.down, update);
}

const FeedForward mlp_feed_forward = {load_mlp, run_mlp};
