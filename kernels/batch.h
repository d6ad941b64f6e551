// One step's work, as one ragged batch. A row is a token, and each sequence owns a run of rows.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    STEP_MAX_TOP_LOGPROBS = 20,
    STEP_MAX_BIASES = 1024,     // Of one sample.
    STEP_MAX_GROUPS = 16,       // Cache groups, of one model.
    STEP_MAX_DRAFT_TOKENS = 15, // Of one sequence.
    STEP_NO_TOKEN = -1,
    STEP_NO_SAMPLE = -1,
    STEP_NO_ADAPTER = 0,
    STEP_FIRST_GIVEN = 1 << 24, // Above every token id.
};

// No logprob is below this, so that each one can be written as JSON.
#define STEP_LOGPROB_FLOOR (-9999.0f)

// In place of a token id: the token last sampled for `slot`, which the host may not have read yet.
// The macro is its own inverse.
#define STEP_LAST_SAMPLED(slot) (-1 - (slot))

// In place of a token id: the draft token at `index` that op_draft has left for `slot`, of `slots`.
#define STEP_DRAFTED(slots, slot, index)                                                           \
    STEP_LAST_SAMPLED((slots) + (slot)*STEP_MAX_DRAFT_TOKENS + (index))

// In place of a token id: the row's embedding is the batch's given row at `index`.
#define STEP_GIVEN_ROW(index) (STEP_FIRST_GIVEN + (index))

// A mask has a bit for each token that may be chosen: bit `token % 32` of word `token / 32`.
#define STEP_MASK_WORDS(vocabulary) (((size_t)(vocabulary) + 31) / 32)
#define STEP_MASK_ALLOWS(mask, token) (((mask)[(token) / 32] >> ((token) % 32) & 1) != 0)

// No sequence of a batch has a block that another of them writes to, but for the null block.
typedef struct {
    int32_t first_row;
    int32_t row_count;
    int32_t length; // Tokens in the KV cache after this step; the rows are the last of them.
    // A block table for each cache group, enough to hold `length` tokens. An entry that lies wholly
    // before the window of the first row, in all of its group's layers, may be the null block.
    const int32_t *blocks[STEP_MAX_GROUPS];
    int32_t state_slot; // If the model has state. No two share one, but for the null slot.
    int32_t adapter;    // The slot of its adapter, from 1, or STEP_NO_ADAPTER.
    int32_t slack; // The device may move its rows so far on, and its tables reach that far too.
} StepSequence;

static inline int32_t step_table_length(const StepSequence *sequence, int32_t block_size) {
    return (sequence->length + sequence->slack + block_size - 1) / block_size;
}

// What speculation knows of a sequence.
typedef struct {
    int32_t slot; // In the sampler's memory.
    // So many of its last rows are draft tokens, and one row comes before them. Each of these rows
    // chooses.
    int32_t draft_count;
    int32_t first_choice; // Among the samples, or STEP_NO_SAMPLE if it chooses nothing.
    int32_t next_token;   // If it chooses nothing, the token after its last row.
    // If the model has state, the first of `draft_count` further slots of it. Each takes the state
    // after the row of its number, for op_accept to go back to.
    int32_t checkpoint;
    // It was planned as if op_accept had rejected all of the slot's last draft. Its rows and their
    // output indexes move on by the tokens that were accepted.
    bool lags;
    int32_t bans_until; // The output index at which its bans end, if it moves that far.
} StepSpeculation;

// How a token is chosen, in this order: biases, penalties, bans and mask, temperature, min-p,
// top-k, top-p, draw. Wherever two tokens tie, the lower id ranks first.
typedef struct {
    float temperature;        // 0 is greedy.
    float top_p;              // 1 is off. Keeps the fewest tokens whose share reaches it.
    float min_p;              // 0 is off.
    int32_t top_k;            // 0 is off.
    float repetition_penalty; // 1 is off. Looks at the prompt and the output.
    float presence_penalty;   // 0 is off. Looks at the output alone.
    float frequency_penalty;  // 0 is off. Looks at the output alone.
    uint64_t seed;
} Sampling;

typedef struct {
    int32_t token;
    float bias; // Added to its logit.
} TokenBias;

// A row that needs logits: to choose a token, or to score one that is already known.
typedef struct {
    int32_t row;
    int32_t scored_token; // Or STEP_NO_TOKEN to choose one.
    int32_t top_logprobs; // How many of the likeliest to report; -1 for no logprobs at all.

    // What only choosing uses.
    int32_t slot;         // The sequence's place in the sampler's memory.
    int32_t output_index; // With the seed, this alone decides the random draw.
    int32_t first_ban;    // This row may not choose these entries of StepBatch.bans.
    int32_t ban_count;
    int32_t first_bias; // Its entries of StepBatch.biases, each for a different token.
    int32_t bias_count;
    bool has_mask; // If so, it may choose only what the mask at `mask_index` allows.
    int32_t mask_index;
    Sampling sampling;
    int32_t round; // A slot's choices under penalties are made one after another, from round 0.
    int32_t draft_token; // That of the next row, if op_accept is to compare its choice with one.
} StepSample;

// Where RoPE takes a row to be. A picture's tokens share a time, and lie in rows and columns.
typedef struct {
    int32_t time;
    int32_t row;
    int32_t column;
    // The rows after it that it sees under Attention.sees_ahead: the rest of its picture. They are
    // in its sequence, and no row sees further than a later one does.
    int32_t ahead;
} StepPlace;

static inline StepPlace step_text_place(int32_t position) {
    return (StepPlace){position, position, position, .ahead = 0};
}

// Rows of one sequence that op_pool takes in. Those of its earlier steps are remembered by slot.
typedef struct {
    int32_t first_row;
    int32_t row_count;
    int32_t slot;
    int32_t earlier_rows;
    bool finishes; // It then has had a row, in this step or before.
} StepPool;

typedef struct {
    const int32_t *tokens;         // [row_count]
    const StepPlace *places;       // [row_count], or NULL if they are the rows' positions.
    const StepSequence *sequences; // [sequence_count], in the order of their rows.
    const StepSample *samples;     // [sample_count], in the order of their rows, one at most each.
    const int32_t *bans;           // [ban_count] token ids.
    const TokenBias *biases;       // [bias_count]
    const float *given;            // [given_count][hidden]: an image's rows, or another device's.
    int32_t row_count;
    int32_t sequence_count;
    int32_t sample_count;
    int32_t ban_count;
    int32_t bias_count;
    int32_t given_count;
    const StepPool *pools; // [pool_count], one at most for each sequence.
    int32_t pool_count;
    const StepSpeculation *speculation; // [sequence_count], or NULL. See StepLimits.speculates.
    // Some sequence has draft tokens. No other then has several rows, and all the rows together are
    // no more than StepLimits.sequences.
    bool verifies;
    // Its rows are a drafter's, one for each sequence. Such a batch is planned and run before the
    // step's own, with no fence between them.
    bool is_draft;
} StepBatch;

static inline StepPlace step_place(const StepBatch *batch, int32_t row, int32_t position) {
    return batch->places != NULL ? batch->places[row] : step_text_place(position);
}

// Whether it pays to drop the rows that have no sample, once the last KV is written. A step of
// decodes alone never does, so that its recording suits the next.
static inline bool step_drops_rows(const StepBatch *batch) {
    return batch->row_count > batch->sequence_count && 2 * batch->sample_count <= batch->row_count;
}

// The tokens of one block go to another, or stay where they are, with their keys turned to stand
// `distance` positions earlier.
typedef struct {
    int32_t from;
    int32_t to;
    int32_t distance;
} BlockMove;

typedef struct {
    int32_t token;
    float logprob;
} TokenLogprob;

// Logprobs are the model's own: from before all that Sampling lists.
typedef struct {
    TokenLogprob chosen;
    TokenLogprob top[STEP_MAX_TOP_LOGPROBS]; // Likeliest first.
    int32_t rank;     // A scored token's place in that order, from 1, if logprobs are reported.
    bool is_accepted; // By op_accept, of a choice before a draft token: it was that token.
    bool is_nan; // The first logit is NaN. A NaN in any layer spreads to it, as to all the others.
} StepResult;
