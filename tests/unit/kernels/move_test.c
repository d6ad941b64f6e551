// move_blocks. The pool's layout is private, but the same for the same block. So a pool whose
// blocks were moved is compared, number by number, with one where they were written at their new
// positions in the first place.
#include <math.h>

#include "tests/unit/kernels/rig.h"

enum {
    INPUTS = 16,
    LAYERS = 3,
    MOST_BLOCKS = 1024, // Before any that is moved.
};

typedef struct {
    int32_t kv_heads;
    int32_t head_size;
    int32_t block_size;
    Format kv_format;
    int32_t moves;
    int32_t farthest; // In blocks.
    int32_t rotated;  // Of a head's dimensions.
} MoveShape;

typedef struct {
    Rig *rig;
    const MoveShape *shape;
    Matrix *matrices[LAYERS];
    View input;
    float *inputs; // [move][token][INPUTS]
    Attention attention;
} Stage;

// Writes one move's tokens to `block`, as a sequence's block at `position`.
static void write_block(Stage *stage, int32_t move, int32_t block, int32_t position) {
    Rig *rig = stage->rig;
    int32_t size = stage->shape->block_size;
    int32_t table[MOST_BLOCKS + 1] = {0};
    table[position / size] = block;
    rig_upload(rig, stage->input, rig->instance->activation_format,
               stage->inputs + move * size * INPUTS, size * INPUTS);
    Batch batch = {0};
    batch_add_sequence(&batch, size, position + size, table);
    rig_plan(rig, &batch);
    for (int32_t layer = 0; layer < LAYERS; layer++) {
        stage->attention.layer = layer;
        op_project_qkv(rig->instance, stage->input, stage->matrices[layer], &stage->attention);
    }
    rig_finish(rig);
}

static Numbers download_pool(Rig *rig) {
    return rig_download(rig, rig->kv_pool, rig->limits.kv_format, rig->kv_numbers);
}

static Stage stage_create(Rig *rig, const MoveShape *shape) {
    int32_t width = shape->kv_heads * shape->head_size;
    Stage stage = {rig, .shape = shape};
    MatrixShape matrix = {
        .formats = {FORMAT_BF16}, .inputs = INPUTS, .outputs = {width, width, width}};
    for (int32_t layer = 0; layer < LAYERS; layer++) {
        stage.matrices[layer] = rig_random_matrix(rig, &matrix);
    }
    AttentionSpec specs[LAYERS];
    for (int32_t layer = 0; layer < LAYERS; layer++) {
        specs[layer] =
            (AttentionSpec){shape->kv_heads, shape->kv_heads, shape->head_size, .row = layer};
    }
    // The last layer has no RoPE.
    if (shape->rotated > 0) {
        specs[0].rope = specs[1].rope = rig_rope(rig, shape->rotated, 1.25f);
    }
    StepLimits limits = {
        .rows = shape->block_size,
        .sequences = 1,
        .length = (MOST_BLOCKS + 1) * shape->block_size,
        .width = INPUTS,
        .attention = specs,
        .attention_count = LAYERS,
        .block_size = shape->block_size,
        .kv_format = shape->kv_format,
    };
    rig_prepare(rig, limits, LAYERS, 2 * shape->moves + 1);
    float *zeros = memory_allocate(rig->kv_numbers, sizeof *zeros);
    rig_upload(rig, rig->kv_pool, shape->kv_format, zeros, rig->kv_numbers);
    free(zeros);
    Format format = rig->instance->activation_format;
    stage.input = rig_allocate(rig, format, shape->block_size * INPUTS);
    stage.inputs = rig_inputs(rig, &matrix, shape->moves * shape->block_size);
    stage.attention.queries = rig_allocate(rig, format, shape->block_size * width);
    stage.attention.scale = 1;
    return stage;
}

// A key has had two roundings, and its standard one, each as large as the length of its pair of
// dimensions allows: at most 6. So have their angles, in float32.
static float tolerance_of(const Rig *rig, const MoveShape *shape) {
    float roundoff =
        fmaxf(rig_roundoff(shape->kv_format), rig_roundoff(rig->instance->activation_format));
    float angle = 3 * 0x1p-24f * (float)((shape->farthest + 1) * shape->block_size);
    return shape->rotated == 0 ? 0 : 6 * (roundoff + angle);
}

static size_t count_changed(Numbers before, Numbers after) {
    size_t changed = 0;
    for (size_t i = 0; i < before.count; i++) {
        changed += before.values[i] != 0 && before.values[i] != after.values[i];
    }
    return changed;
}

// Half of the moves go to other blocks, all in one call. The rest stay in theirs, in a second.
static void move_blocks(Rig *rig, const void *argument) {
    const MoveShape *shape = argument;
    int32_t size = shape->block_size;
    Stage stage = stage_create(rig, shape);
    BlockMove *moves = memory_allocate(shape->moves, sizeof *moves);
    int32_t *positions = memory_allocate(shape->moves, sizeof *positions);
    int32_t copies = shape->moves / 2;
    for (int32_t i = 0; i < shape->moves; i++) {
        int32_t index = i == 0 ? shape->farthest : 1 + (int32_t)rig_random(rig, shape->farthest);
        positions[i] = index * size;
        moves[i].from = *rig_take_blocks(rig, size);
        moves[i].to = i < copies ? *rig_take_blocks(rig, size) : moves[i].from;
        moves[i].distance = (1 + (int32_t)rig_random(rig, index)) * size;
        write_block(&stage, i, moves[i].from, positions[i]);
    }
    Numbers before = download_pool(rig);
    op_move_blocks(rig->instance, moves, copies);
    Numbers copied = download_pool(rig);
    size_t changed = count_changed(before, copied);
    cr_expect(changed == 0, "%s: moves to other blocks changed %zu numbers of their sources",
              rig->label, changed);
    op_move_blocks(rig->instance, moves + copies, shape->moves - copies);
    Numbers moved = download_pool(rig);

    for (int32_t i = 0; i < shape->moves; i++) {
        write_block(&stage, i, moves[i].to, positions[i] - moves[i].distance);
    }
    Numbers written = download_pool(rig);
    rig_expect_close(rig, "the pool after the moves, in rows of a block's size", moved, written,
                     (int32_t)step_page_numbers(&rig->limits), tolerance_of(rig, shape));
    free(written.values);
    free(moved.values);
    free(copied.values);
    free(before.values);
    free(positions);
    free(moves);
    free(stage.inputs);
}

Test(move, keys_equal_those_rotated_at_their_new_positions) {
    const MoveShape shapes[] = {
        {1, 8, 16, FORMAT_F32, 4, 3, 8},
        {3, 24, 32, FORMAT_F16, 5, 20, 24},
        {2, 128, rig_tests_gpu() ? 64 : 16, FORMAT_BF16, 2, 100, 128},
        {2, 64, 16, FORMAT_FP8, 4, 5, 64},
        {1, 256, rig_tests_gpu() ? 256 : 16, FORMAT_F16, 2, 2, 256},
        {1, 16, 16, FORMAT_F16, rig_tests_gpu() ? 700 : 4, MOST_BLOCKS, 16},
        {2, 40, 16, FORMAT_BF16, 4, 3, 0},
        {2, 64, 16, FORMAT_BF16, 4, 3, 16},
        {1, 512, 16, FORMAT_BF16, 2, 2, 512},
    };
    for (const MoveShape *shape = shapes; shape < shapes + COUNT_OF(shapes); shape++) {
        rig_run(move_blocks, shape, "%d moves of %s blocks of %d, %d heads of %d, %d rotated",
                shape->moves, format_name(shape->kv_format), shape->block_size, shape->kv_heads,
                shape->head_size, shape->rotated);
    }
}
