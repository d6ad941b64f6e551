// A prompt and what has been generated from it, as the scheduler sees them.
//
// There are no phases, only counts: a sequence has `length` tokens, of which the first `planned`
// have had their rows planned. The step that plans the last of them also chooses one more.
#pragma once

#include "config/base/heap.h"
#include "kvcache/pool.h"
#include "scheduler/guesser.h"

typedef struct SchedulerTenant SchedulerTenant;

typedef struct {
    void *owner; // Not NULL.
    int32_t priority;
    const int32_t *prompt;
    int32_t prompt_count;
    int32_t max_tokens;
    bool score_prompt;          // The cache may not spare any row of the prompt its first run.
    bool may_guess;             // One step may choose several of its tokens.
    const BlockKey *cache_root; // NULL keeps it out of the prefix cache.
} SequenceRequest;

typedef enum {
    SEQUENCE_WAITING,
    SEQUENCE_RUNNING, // It has a slot, and blocks for the rows that are planned or due.
    SEQUENCE_LEAVING, // It gets no more rows, and gives both up when no step in flight names it.
} SequenceState;

// Only the scheduler writes to it.
typedef struct {
    void *owner; // NULL once it has ended.
    SchedulerTenant *tenant;
    SequenceState state;
    HeapNode rank; // Its priority, then its order of arrival.
    int32_t prompt_count;
    int32_t max_tokens;
    bool score_prompt;

    int32_t *tokens; // [known]
    size_t token_capacity;
    int32_t known;
    int32_t length;  // Also counts the tokens that steps in flight are choosing.
    int32_t planned; // Preemption sets it back.
    int32_t reached; // The most that `planned` has ever been.
    int32_t cached;  // Tokens of the prompt that the prefix cache spared it.

    int32_t slot;
    BlockTable table;
    int32_t steps_in_flight;
    int32_t safe_until; // No other tenant may take its place while it is shorter than this.

    BlockKey *keys; // The root, then one for each full block of `tokens`. NULL if it is not cached.
    size_t key_capacity;
    int32_t block_size;

    Guesser *guesser;                     // NULL if it is not guessed for.
    int32_t guesses[GUESSER_MAX_GUESSES]; // Those of its item in flight.
} Sequence;

// Copies and hashes the prompt, on any thread.
Sequence *sequence_create(const SequenceRequest *request, int32_t block_size);
void sequence_free(Sequence *sequence);

void sequence_append(Sequence *sequence, int32_t token);

// Blocks that hold all `length` tokens.
int32_t sequence_blocks_needed(const Sequence *sequence);
// The key of each full block, if the sequence is cached.
const BlockKey *sequence_block_keys(const Sequence *sequence);
// How much of a waiting sequence the prefix cache can supply.
PrefixMatch sequence_match(const Sequence *sequence, const Pool *pool);
