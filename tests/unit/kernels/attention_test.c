// attend, on keys and values that every backend computes exactly: small sums of sixteenths,
// unrotated. Every format holds them but FP8, whose rounding is then the same everywhere.
// Each query is the key of a token at an edge of what its row may see, on one side or the other, so
// that one token too many or too few changes the result however long the context.
#include "kernels/sampling.h"
#include "tests/unit/kernels/rig.h"

enum {
    INPUTS = 16,
    LAYERS = 2,
    MAX_GROUPS = 8,
};

// `count` sequences of `rows` rows, each with `growth` more tokens of context than the one before.
typedef struct {
    int32_t count;
    int32_t rows;
    int32_t context;
    int32_t growth;
} Group;

// The first `tokens` of so many sequences, from `first` on, are in the blocks of the first of them.
// Prefixes that lie within others come after those.
typedef struct {
    int32_t first;
    int32_t count;
    int32_t tokens;
} Prefix;

typedef struct {
    const char *name;
    Group groups[MAX_GROUPS];
} Workload;

typedef struct {
    int32_t query_heads;
    int32_t kv_heads;
    int32_t head_size;
    int32_t block_size;
    Format kv_format;
    int32_t window;
    int32_t other_window; // Of the layer before.
} Heads;

typedef struct {
    const Heads *heads;
    const Workload *workload;
    bool is_bidirectional; // And has no rotation at all.
    bool has_sinks;
    bool has_gates;
    int32_t picture;        // If not 0, runs of so many rows, with text between, see one another.
    const Prefix *prefixes; // Up to one with no sequences, or NULL.
} AttentionCase;

typedef struct {
    Rig *rig;
    float *weights; // [query, key and value outputs][INPUTS]
    Matrix *matrix;
    View input;
    Attention attention;
    const Prefix *prefixes;
} Stage;

// The first sequence that has this token of another.
static int32_t owner_of(const Prefix *prefixes, int32_t sequence, int32_t position) {
    for (const Prefix *prefix = prefixes; prefix != NULL && prefix->count > 0; prefix++) {
        if (sequence >= prefix->first && sequence < prefix->first + prefix->count &&
            position < prefix->tokens) {
            return prefix->first;
        }
    }
    return sequence;
}

static float input_of(const Stage *stage, int32_t sequence, int32_t position, int32_t index) {
    int32_t owner = owner_of(stage->prefixes, sequence, position);
    uint64_t bits = sampling_mix((uint64_t)(owner + 1) << 32 | (uint32_t)position);
    return bits >> index & 1 ? 1 : -1;
}

// Stores the KV of a batch whose sequences have the numbers from `first_sequence` on.
static void store(const Stage *stage, const Batch *batch, int32_t first_sequence) {
    Rig *rig = stage->rig;
    float values[RIG_MAX_ROWS * INPUTS];
    float *value = values;
    for (int32_t i = 0; i < batch->step.sequence_count; i++) {
        const StepSequence *sequence = &batch->sequences[i];
        for (int32_t at = sequence->length - sequence->row_count; at < sequence->length; at++) {
            for (int32_t index = 0; index < INPUTS; index++) {
                *value++ = input_of(stage, first_sequence + i, at, index);
            }
        }
    }
    rig_upload(rig, stage->input, rig->instance->activation_format, values, value - values);
    rig_plan(rig, batch);
    op_project_qkv(rig->instance, stage->input, stage->matrix, &stage->attention);
}

static void store_context(const Stage *stage, const StepSequence *sequence, int32_t number) {
    int32_t context = sequence->length - sequence->row_count;
    int32_t stored = 0;
    while (owner_of(stage->prefixes, number, stored) != number) {
        stored++;
    }
    for (; stored < context; stored += RIG_MAX_ROWS) {
        int32_t rows = MIN(context - stored, RIG_MAX_ROWS);
        Batch batch = {0};
        batch_add_sequence(&batch, rows, stored + rows, sequence->blocks[0]);
        store(stage, &batch, number);
        rig_finish(stage->rig);
    }
}

// `own` is the last token that it sees, but for those `ahead`.
static void write_query(const Stage *stage, int32_t sequence, int32_t own, int32_t ahead,
                        int32_t head, float *query) {
    const AttentionSpec *spec = &stage->rig->specs[stage->attention.layer];
    int32_t window = spec->window;
    int32_t first = window > 0 ? MAX(own + 1 - window, 0) : 0;
    int32_t last = own + ahead;
    int32_t inside = first + (int32_t)rig_random(stage->rig, last + 1 - first);
    int32_t targets[] = {last, last + 1, first, first - 1, inside, inside & ~15, inside | 15};
    int32_t target = targets[rig_random(stage->rig, COUNT_OF(targets))];
    float input[INPUTS];
    for (int32_t index = 0; index < INPUTS; index++) {
        input[index] = input_of(stage, sequence, target, index);
    }
    int32_t key_head = spec->query_heads + head / (spec->query_heads / spec->kv_heads);
    const float *weights = stage->weights + (size_t)key_head * spec->head_size * INPUTS;
    for (int32_t i = 0; i < spec->head_size; i++) {
        for (int32_t index = 0; index < INPUTS; index++) {
            query[i] += *weights++ * input[index];
        }
    }
}

static void upload_queries(const Stage *stage, const Batch *batch) {
    Rig *rig = stage->rig;
    const AttentionSpec *spec = &rig->specs[stage->attention.layer];
    size_t count = (size_t)batch->step.row_count * spec->query_heads * spec->head_size;
    float *queries = memory_allocate(count, sizeof *queries);
    float *query = queries;
    int32_t row = 0;
    for (int32_t i = 0; i < batch->step.sequence_count; i++) {
        const StepSequence *sequence = &batch->sequences[i];
        for (int32_t at = sequence->length - sequence->row_count; at < sequence->length; at++) {
            int32_t own = stage->attention.is_bidirectional ? sequence->length - 1 : at;
            int32_t ahead = step_place(&batch->step, row++, at).ahead;
            for (int32_t head = 0; head < spec->query_heads; head++) {
                write_query(stage, i, own, ahead, head, query);
                query += spec->head_size;
            }
        }
    }
    rig_upload(rig, stage->attention.queries, rig->instance->activation_format, queries, count);
    free(queries);
}

// Prepares the backend for the workload, and fills in its batch.
static void prepare(Rig *rig, const AttentionCase *shape, Batch *batch) {
    const Heads *heads = shape->heads;
    static const float no_turning[BACKEND_MAX_HEAD_SIZE / 2] = {0};
    RotaryEmbedding rope = rig_rope(rig, heads->head_size, 1);
    rig_upload(rig, rope.frequencies, FORMAT_F32, no_turning, heads->head_size / 2);
    if (shape->is_bidirectional) {
        rope = (RotaryEmbedding){0};
    }
    AttentionSpec specs[LAYERS];
    for (int32_t i = 0; i < LAYERS; i++) {
        specs[i] = (AttentionSpec){
            heads->query_heads, heads->kv_heads,
            heads->head_size,   .window = i == LAYERS - 1 ? heads->window : heads->other_window,
            .rope = rope,       .row = i};
    }
    StepLimits limits = {
        .attention = specs,
        .attention_count = LAYERS,
        .block_size = heads->block_size,
        .kv_format = heads->kv_format,
    };
    int32_t blocks = 0;
    for (const Group *group = shape->workload->groups; group->count > 0; group++) {
        for (int32_t i = 0; i < group->count; i++) {
            int32_t length = group->context + i * group->growth + group->rows;
            batch_add_sequence(batch, group->rows, length, NULL);
            blocks += DIVIDE_UP(length, heads->block_size);
            limits.length = MAX(limits.length, length);
        }
    }
    limits.sequences = batch->step.sequence_count;
    rig_prepare(rig, limits, LAYERS, blocks + 3);
    for (int32_t i = 0; i < batch->step.sequence_count; i++) {
        int32_t *table = (int32_t *)rig_take_blocks(rig, batch->sequences[i].length);
        batch->sequences[i].blocks[0] = table;
        for (int32_t at = 0; at * heads->block_size < batch->sequences[i].length; at++) {
            int32_t owner = owner_of(shape->prefixes, i, at * heads->block_size);
            table[at] = batch->sequences[owner].blocks[0][at];
        }
    }
}

static void place_pictures(Batch *batch, int32_t picture, StepPlace *places) {
    for (int32_t i = 0; i < batch->step.sequence_count; i++) {
        const StepSequence *sequence = &batch->sequences[i];
        for (int32_t row = 0; row < sequence->row_count; row++) {
            int32_t left = picture - 1 - (row + 9 * i) % (picture + 5);
            places[sequence->first_row + row] =
                (StepPlace){.ahead = MAX(MIN(left, sequence->row_count - 1 - row), 0)};
        }
    }
    batch->step.places = places;
}

static void attend(Rig *rig, const void *argument) {
    const AttentionCase *shape = argument;
    const Heads *heads = shape->heads;
    Format format = rig->instance->activation_format;
    int32_t width = heads->query_heads * heads->head_size;
    int32_t outputs = width + 2 * heads->kv_heads * heads->head_size;
    Stage stage = {.rig = rig, .weights = memory_allocate((size_t)outputs * INPUTS, sizeof(float))};
    for (int32_t i = 0; i < outputs * INPUTS; i++) {
        stage.weights[i] = ((float)rig_random(rig, 15) - 7) / 16;
    }
    stage.prefixes = shape->prefixes;
    stage.matrix = rig_matrix_of(rig, FORMAT_BF16, stage.weights, outputs, INPUTS);
    Batch batch = {0};
    prepare(rig, shape, &batch);
    stage.input = rig_allocate(rig, format, (size_t)RIG_MAX_ROWS * INPUTS);
    stage.attention = (Attention){
        .layer = LAYERS - 1,
        .queries = rig_allocate(rig, format, (size_t)RIG_MAX_ROWS * width),
        .scale = 9.0f / (float)heads->head_size, // A query's own key scores about 10.
        .is_bidirectional = shape->is_bidirectional,
        .sees_ahead = shape->picture > 0,
    };
    StepPlace places[RIG_MAX_ROWS];
    if (shape->picture > 0) {
        place_pictures(&batch, shape->picture, places);
    }
    View output = rig_allocate(rig, format, (size_t)RIG_MAX_ROWS * width);

    for (int32_t i = 0; i < batch.step.sequence_count; i++) {
        store_context(&stage, &batch.sequences[i], i);
    }
    store(&stage, &batch, 0);
    rig_spoil(rig, stage.attention.queries, format, (size_t)RIG_MAX_ROWS * width);
    upload_queries(&stage, &batch);
    if (shape->has_sinks) { // On either side of the best score.
        stage.attention.sinks = rig_random_floats(rig, heads->query_heads, 6, 14);
    }
    if (shape->has_gates) {
        size_t count = (size_t)batch.step.row_count * width;
        float *gates = rig_uniform(rig, count, 0, 1);
        stage.attention.gates = rig_allocate(rig, format, (size_t)RIG_MAX_ROWS * width);
        rig_upload(rig, stage.attention.gates, format, gates, count);
        free(gates);
    }
    op_attend(rig->instance, &stage.attention, output);
    rig_finish(rig);
    rig_check(rig, &(Check){"attention", 0, output, format, batch.step.row_count, width,
                            4 * rig_attention_roundoff(rig)});
    free(stage.weights);
}

static void run_all(const Heads *all_heads, size_t head_count, const Workload *workloads,
                    size_t workload_count) {
    for (const Heads *heads = all_heads; heads < all_heads + head_count; heads++) {
        for (size_t i = 0; i < workload_count; i++) {
            rig_run(attend, &(AttentionCase){heads, .workload = &workloads[i]},
                    "%s, %d/%d heads of %d, %s blocks of %d, window %d beside %d",
                    workloads[i].name, heads->query_heads, heads->kv_heads, heads->head_size,
                    format_name(heads->kv_format), heads->block_size, heads->window,
                    heads->other_window);
        }
    }
}

static const Workload small_workloads[] = {
    {"decodes", {{1, 1, 0, 0}, {3, 1, 14, 1}, {3, 1, 62, 1}, {2, 1, 255, 1}, {1, 1, 700, 0}}},
    {"decodes and chunks",
     {{2, 1, 5, 140},
      {1, 70, 0, 0},
      {2, 2, 31, 96},
      {1, 33, 250, 0},
      {1, 1, 64, 0},
      {1, 17, 15, 0}}},
};

Test(attention, head_shapes) {
    static const Heads heads[] = {
        {1, 1, 8, 16, FORMAT_F32, 0, 0},    {3, 1, 24, 32, FORMAT_F16, 0, 0},
        {4, 2, 32, 256, FORMAT_BF16, 0, 0}, {7, 1, 40, 16, FORMAT_BF16, 0, 0},
        {9, 3, 64, 32, FORMAT_BF16, 0, 0},  {2, 2, 64, 16, FORMAT_F16, 0, 0},
        {7, 1, 64, 128, FORMAT_F32, 0, 0},  {20, 1, 64, 64, FORMAT_BF16, 0, 0},
        {2, 1, 80, 64, FORMAT_F16, 0, 0},   {3, 1, 96, 16, FORMAT_BF16, 0, 0},
        {8, 2, 128, 16, FORMAT_BF16, 0, 0}, {8, 2, 128, 64, FORMAT_BF16, 0, 0},
        {8, 1, 128, 32, FORMAT_F16, 0, 0},  {1, 1, 128, 256, FORMAT_F32, 0, 0},
        {3, 1, 136, 32, FORMAT_F32, 0, 0},  {1, 1, 200, 128, FORMAT_BF16, 0, 0},
        {4, 1, 256, 16, FORMAT_BF16, 0, 0}, {2, 1, 256, 64, FORMAT_F32, 0, 0},
        {40, 1, 16, 16, FORMAT_F16, 0, 0},
    };
    run_all(heads, COUNT_OF(heads), small_workloads, COUNT_OF(small_workloads));
}

Test(attention, windows) {
    static const Heads heads[] = {
        {2, 1, 64, 16, FORMAT_BF16, 1, 1},    {3, 1, 64, 32, FORMAT_F16, 5, 0},
        {4, 1, 128, 64, FORMAT_BF16, 64, 64}, {4, 1, 128, 16, FORMAT_BF16, 100, 0},
        {7, 1, 24, 16, FORMAT_F32, 33, 200},  {2, 2, 64, 256, FORMAT_F16, 257, 257},
    };
    run_all(heads, COUNT_OF(heads), small_workloads, COUNT_OF(small_workloads));
}

Test(attention, heads_of_512) {
    static const Heads heads[] = {
        {8, 1, 512, 16, FORMAT_BF16, 0, 0},
        {2, 2, 272, 32, FORMAT_F16, 0, 0},
        {2, 1, 512, 64, FORMAT_FP8, 0, 0},
    };
    run_all(heads, COUNT_OF(heads), small_workloads, COUNT_OF(small_workloads));
}

Test(attention, sinks_and_gates) {
    static const Heads heads[] = {
        {16, 2, 64, 16, FORMAT_BF16, 128, 0},
        {8, 1, 64, 16, FORMAT_FP8, 0, 128},
        {3, 1, 24, 32, FORMAT_F16, 0, 0},
        {4, 2, 256, 16, FORMAT_BF16, 0, 0},
    };
    // A long decode is cut among many blocks of a GPU, and must still count its sink once.
    const Workload workloads[] = {
        small_workloads[0], small_workloads[1], {"one long decode", {{1, 1, 3000, 0}}}};
    for (size_t i = 0; i < COUNT_OF(heads) * COUNT_OF(workloads); i++) {
        AttentionCase shape = {&heads[i % COUNT_OF(heads)],
                               .workload = &workloads[i / COUNT_OF(heads)]};
        shape.has_sinks = shape.heads->head_size <= 64;
        shape.has_gates = shape.heads->head_size != 64;
        rig_run(attend, &shape, "%s, %d/%d heads of %d in %s%s%s", shape.workload->name,
                shape.heads->query_heads, shape.heads->kv_heads, shape.heads->head_size,
                format_name(shape.heads->kv_format), shape.has_sinks ? ", sinks" : "",
                shape.has_gates ? ", gates" : "");
    }
}

Test(attention, large_batches) {
    static const Heads heads[] = {
        {3, 1, 64, 32, FORMAT_F16, 0, 0},
        {4, 1, 128, 64, FORMAT_BF16, 0, 0},
        {2, 2, 64, 16, FORMAT_BF16, 300, 300},
    };
    static const Workload workloads[] = {
        {"one long decode", {{1, 1, 5000, 0}}},
        {"a long decode among short", {{3, 1, 3, 40}, {1, 1, 20000, 0}, {4, 1, 100, 333}}},
        {"hundreds of decodes", {{150, 1, 0, 1}, {150, 1, 7, 0}}},
        {"a long prompt", {{1, 1100, 0, 0}}},
        {"chunks on long contexts", {{1, 1, 3000, 0}, {1, 130, 2000, 0}, {2, 128, 128, 129}}},
    };
    run_all(heads, COUNT_OF(heads), workloads, COUNT_OF(workloads));
}

// Two groups within a short prefix of them all, with a chunk among one of them, and a pair.
Test(large, attention_to_shared_prefixes) {
    static const Heads heads[] = {
        {3, 3, 64, 64, FORMAT_F16, 0, 0},    {16, 4, 128, 16, FORMAT_BF16, 0, 0},
        {14, 2, 128, 32, FORMAT_FP8, 0, 50}, {8, 1, 256, 16, FORMAT_BF16, 0, 0},
        {4, 1, 512, 16, FORMAT_BF16, 0, 0},  {4, 2, 64, 16, FORMAT_F32, 700, 0},
    };
    static const Workload workload = {
        "shared prefixes",
        {{40, 1, 1344, 3}, {1, 5, 1400, 0}, {5, 1, 3008, 70}, {2, 1, 200, 1}, {1, 1, 64, 0}}};
    static const Prefix prefixes[] = {{0, 49, 64}, {0, 41, 1344}, {41, 5, 3008}, {46, 2, 192}, {0}};
    for (size_t i = 0; i < (rig_tests_gpu() ? COUNT_OF(heads) : 1); i++) {
        AttentionCase shape = {&heads[i], &workload, .has_sinks = i % 2 == 1, .has_gates = i == 3,
                               .prefixes = prefixes};
        rig_run(attend, &shape, "%s, %d/%d heads of %d in %s", workload.name, heads[i].query_heads,
                heads[i].kv_heads, heads[i].head_size, format_name(heads[i].kv_format));
    }
}

Test(attention, many_kv_heads) {
    static const Heads heads[] = {{32, 8, 128, 64, FORMAT_BF16, 0, 0}};
    static const Workload workloads[] = {
        {"decodes", {{40, 1, 1, 3}, {1, 1, 1100, 0}}},
        {"decodes and a chunk", {{3, 1, 60, 70}, {1, 140, 30, 0}}},
        {"several tiles for each multiprocessor", {{45, 3, 0, 7}, {1, 70, 200, 0}}},
    };
    run_all(heads, COUNT_OF(heads), workloads, COUNT_OF(workloads));
}

Test(attention, large_heads_over_several_tiles) {
    static const Heads heads[] = {
        {4, 2, 256, 16, FORMAT_BF16, 100, 0},
        {6, 1, 256, 32, FORMAT_FP8, 0, 0},
        {4, 2, 512, 16, FORMAT_BF16, 0, 0},
    };
    const Workload workloads[] = {
        {"several tiles for each multiprocessor",
         {{rig_tests_gpu() ? 140 : 3, 2, 0, 1}, {1, 70, 200, 0}, {1, 1, 900, 0}}},
    };
    run_all(heads, COUNT_OF(heads), workloads, COUNT_OF(workloads));
}

static void run_image(Heads heads, Workload workload) {
    rig_run(attend, &(AttentionCase){&heads, &workload, .is_bidirectional = true},
            "%s seeing ahead, %d/%d heads of %d, %s blocks of %d", workload.name, heads.query_heads,
            heads.kv_heads, heads.head_size, format_name(heads.kv_format), heads.block_size);
}

Test(attention, seeing_ahead) {
    Workload images = {"small pictures",
                       {{1, 1, 0, 0}, {1, 65, 0, 0}, {2, 16, 0, 0}, {1, 3, 0, 0}}};
    run_image((Heads){2, 2, 72, 16, FORMAT_F16, 0, 0}, images);
    run_image((Heads){4, 2, 64, 32, FORMAT_BF16, 0, 0}, images);
    run_image((Heads){1, 1, 128, 64, FORMAT_BF16, 0, 0},
              (Workload){"chunks", {{1, 130, 0, 0}, {2, 20, 30, 70}}});
}

// Pictures shorter than a window and longer, within a tile of queries and over several.
Test(attention, pictures_among_text) {
    static const Heads heads[] = {
        {2, 1, 256, 16, FORMAT_BF16, 100, 0}, {4, 2, 128, 64, FORMAT_BF16, 0, 0},
        {3, 1, 64, 32, FORMAT_FP8, 20, 20},   {2, 1, 512, 16, FORMAT_F16, 0, 0},
        {1, 1, 24, 16, FORMAT_F32, 33, 0},
    };
    const Workload workloads[] = {small_workloads[1], {"a long chunk", {{1, 300, 21, 0}}}};
    for (size_t i = 0; i < COUNT_OF(heads) * COUNT_OF(workloads); i++) {
        size_t kind = i % COUNT_OF(workloads);
        AttentionCase shape = {&heads[i / COUNT_OF(workloads)], &workloads[kind],
                               .picture = kind == 0 ? 12 : 140};
        rig_run(attend, &shape, "%s with pictures of %d, %d/%d heads of %d in %s, window %d",
                shape.workload->name, shape.picture, shape.heads->query_heads,
                shape.heads->kv_heads, shape.heads->head_size, format_name(shape.heads->kv_format),
                shape.heads->window);
    }
}

// SigLIP's two sizes.
Test(large, image_attention) {
    Workload image = {"a picture", {{1, rig_tests_gpu() ? 1024 : 200, 0, 0}}};
    run_image((Heads){12, 12, 64, 64, FORMAT_BF16, 0, 0}, image);
    run_image((Heads){16, 16, 72, 64, FORMAT_F16, 0, 0},
              (Workload){"pictures", {{2, rig_tests_gpu() ? 500 : 70, 0, 0}}});
}

Test(fp8, attention) {
    static const Heads heads[] = {
        {1, 1, 8, 16, FORMAT_FP8, 0, 0},    {3, 1, 24, 32, FORMAT_FP8, 5, 0},
        {9, 3, 64, 16, FORMAT_FP8, 0, 0},   {2, 1, 80, 128, FORMAT_FP8, 0, 0},
        {8, 2, 128, 64, FORMAT_FP8, 0, 0},  {4, 1, 128, 16, FORMAT_FP8, 100, 100},
        {2, 1, 256, 256, FORMAT_FP8, 0, 0},
    };
    run_all(heads, COUNT_OF(heads), small_workloads, COUNT_OF(small_workloads));
}

Test(fp8, attention_over_long_contexts) {
    static const Heads heads[] = {{4, 1, 128, 64, FORMAT_FP8, 0, 0}};
    static const Workload workloads[] = {
        {"a long decode among short", {{3, 1, 3, 40}, {1, 1, 20000, 0}, {4, 1, 100, 333}}},
        {"chunks on long contexts", {{1, 1, 3000, 0}, {1, 130, 2000, 0}, {2, 128, 128, 129}}},
    };
    run_all(heads, COUNT_OF(heads), workloads, COUNT_OF(workloads));
}
