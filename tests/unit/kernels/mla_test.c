// attend_mla.
#include <math.h>

#include "tests/unit/kernels/replay.h"

enum {
    LAYERS = 2,
};

typedef struct {
    int32_t inputs;
    int32_t heads;
    int32_t latent_size;
    int32_t shared_size;
    int32_t own_size;
    int32_t value_size;
    int32_t query_rank; // Or 0.
    bool has_rope;
} LatentSizes;

typedef struct {
    LatentSizes sizes;
    Format formats[3]; // Of the matrix, the key maps and the value maps.
    Format kv_format;
    int32_t block_size;
    int32_t length;
} LatentShape;

typedef struct {
    Rig *rig;
    MatrixShape shapes[3];
    AttentionSpec spec;
    StepLimits limits; // But for `attention`.
    View input;
    Matrix *matrix;
    Mla attention;
    View output;
} Layer;

static void forward(void *context) {
    const Layer *layer = context;
    op_attend_mla(layer->rig->instance, layer->input, layer->matrix, &layer->attention,
                  layer->output);
}

static Layer layer_create(Rig *rig, const LatentShape *shape) {
    const LatentSizes *sizes = &shape->sizes;
    int32_t key_size = sizes->latent_size + sizes->shared_size;
    int32_t queries = sizes->heads * (sizes->own_size + sizes->shared_size);
    int32_t rank = sizes->query_rank;
    int32_t outputs = MAX(queries, rank) + key_size;
    Layer layer = {
        .rig = rig,
        .shapes =
            {
                {.formats = {shape->formats[0]},
                 .inputs = sizes->inputs,
                 .outputs = {rank > 0 ? rank : queries, key_size}},
                {.formats = {shape->formats[1]},
                 .inputs = sizes->own_size,
                 .outputs = {sizes->latent_size}},
                {.formats = {shape->formats[2]},
                 .inputs = sizes->latent_size,
                 .outputs = {sizes->value_size}},
            },
        .spec = {sizes->heads, 1, key_size, .latent_size = sizes->latent_size},
        .limits =
            {
                .width = MAX(MAX(sizes->inputs, outputs), sizes->heads * sizes->value_size),
                .block_size = shape->block_size,
                .kv_format = shape->kv_format,
            },
    };
    layer.matrix = rig_random_matrix(rig, &layer.shapes[0]);
    layer.attention.layer = LAYERS - 1;
    layer.attention.key_maps = rig_random_group(rig, &layer.shapes[1], sizes->heads);
    layer.attention.value_maps = rig_random_group(rig, &layer.shapes[2], sizes->heads);
    layer.attention.latent_norm = rig_random_norm(rig, sizes->latent_size);
    if (rank > 0) {
        MatrixShape map = {.formats = {shape->formats[0]}, .inputs = rank, .outputs = {queries}};
        layer.attention.query_map = rig_random_matrix(rig, &map);
        layer.attention.query_norm = rig_random_norm(rig, rank);
    }
    if (sizes->has_rope) {
        layer.spec.rope = rig_rope(rig, sizes->shared_size, 1.125f);
    }
    // The scores' deviation is about 1.5.
    layer.attention.scale = 1.5f / sqrtf((float)(sizes->latent_size + key_size));
    return layer;
}

// Three products and attention follow each other, and the scores magnify the errors of two.
static float tolerance_of(const Layer *layer) {
    const Rig *rig = layer->rig;
    float roundoff =
        fmaxf(rig_attention_roundoff(rig), rig_product_roundoff(rig, &layer->shapes[0]));
    if (rig->limits.kv_format == FORMAT_FP8) {
        // An error moves a latent to the next FP8 code as often as it is a share of their distance.
        roundoff = sqrtf(roundoff * rig_roundoff(FORMAT_FP8));
    }
    roundoff = fmaxf(roundoff, rig_inner_roundoff(rig, &layer->shapes[1], 2));
    if (layer->attention.query_map != NULL) { // Its input is rounded as the maps' are.
        roundoff = fmaxf(roundoff, rig_inner_roundoff(rig, &layer->shapes[0], 2));
    }
    return 12 * fmaxf(roundoff, rig_inner_roundoff(rig, &layer->shapes[2], 2));
}

static void attend_mla(Rig *rig, const void *argument) {
    const LatentShape *shape = argument;
    int32_t width = shape->sizes.heads * shape->sizes.value_size;
    Layer layer = layer_create(rig, shape);
    layer.limits.attention = &layer.spec;
    Replay *replay = replay_create(rig, layer.limits, LAYERS, shape->length);
    layer.input = replay_add_inputs_of(replay, &layer.shapes[0]);
    layer.output = replay_allocate(replay, width);
    if (shape->sizes.query_rank > 0) {
        layer.attention.query_latents = replay_allocate(replay, shape->sizes.query_rank);
    }
    replay_add_output(replay,
                      (ReplayedRows){layer.output, rig->instance->activation_format, width,
                                     .name = "the output", .tolerance = tolerance_of(&layer)});
    replay->pass = forward;
    replay->context = &layer;
    replay_perform(replay);
}

static void run_batch(Layer *layer, const Batch *batch) {
    Rig *rig = layer->rig;
    float *values = rig_inputs(rig, &layer->shapes[0], batch->step.row_count);
    rig_upload(rig, layer->input, rig->instance->activation_format, values,
               (size_t)batch->step.row_count * layer->shapes[0].inputs);
    free(values);
    rig_plan(rig, batch);
    instance_run(rig->instance, forward, layer);
    rig_finish(rig);
}

// The reference would take minutes to fill a long context. But nothing is rotated, so a few blocks
// can each stand for a stretch of one. A stretch that is left out or counted twice changes the
// mean.
static void attend_far(Rig *rig, const void *argument) {
    enum {
        STRETCHES = 4,
        SEQUENCES = 3,
        MOST_ROWS = 64,
    };
    const LatentShape *shape = argument;
    Format format = rig->instance->activation_format;
    int32_t block = shape->block_size;
    int32_t width = shape->sizes.heads * shape->sizes.value_size;
    int32_t most_blocks = shape->length / block + 1;
    Layer layer = layer_create(rig, shape);
    layer.limits.attention = &layer.spec;
    layer.limits.rows = MOST_ROWS;
    layer.limits.sequences = BACKEND_WIDTH_UNIT;
    layer.limits.length = most_blocks * block;
    rig_prepare(rig, layer.limits, LAYERS, STRETCHES + SEQUENCES);
    layer.input = rig_allocate(rig, format, (size_t)MOST_ROWS * shape->sizes.inputs);
    layer.output = rig_allocate(rig, format, (size_t)MOST_ROWS * width);
    const int32_t *stretches = rig_take_blocks(rig, STRETCHES * block);
    const int32_t *last_blocks = rig_take_blocks(rig, SEQUENCES * block);
    Batch batch = {0};
    for (int32_t i = 0; i < STRETCHES; i++) {
        batch_add_sequence(&batch, block, block, &stretches[i]);
        run_batch(&layer, &batch);
        batch.step = (StepBatch){0};
    }

    // The second step replays the first with its lengths in another order. The third has chunks.
    int32_t *tables = memory_allocate((size_t)SEQUENCES * most_blocks, sizeof *tables);
    for (int32_t step = 0; step < 3; step++) {
        for (int32_t i = 0; i < SEQUENCES; i++) {
            int32_t *table = tables + i * most_blocks;
            int32_t shortness = (i + step) % SEQUENCES;
            int32_t full = (most_blocks - 1) >> 2 * shortness;
            for (int32_t j = 0; j < full; j++) {
                table[j] = stretches[j * STRETCHES / full];
            }
            table[full] = last_blocks[i];
            int32_t rows = step == 2 ? 1 + 2 * shortness : 1;
            batch_add_sequence(&batch, rows, full * block + rows, table);
        }
        run_batch(&layer, &batch);
        rig_check(rig, &(Check){step == 2 ? "chunks far on" : "decodes far on", step, layer.output,
                                format, batch.step.row_count, width, tolerance_of(&layer)});
        batch.step = (StepBatch){0};
    }
    free(tables);
}

static void run_shape(RigRunner *run, Scenario *scenario, LatentShape shape) {
    const LatentSizes *sizes = &shape.sizes;
    run(scenario, &shape,
        "%d heads on latents of %d + %d, own %d, values %d, rank %d, RoPE %d, weights in %s, %s "
        "and %s, %s blocks of "
        "%d, %d tokens",
        sizes->heads, sizes->latent_size, sizes->shared_size, sizes->own_size, sizes->value_size,
        sizes->query_rank, sizes->has_rope, format_name(shape.formats[0]),
        format_name(shape.formats[1]), format_name(shape.formats[2]), format_name(shape.kv_format),
        shape.block_size, shape.length);
}

Test(latent, small_shapes) {
    static const LatentShape shapes[] = {
        {{8, 1, 8, 8, 8, 8, 0, false}, ALL_IN(FORMAT_F32), FORMAT_F32, 16, 70},
        {{24, 3, 40, 16, 24, 16, 0, false}, ALL_IN(FORMAT_BF16), FORMAT_BF16, 32, 40},
        {{16, 18, 16, 8, 8, 8, 0, false}, ALL_IN(FORMAT_F16), FORMAT_F16, 128, 20},
        {{32, 2, 64, 8, 32, 24, 0, false},
         {FORMAT_Q8_0, FORMAT_Q5_0, FORMAT_Q4_1},
         FORMAT_F16,
         16,
         20},
    };
    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        run_shape(rig_run, attend_mla, shapes[i]);
    }
}

Test(latent, with_rope_and_queries_of_a_low_rank) {
    int32_t heads = rig_tests_gpu() ? 20 : 2; // GLM-4.7-Flash's, and then DeepSeek-V3's.
    const LatentShape shapes[] = {
        {{24, 3, 40, 16, 24, 16, 0, true}, ALL_IN(FORMAT_F16), FORMAT_F16, 16, 40},
        {{8, 2, 8, 8, 8, 8, 24, true}, ALL_IN(FORMAT_F32), FORMAT_F32, 16, 40},
        {{32, 2, 64, 8, 32, 24, 64, false}, ALL_IN(FORMAT_Q8_0), FORMAT_F16, 16, 20},
        {{256, heads, 512, 64, 192, 256, 768, true}, ALL_IN(FORMAT_BF16), FORMAT_BF16, 64, 40},
        {{64, rig_tests_gpu() ? 128 : 1, 512, 64, 128, 128, 1536, true},
         ALL_IN(FORMAT_BF16),
         FORMAT_FP8,
         16,
         20},
    };
    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        run_shape(rig_run, attend_mla, shapes[i]);
    }
}

// Two blocks are written, the second is moved back to follow nothing, and a decode reads it.
static void attend_after_a_shift(Rig *rig, const void *argument) {
    const LatentShape *shape = argument;
    Format format = rig->instance->activation_format;
    int32_t block = shape->block_size;
    int32_t width = shape->sizes.heads * shape->sizes.value_size;
    Layer layer = layer_create(rig, shape);
    layer.limits.attention = &layer.spec;
    layer.limits.rows = layer.limits.length = 2 * block;
    layer.limits.sequences = BACKEND_WIDTH_UNIT;
    rig_prepare(rig, layer.limits, LAYERS, 4);
    layer.input = rig_allocate(rig, format, (size_t)2 * block * shape->sizes.inputs);
    layer.output = rig_allocate(rig, format, (size_t)2 * block * width);
    const int32_t *blocks = rig_take_blocks(rig, 4 * block);
    Batch batch = {0};
    batch_add_sequence(&batch, 2 * block, 2 * block, blocks);
    run_batch(&layer, &batch);
    op_move_blocks(rig->instance, &(BlockMove){blocks[1], blocks[2], block}, 1);
    batch.step = (StepBatch){0};
    batch_add_sequence(&batch, 1, block + 1, blocks + 2);
    run_batch(&layer, &batch);
    rig_check(rig, &(Check){"the decode", 0, layer.output, format, 1, width, tolerance_of(&layer)});
}

Test(latent, a_shift_turns_the_shared_keys) {
    run_shape(
        rig_run, attend_after_a_shift,
        (LatentShape){{24, 3, 16, 64, 8, 16, 0, true}, ALL_IN(FORMAT_F16), FORMAT_F16, 16, 0});
}

// Kimi Linear's. A CPU takes fewer inputs and heads.
static LatentSizes published_sizes(int32_t inputs) {
    return (LatentSizes){
        rig_tests_gpu() ? inputs : 256, rig_tests_gpu() ? 32 : 2, 512, 64, 128, 128, 0, false};
}

Test(large, latent) {
    run_shape(rig_run, attend_mla,
              (LatentShape){published_sizes(2304), ALL_IN(FORMAT_BF16), FORMAT_BF16, 64, 100});
}

Test(large, latent_in_small_formats) {
    run_shape(
        rig_run, attend_mla,
        (LatentShape){
            published_sizes(256), {FORMAT_Q4_K, FORMAT_Q5_0, FORMAT_Q6_K}, FORMAT_F16, 16, 40});
    run_shape(rig_run, attend_mla,
              (LatentShape){published_sizes(256), ALL_IN(FORMAT_BF16), FORMAT_FP8, 32, 40});
}

Test(large, latent_over_long_contexts) {
    run_shape(rig_run, attend_far,
              (LatentShape){published_sizes(256), ALL_IN(FORMAT_BF16), FORMAT_BF16, 64, 9000});
    run_shape(rig_run, attend_far,
              (LatentShape){
                  {24, 3, 40, 16, 24, 16, 0, false}, ALL_IN(FORMAT_F16), FORMAT_F16, 16, 20000});
}

Test(determinism, latent) {
    LatentSizes sizes =
        rig_tests_gpu() ? published_sizes(1024) : (LatentSizes){32, 3, 64, 16, 32, 32, 0, false};
    run_shape(
        rig_run_deterministic, attend_mla,
        (LatentShape){sizes, ALL_IN(FORMAT_BF16), FORMAT_BF16, 16, rig_tests_gpu() ? 600 : 140});
    run_shape(rig_run_deterministic, attend_mla,
              (LatentShape){sizes, ALL_IN(FORMAT_Q8_0), FORMAT_F16, 64, 70});
}

Test(profile, latent, .init = cr_redirect_stdout) {
    run_shape(
        rig_run_profiled, attend_mla,
        (LatentShape){{8, 2, 16, 8, 8, 8, 0, false}, ALL_IN(FORMAT_BF16), FORMAT_BF16, 16, 20});
    rig_expect_in_profile("latent attention");
}
