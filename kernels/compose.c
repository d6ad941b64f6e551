// The operations that are made of several primitives, unless the backend has them as fusions.
#include "kernels/backend.h"
#include "kernels/profile.h"

static ResidualUpdate without_norm(const ResidualUpdate *update) {
    return (ResidualUpdate){.residual = update->residual,
                            .scale = update->scale,
                            .output_norm = update->output_norm,
                            .gain = update->gain,
                            .pads_given = update->pads_given};
}

static void normalize_residual(Instance *instance, const ResidualUpdate *update, int32_t hidden) {
    if (update->norm.is_post) {
        instance->operations->post_norm(instance, hidden, update);
        return;
    }
    for (int32_t i = 0; i <= LAYER_MAX_OTHER_NORMS; i++) {
        View normed;
        Norm norm = update_norm(update, i, &normed);
        if (norm.weight.buffer != NULL) {
            instance->operations->normalize(instance, update->residual, FORMAT_F32, hidden, &norm,
                                            normed);
        }
    }
}

static Work product_work(const Instance *instance, const Matrix *matrix) {
    return matrix != NULL ? work_of_product(*matrix, profile_rows(instance)) : (Work){0};
}

static bool is_clipped(const Matrix *matrix) {
    return matrix->clipping.parts > 0;
}

static void multiply(Instance *instance, View input, const Matrix *matrix) {
    if (is_clipped(matrix)) {
        instance->operations->clip_input(instance, input, matrix);
    }
    instance->operations->gemm(instance, input, matrix);
    if (is_clipped(matrix)) {
        instance->operations->clip_product(instance, matrix);
    }
}

void op_embed(Instance *instance, const Matrix *table, const ResidualUpdate *update) {
    if (instance->fusions->embed != NULL) {
        instance->fusions->embed(instance, table, update);
    } else {
        ResidualUpdate sum = without_norm(update);
        instance->operations->embed(instance, table, &sum);
        normalize_residual(instance, update,
                           table != NULL ? table->inputs : instance->limits.hidden);
    }
    PROFILE(instance, ACTIVITY_EMBED,
            work_of_embedding(&instance->limits, profile_batch(instance), table));
}

void op_embed_placed(Instance *instance, const Matrix *table, View positions,
                     const ResidualUpdate *update) {
    ResidualUpdate sum = without_norm(update);
    op_embed(instance, table, &sum);
    instance->operations->add_positions(instance, positions, update->residual);
    normalize_residual(instance, update, table->inputs);
    PROFILE(instance, ACTIVITY_EMBED, (Work){0});
}

void op_project_qkv(Instance *instance, View input, const Matrix *matrix,
                    const Attention *attention) {
    multiply(instance, input, matrix);
    instance->operations->rope_and_store(instance, attention);
    PROFILE(instance, ACTIVITY_QKV, product_work(instance, matrix));
}

void op_attend_encoder(Instance *instance, View input, const Matrix *matrix,
                       const EncoderAttention *attention, View output) {
    multiply(instance, input, matrix);
    PROFILE(instance, ACTIVITY_QKV, product_work(instance, matrix));
    instance->operations->attend_encoder(instance, attention, output);
    PROFILE(instance, ACTIVITY_ATTEND,
            work_of_encoder_attention(profile_batch(instance), attention));
}

void op_attend_mla(Instance *instance, View input, const Matrix *matrix, const Mla *attention,
                   View output) {
    instance->operations->gemm(instance, input, matrix);
    const Matrix *query_map = attention->query_map;
    if (query_map != NULL) {
        instance->operations->store_latents(instance, matrix, attention);
        instance->operations->gemm(instance, attention->query_latents, query_map);
    }
    instance->operations->attend_mla(instance, query_map != NULL ? query_map : matrix, attention,
                                     output);
    PROFILE(
        instance, ACTIVITY_MLA,
        work_add(product_work(instance, query_map),
                 work_of_mla(&instance->limits, profile_batch(instance), attention->layer, *matrix,
                             attention->key_maps->member, attention->value_maps->member)));
}

void op_attend_linear(Instance *instance, View input, const Matrix *matrix,
                      const LinearAttention *attention, View output) {
    if (attention->steps != NULL) {
        instance->operations->project_steps(instance, input, attention->steps);
        PROFILE(instance, ACTIVITY_PROJECT, product_work(instance, attention->steps));
    }
    instance->operations->gemm(instance, input, matrix);
    PROFILE(instance, ACTIVITY_PROJECT, product_work(instance, matrix));
    instance->operations->attend_linear(instance, matrix, attention, output);
    PROFILE(instance, ACTIVITY_ATTEND_LINEAR,
            work_of_linear(profile_batch(instance), attention, instance->activation_format));
}

void op_project_convolved(Instance *instance, View input, const Matrix *matrix,
                          const Convolution *convolution, View output) {
    instance->operations->gemm(instance, input, matrix);
    instance->operations->convolve(instance, convolution, output);
    PROFILE(instance, ACTIVITY_CONVOLVED,
            work_add(product_work(instance, matrix),
                     work_of_convolution(profile_batch(instance), convolution)));
}

void op_project(Instance *instance, View input, const Matrix *matrix, Activation activation,
                View output) {
    if (instance->fusions->project != NULL) {
        instance->fusions->project(instance, input, matrix, activation, output);
    } else {
        instance->operations->gemm(instance, input, matrix);
        instance->operations->activate(instance, matrix, activation, output);
    }
    PROFILE(instance, ACTIVITY_PROJECT, product_work(instance, matrix));
}

void op_project_glu(Instance *instance, View input, const Matrix *matrix, Glu glu, View output) {
    if (instance->fusions->project_glu != NULL && !is_clipped(matrix)) {
        instance->fusions->project_glu(instance, input, matrix, glu, output);
    } else {
        multiply(instance, input, matrix);
        instance->operations->glu(instance, matrix, glu, output);
    }
    PROFILE(instance, ACTIVITY_GLU, product_work(instance, matrix));
}

void op_project_modulated(Instance *instance, View input, const Matrix *matrix,
                          const LayerEmbedding *embedding, View output) {
    instance->operations->gemm(instance, input, matrix);
    instance->operations->modulate(instance, matrix, embedding, output);
    PROFILE(instance, ACTIVITY_PROJECT, product_work(instance, matrix));
}

void op_project_residual(Instance *instance, View input, const Matrix *matrix,
                         const ResidualUpdate *update) {
    if (instance->fusions->project_residual != NULL && !is_clipped(matrix)) {
        instance->fusions->project_residual(instance, input, matrix, update);
    } else {
        ResidualUpdate sum = without_norm(update);
        multiply(instance, input, matrix);
        instance->operations->add_product(instance, matrix, &sum);
        normalize_residual(instance, update, matrix->outputs);
    }
    PROFILE(instance, profile_residual_activity(instance), product_work(instance, matrix));
}

void op_run_moe(Instance *instance, View input, const Moe *experts, const ResidualUpdate *update) {
    if (instance->fusions->run_moe != NULL) {
        instance->fusions->run_moe(instance, input, experts, update);
    } else {
        ResidualUpdate sum = without_norm(update);
        instance->operations->run_moe(instance, input, experts, &sum);
        normalize_residual(instance, update, instance->limits.hidden);
    }
    PROFILE(instance, ACTIVITY_MOE,
            work_add(work_of_moe(&instance->limits, *experts->router, experts->gate_up->member,
                                 experts->down->member, profile_rows(instance)),
                     product_work(instance, experts->shared.down)));
}

// To keep every row is also right.
void op_keep_sampled_rows(Instance *instance, const ViewRows *views, int32_t count) {
    if (instance->fusions->keep_sampled_rows != NULL) {
        instance->fusions->keep_sampled_rows(instance, views, count);
        profile_drop_rows(instance);
    }
}
