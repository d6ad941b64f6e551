// In deterministic mode a row has the same bits in any batch and any chunk.
//
// One text is computed alone, in the largest chunks, and that is the standard. Every later sequence
// is a piece of the same text, so every row of every step can be held to it.
#include <string.h>

#include "kernels/sampling.h"
#include "tests/unit/kernels/toy.h"

enum {
    SEQUENCES = 264,
    VOCABULARY = 203,
    BLOCK_SIZE = 16,
    SAMPLED_ROWS = 3, // At the end of each piece.
    TOP_LOGPROBS = 2,
};

typedef struct {
    Format format;
    int32_t head_size;
    int32_t window;
    int32_t cpu_length; // A GPU is quick enough for the longest every time.
} Case;

typedef enum {
    PART_RESIDUAL,
    PART_LOGITS,
    PART_RESULT,
    PART_COUNT,
} Part;

typedef struct {
    Toy toy;
    int32_t hidden;
    int32_t length;
    int32_t most_rows; // Of a piece.
    const int32_t *blocks;
    char *standard[PART_COUNT]; // By position.
    bool is_standard_known;
    int32_t differences;

    Batch batch;
    int32_t positions[RIG_MAX_ROWS]; // Of the batch's rows.
} Trial;

static void add_piece(Trial *trial, const int32_t *blocks, int32_t start, int32_t rows) {
    Batch *batch = &trial->batch;
    int32_t slot = batch->step.sequence_count;
    for (int32_t i = 0; i < rows; i++) {
        int32_t row = batch->step.row_count + i;
        int32_t position = trial->positions[row] = start + i;
        batch->tokens[row] = (int32_t)(sampling_mix(position) % VOCABULARY);
        if (!trial->is_standard_known || i >= rows - SAMPLED_ROWS) {
            StepSample *sample = batch_add_sample(batch, row);
            sample->slot = slot;
            sample->output_index = position;
            sample->top_logprobs = TOP_LOGPROBS;
            sample->sampling.temperature = 1;
            sample->sampling.top_p = position % 2 == 0 ? 1 : 0.9f;
        }
    }
    batch_add_sequence(batch, rows, start + rows, blocks);
}

static void add_random_piece(Trial *trial, int32_t rows) {
    uint32_t start = rig_random(trial->toy.rig, trial->length - rows + 1);
    add_piece(trial, trial->blocks, (int32_t)start, rows);
}

static void compare(Trial *trial, Part part, int32_t row, const void *got, size_t bytes) {
    static const char *const names[PART_COUNT] = {"residual", "logits", "result"};
    if (trial->standard[part] == NULL) {
        trial->standard[part] = memory_allocate(trial->length, bytes);
    }
    char *wanted = trial->standard[part] + trial->positions[row] * bytes;
    const StepBatch *step = &trial->batch.step;
    if (!trial->is_standard_known) {
        memcpy(wanted, got, bytes);
    } else if (memcmp(wanted, got, bytes) != 0 && trial->differences++ == 0) {
        cr_expect_fail("%s: other bits in the %s of position %d, as row %d of %d in %d sequences",
                       trial->toy.rig->label, names[part], trial->positions[row], row,
                       step->row_count, step->sequence_count);
    }
}

static void compare_residuals(Trial *trial) {
    size_t rows = trial->batch.step.row_count;
    Numbers got =
        rig_download(trial->toy.rig, trial->toy.update.residual, FORMAT_F32, rows * trial->hidden);
    INVARIANT(numbers_compare(got, got, 0).count == 0); // No NaN, which would hide a difference.
    for (size_t row = 0; row < rows; row++) {
        compare(trial, PART_RESIDUAL, (int32_t)row, got.values + row * trial->hidden,
                trial->hidden * sizeof(float));
    }
    free(got.values);
}

static void compare_logits(Trial *trial, int32_t first, int32_t count) {
    Numbers got =
        rig_download(trial->toy.rig, trial->toy.logits, FORMAT_F32, (size_t)count * VOCABULARY);
    for (int32_t i = 0; i < count; i++) {
        compare(trial, PART_LOGITS, trial->batch.samples[first + i].row,
                got.values + (size_t)i * VOCABULARY, VOCABULARY * sizeof(float));
    }
    free(got.values);
}

static void run_step(Trial *trial) {
    Rig *rig = trial->toy.rig;
    int32_t sample_count = trial->batch.step.sample_count;
    toy_run(&trial->toy, &trial->batch);
    compare_residuals(trial);
    for (int32_t first = 0; first < sample_count; first += SEQUENCES) {
        int32_t count = MIN(SEQUENCES, sample_count - first);
        toy_project_logits(&trial->toy, first, count);
        compare_logits(trial, first, count);
        op_sample(rig->instance, first, count, trial->toy.logits);
    }
    const StepResult *results = rig_finish(rig);
    for (int32_t i = 0; i < sample_count; i++) {
        compare(trial, PART_RESULT, trial->batch.samples[i].row, &results[i],
                (1 + TOP_LOGPROBS) * sizeof(TokenLogprob));
    }
    trial->batch.step = (StepBatch){0};
}

static void set_the_standard(Trial *trial) {
    for (int32_t start = 0; start < trial->length; start += RIG_MAX_ROWS) {
        add_piece(trial, trial->blocks, start, MIN(RIG_MAX_ROWS, trial->length - start));
        run_step(trial);
    }
    trial->is_standard_known = true;
}

// On both sides of each length at which attention may be split.
static void decode_alone(Trial *trial) {
    for (int32_t edge = 1; edge < trial->length; edge *= 2) {
        for (int32_t position = edge - 1; position <= edge; position++) {
            add_piece(trial, trial->blocks, position, 1);
            run_step(trial);
        }
    }
}

// As one chunk, and as that many decodes.
static void run_every_row_count(Trial *trial) {
    for (int i = 0; i < RIG_ROW_COUNTS && rig_row_counts[i] <= trial->most_rows; i++) {
        add_random_piece(trial, rig_row_counts[i]);
        run_step(trial);
        if (rig_row_counts[i] <= SEQUENCES) {
            while (trial->batch.step.row_count < rig_row_counts[i]) {
                add_random_piece(trial, 1);
            }
            run_step(trial);
        }
    }
}

static int32_t random_size(Rig *rig, int32_t most) {
    return 1 + (int32_t)(rig_random(rig, most) >> rig_random(rig, 8));
}

// From its first token on, in blocks that hold nothing yet.
static void run_in_a_crowd(Trial *trial) {
    Rig *rig = trial->toy.rig;
    const int32_t *blocks = rig_take_blocks(rig, trial->length);
    for (int32_t start = 0; start < trial->length;) {
        for (int32_t decodes = random_size(rig, trial->most_rows / 8); decodes > 1; decodes--) {
            add_random_piece(trial, 1);
        }
        if (rig_random(rig, 2) == 0) {
            add_random_piece(trial, random_size(rig, trial->most_rows / 4));
        }
        int32_t rows = random_size(rig, MIN(trial->length / 8, trial->most_rows));
        rows = MIN(rows, trial->length - start);
        add_piece(trial, blocks, start, rows);
        run_step(trial);
        start += rows;
    }
}

static void keeps_its_bits(Rig *rig, const void *shape) {
    const Case *test = shape;
    // A GPU splits only sums that are long enough.
    bool is_large = rig_tests_gpu();
    Trial *trial = memory_allocate(1, sizeof *trial);
    trial->hidden = is_large ? 1024 : 256;
    trial->length = is_large ? 4200 : test->cpu_length;
    trial->most_rows = is_large ? RIG_MAX_ROWS : 130;
    ToyShape toy = {
        .format = test->format,
        .hidden = trial->hidden,
        .feed_forward = is_large ? 2048 : 256,
        .blocks = 2 * DIVIDE_UP(trial->length, BLOCK_SIZE),
        .attention = {.window = test->window,
                      .query_heads = (is_large ? 2048 : 256) / test->head_size,
                      .kv_heads = is_large ? 2 : 1,
                      .head_size = test->head_size},
        .limits = {.sequences = SEQUENCES,
                   .length = trial->length,
                   .vocabulary = VOCABULARY,
                   .block_size = BLOCK_SIZE},
    };
    trial->toy = toy_create(rig, &toy);
    trial->blocks = rig_take_blocks(rig, trial->length);
    set_the_standard(trial);
    decode_alone(trial);
    run_every_row_count(trial);
    run_in_a_crowd(trial);
    for (int part = 0; part < PART_COUNT; part++) {
        free(trial->standard[part]);
    }
    free(trial);
}

static void run_case(Case test) {
    rig_run_deterministic(keeps_its_bits, &test, "%s, heads of %d, window %d",
                          format_name(test.format), test.head_size, test.window);
}

Test(determinism, dense_weights) {
    run_case((Case){FORMAT_BF16, .head_size = 128, .cpu_length = 2100});
    run_case((Case){FORMAT_BF16, .head_size = 64, .window = 150, .cpu_length = 300});
    run_case((Case){FORMAT_BF16, .head_size = 256, .cpu_length = 150});
}

Test(determinism, quantized_weights) {
    run_case((Case){FORMAT_Q4_K, .head_size = 64, .cpu_length = 150});
    run_case((Case){FORMAT_Q6_K, .head_size = 128, .window = 1000, .cpu_length = 150});
    run_case((Case){FORMAT_Q8_0, .head_size = 256, .window = 77, .cpu_length = 150});
}
