// Whole steps of a small model, driven as the engine drives them.
#include <string.h>

#include "tests/unit/kernels/rig.h"

enum {
    LAYERS = 2,
    HIDDEN = 72,
    FEED_FORWARD = 104,
    QUERY_HEADS = 2,
    HEAD_SIZE = 64,
    ATTENDED = QUERY_HEADS * HEAD_SIZE,
    VOCABULARY = 203,
    SEQUENCES = 72,
    LENGTH = 320,
    ROUNDINGS = 12, // Between a token and its logits; their errors add as a random walk.
};

typedef struct {
    Rig *rig;
    Matrix *table;
    Matrix *qkv;
    Matrix *attention_output;
    Matrix *gate_and_up;
    Matrix *down;
    Matrix *head;
    ResidualUpdate update;
    Attention attention;
    View attended;
    View gated;
    View logits;
    const int32_t *blocks[SEQUENCES];
    int32_t lengths[SEQUENCES];
} Toy;

static Matrix *toy_matrix(Rig *rig, MatrixKind kind, int32_t inputs, int32_t outputs) {
    MatrixShape shape = {.kind = kind, .formats = {FORMAT_BF16}, .inputs = inputs};
    shape.outputs[0] = outputs;
    shape.outputs[1] = kind == MATRIX_GATED ? outputs : 0;
    return rig_random_matrix(rig, &shape);
}

static Toy toy_create(Rig *rig) {
    Format format = rig->backend->activation_format;
    Toy toy = {.rig = rig};
    toy.table = toy_matrix(rig, MATRIX_STACKED, HIDDEN, VOCABULARY);
    toy.qkv = toy_matrix(rig, MATRIX_STACKED, HIDDEN, ATTENDED + 2 * HEAD_SIZE);
    toy.attention_output = toy_matrix(rig, MATRIX_STACKED, ATTENDED, HIDDEN);
    toy.gate_and_up = toy_matrix(rig, MATRIX_GATED, HIDDEN, FEED_FORWARD);
    toy.down = toy_matrix(rig, MATRIX_STACKED, FEED_FORWARD, HIDDEN);
    toy.head = toy_matrix(rig, MATRIX_STACKED, HIDDEN, VOCABULARY);
    StepLimits limits = {
        .sequences = SEQUENCES,
        .length = LENGTH,
        .vocabulary = VOCABULARY,
        .query_heads = QUERY_HEADS,
        .head_size = HEAD_SIZE,
        .block_size = 32,
        .kv_format = format,
    };
    rig_prepare(rig, limits, LAYERS, SEQUENCES * LENGTH / limits.block_size);
    toy.update.residual = rig_allocate(rig, FORMAT_F32, (size_t)RIG_MAX_ROWS * HIDDEN);
    toy.update.scale = 0.125f;
    toy.update.norm = rig_random_norm(rig, HIDDEN);
    toy.update.normed = rig_allocate(rig, format, (size_t)RIG_MAX_ROWS * HIDDEN);
    toy.attention.rotation = rig_rotation(rig, HEAD_SIZE, 1);
    toy.attention.queries = rig_allocate(rig, format, (size_t)RIG_MAX_ROWS * ATTENDED);
    toy.attention.scale = 0.125f;
    toy.attended = rig_allocate(rig, format, (size_t)RIG_MAX_ROWS * ATTENDED);
    toy.gated = rig_allocate(rig, format, (size_t)RIG_MAX_ROWS * FEED_FORWARD);
    toy.logits = rig_allocate(rig, FORMAT_F32, (size_t)SEQUENCES * VOCABULARY);
    for (int32_t i = 0; i < SEQUENCES; i++) {
        toy.blocks[i] = rig_take_blocks(rig, LENGTH);
    }
    return toy;
}

static void toy_forward(void *context) {
    const Toy *toy = context;
    Backend *backend = toy->rig->backend;
    const BackendOperations *call = toy->rig->call;
    ResidualUpdate embedding = toy->update;
    embedding.scale = 2;
    call->embed(backend, toy->table, &embedding);
    Attention attention = toy->attention;
    for (attention.layer = 0; attention.layer < LAYERS; attention.layer++) {
        call->project_qkv(backend, toy->update.normed, toy->qkv, &attention);
        call->attend(backend, &attention, toy->attended);
        call->project_residual(backend, toy->attended, toy->attention_output, &toy->update);
        call->project_gated(backend, toy->update.normed, toy->gate_and_up, toy->gated);
        call->project_residual(backend, toy->gated, toy->down, &toy->update);
    }
}

// Adds the next `rows` tokens of a sequence, and a sample for the last of them.
static StepSample *toy_extend(Toy *toy, Batch *batch, int32_t sequence, int32_t rows) {
    for (int32_t i = 0; i < rows; i++) {
        int32_t position = toy->lengths[sequence]++;
        batch->tokens[batch->step.row_count + i] = (31 * sequence + 7 * position) % VOCABULARY;
    }
    batch_add_sequence(batch, rows, toy->lengths[sequence], toy->blocks[sequence]);
    StepSample *sample = batch_add_sample(batch, batch->step.row_count - 1);
    sample->slot = sequence;
    return sample;
}

static void toy_queue(Toy *toy, const Batch *batch) {
    Rig *rig = toy->rig;
    rig_plan(rig, batch);
    rig->call->run(rig->backend, toy_forward, toy);
    rig->call->project_logits(rig->backend, toy->update.normed, toy->head, 1, 0,
                              batch->step.sample_count, toy->logits);
}

static float toy_tolerance(const Rig *rig) {
    return ROUNDINGS * rig_roundoff(rig->backend->activation_format);
}

// A backend that replays a recorded pass meets each size again with other sequences and lengths.
static void replay(Rig *rig, const void *unused) {
    static const struct {
        int32_t first_sequence;
        int32_t decodes;
        int32_t chunk;
    } steps[] = {
        {0, 0, 150}, {0, 1, 0}, {0, 1, 0},   {1, 1, 0},  {0, 3, 0},  {2, 4, 0},  {0, 8, 0},
        {1, 5, 40},  {0, 7, 0}, {0, 9, 0},   {3, 16, 0}, {0, 72, 0}, {1, 66, 0}, {0, 33, 7},
        {0, 2, 6},   {0, 8, 0}, {0, 0, 100}, {0, 1, 0},  {0, 64, 0}, {5, 3, 0},  {0, 72, 0},
    };
    (void)unused;
    Toy toy = toy_create(rig);
    for (int32_t i = 0; i < (int32_t)COUNT_OF(steps); i++) {
        Batch batch = {0};
        int32_t sequence = steps[i].first_sequence;
        for (int32_t decode = 0; decode < steps[i].decodes; decode++) {
            toy_extend(&toy, &batch, sequence++, 1);
        }
        if (steps[i].chunk > 0) {
            toy_extend(&toy, &batch, sequence, steps[i].chunk);
        }
        toy_queue(&toy, &batch);
        rig_finish(rig);
        rig_check(rig, &(Check){"logits", i, toy.logits, FORMAT_F32, batch.step.sample_count,
                                VOCABULARY, toy_tolerance(rig)});
    }
}

Test(step, a_pass_follows_changing_batches) {
    rig_run(replay, NULL, "replay");
}

static Numbers toy_logits(Toy *toy, const Batch *batch) {
    toy_queue(toy, batch);
    rig_finish(toy->rig);
    size_t count = (size_t)batch->step.sample_count * VOCABULARY;
    return rig_download(toy->rig, toy->logits, FORMAT_F32, count);
}

// On the host the two agree to the bit, although alone the last token is decoded on its own.
static void batch_against_members(Rig *rig, const void *unused) {
    static const int32_t lengths[] = {1, 140, 2, 33, 1, 17, 64, 9, 65};
    (void)unused;
    Toy toy = toy_create(rig);
    Batch batch = {0};
    for (size_t i = 0; i < COUNT_OF(lengths); i++) {
        toy_extend(&toy, &batch, (int32_t)i, lengths[i]);
    }
    Numbers together = toy_logits(&toy, &batch);
    for (size_t i = 0; i < COUNT_OF(lengths); i++) {
        toy.lengths[i] = 0;
        toy.blocks[i] = toy.blocks[SEQUENCES - 1];
        Batch prompt = {0};
        Batch decode = {0};
        if (lengths[i] > 1) {
            toy_extend(&toy, &prompt, (int32_t)i, lengths[i] - 1);
            free(toy_logits(&toy, &prompt).values);
        }
        toy_extend(&toy, &decode, (int32_t)i, 1);
        Numbers alone = toy_logits(&toy, &decode);
        Numbers member = {together.values + i * VOCABULARY, VOCABULARY};
        float tolerance = rig->backend->is_accelerator ? toy_tolerance(rig) : 0;
        rig_expect_close(rig, "logits", alone, member, VOCABULARY, tolerance);
        free(alone.values);
    }
    free(together.values);
}

Test(step, a_batch_agrees_with_its_members) {
    rig_run(batch_against_members, NULL, "one by one");
}

enum {
    STREAMS = 5,
    STEPS = 12,
};

// A stream has another row in each step, and always its own slot.
static int32_t stream_at(int32_t step, int32_t row) {
    return (step + row) % STREAMS;
}

static void queue_decodes(Toy *toy, int32_t step, const int32_t *known_tokens) {
    Rig *rig = toy->rig;
    Batch batch = {0};
    for (int32_t row = 0; row < STREAMS; row++) {
        int32_t stream = stream_at(step, row);
        StepSample *sample = toy_extend(toy, &batch, stream, 1);
        sample->sampling.temperature = 1;
        sample->sampling.seed = stream;
        sample->output_index = step;
        if (step > 0) {
            batch.tokens[row] = known_tokens ? known_tokens[stream] : STEP_LAST_SAMPLED(stream);
        }
    }
    toy_queue(toy, &batch);
    rig->call->sample(rig->backend, 0, STREAMS, toy->logits);
    rig->call->fence(rig->backend);
}

static void read_tokens(Rig *rig, int32_t step, int32_t tokens[STREAMS]) {
    const StepResult *results = rig_wait(rig);
    for (int32_t row = 0; row < STREAMS; row++) {
        tokens[stream_at(step, row)] = results[row].chosen.token;
    }
}

static void steps_in_flight(Rig *rig, const void *unused) {
    (void)unused;
    Toy toy = toy_create(rig);
    int32_t overlapped[STEPS][STREAMS];
    int32_t lead = rig->backend->steps_in_flight - 1;
    for (int32_t step = 0; step < STEPS + lead; step++) {
        if (step < STEPS) {
            queue_decodes(&toy, step, NULL);
        }
        if (step >= lead) {
            read_tokens(rig, step - lead, overlapped[step - lead]);
        }
    }
    memset(toy.lengths, 0, sizeof toy.lengths);
    int32_t tokens[STREAMS] = {0};
    for (int32_t step = 0; step < STEPS; step++) {
        queue_decodes(&toy, step, tokens);
        read_tokens(rig, step, tokens);
        cr_expect(memcmp(tokens, overlapped[step], sizeof tokens) == 0,
                  "%s: step %d chose other tokens than when the host passed them in", rig->label,
                  step);
    }
}

Test(step, the_last_sampled_token_stays_on_the_device) {
    rig_run(steps_in_flight, NULL, "in flight");
}
