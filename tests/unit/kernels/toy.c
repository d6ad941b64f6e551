#include "tests/unit/kernels/toy.h"

static Matrix *random_matrix(Rig *rig, MatrixKind kind, Format format, int32_t inputs,
                             int32_t outputs) {
    MatrixShape shape = {.kind = kind, .formats = {format}, .inputs = inputs};
    shape.outputs[0] = outputs;
    shape.outputs[1] = kind == MATRIX_GATE_UP ? outputs : 0;
    return rig_random_matrix(rig, &shape);
}

Toy toy_create(Rig *rig, const ToyShape *shape) {
    Format format = rig->instance->activation_format;
    StepLimits limits = shape->limits;
    AttentionSpec spec = shape->attention;
    int32_t hidden = shape->hidden;
    int32_t attended = spec.query_heads * spec.head_size;
    int32_t heads = attended + 2 * spec.kv_heads * spec.head_size;
    Toy toy = {.rig = rig};
    toy.table = random_matrix(rig, MATRIX_STACKED, shape->format, hidden, limits.vocabulary);
    toy.qkv = random_matrix(rig, MATRIX_STACKED, shape->format, hidden, heads);
    toy.attention_output = random_matrix(rig, MATRIX_STACKED, shape->format, attended, hidden);
    toy.gate_and_up =
        random_matrix(rig, MATRIX_GATE_UP, shape->format, hidden, shape->feed_forward);
    toy.down = random_matrix(rig, MATRIX_STACKED, shape->format, shape->feed_forward, hidden);
    toy.head = random_matrix(rig, MATRIX_STACKED, shape->format, hidden, limits.vocabulary);
    limits.width = MAX(hidden, 2 * shape->feed_forward);
    limits.kv_format = format;
    spec.rope = rig_rope(rig, spec.head_size, 1);
    limits.attention = &spec;
    rig_prepare(rig, limits, TOY_LAYERS, shape->blocks);
    toy.update.residual = rig_allocate(rig, FORMAT_F32, (size_t)RIG_MAX_ROWS * hidden);
    toy.update.scale = 0.125f;
    toy.update.norm = rig_random_norm(rig, hidden);
    toy.update.normed = rig_allocate(rig, format, (size_t)RIG_MAX_ROWS * hidden);
    toy.attention.queries = rig_allocate(rig, format, (size_t)RIG_MAX_ROWS * attended);
    toy.attention.scale = 0.125f;
    toy.attended = rig_allocate(rig, format, (size_t)RIG_MAX_ROWS * attended);
    toy.gated = rig_allocate(rig, format, (size_t)RIG_MAX_ROWS * shape->feed_forward);
    toy.logits = rig_allocate(rig, FORMAT_F32, (size_t)limits.sequences * limits.vocabulary);
    toy.kept[0] = (ViewRows){toy.update.residual, format_bytes(FORMAT_F32, hidden)};
    toy.kept[1] = (ViewRows){toy.attended, format_bytes(format, attended)};
    return toy;
}

static void forward(void *context) {
    const Toy *toy = context;
    Instance *instance = toy->rig->instance;
    ResidualUpdate embedding = toy->update;
    embedding.scale = 2;
    op_embed(instance, toy->table, &embedding);
    Attention attention = toy->attention;
    for (attention.layer = 0; attention.layer < TOY_LAYERS; attention.layer++) {
        op_project_qkv(instance, toy->update.normed, toy->qkv, &attention);
        op_attend(instance, &attention, toy->attended);
        if (toy->drops_rows && attention.layer == TOY_LAYERS - 1) {
            op_keep_sampled_rows(instance, toy->kept, COUNT_OF(toy->kept));
        }
        op_project_residual(instance, toy->attended, toy->attention_output, &toy->update);
        op_project_glu(instance, toy->update.normed, toy->gate_and_up, GLU_SWIGLU, toy->gated);
        op_project_residual(instance, toy->gated, toy->down, &toy->update);
    }
}

void toy_run(Toy *toy, const Batch *batch) {
    rig_plan(toy->rig, batch);
    instance_run(toy->rig->instance, forward, toy);
}

void toy_project_logits(const Toy *toy, int32_t first, int32_t count) {
    op_project_logits(toy->rig->instance, toy->update.normed, toy->head, 1, first, count,
                      toy->logits);
}
