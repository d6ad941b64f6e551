// A prompt and what has been generated from it, as the scheduler sees them.
//
// There are no phases, only counts: a sequence has `length` tokens, of which the first `planned`
// have had their rows planned. The step that plans the last of them also chooses one more.
//
// Every count is of all the tokens that there have been. After a shift, the `dropped` tokens that
// follow the first `keep` have no place in the table, and the later ones stand so much earlier.
#pragma once

#include "config/base/heap.h"
#include "kvcache/groups.h"
#include "scheduler/ngram_proposer.h"

typedef struct SchedulerTenant SchedulerTenant;

enum {
    // The fewest whole blocks that a context may have after those that it keeps.
    SEQUENCE_SHIFT_BLOCKS = 2,
};

// The prompt's tokens from an image's first to its last. Some of them may be text.
typedef struct {
    int32_t first;
    int32_t end;
    BlockKey digest;
    bool is_encoded;
    // Its rows see one another, so no step ends among them. It may still start there: the keys of
    // their blocks have its digest. A step must have given rows for all of its rows, and room for
    // this image beside a row in each slot.
    bool is_whole;
} ImageSpan;

typedef struct {
    void *owner; // Not NULL.
    int32_t priority;
    const int32_t *prompt;
    int32_t prompt_count;
    int32_t max_tokens;
    bool score_prompt;          // The cache may not spare any row of the prompt its first run.
    bool shares_prompt;         // With other choices, which will look for it in the cache.
    bool may_speculate;         // One step may choose several of its tokens.
    bool has_drafter;           // Which then drafts for it, and not the n-gram proposer.
    const BlockKey *cache_root; // NULL keeps it out of the prefix cache.
    bool has_private_root;      // Only those choices have it, so their hits are not counted.
    const ImageSpan *images;    // In order, and none encoded.
    int32_t image_count;
    uint64_t adapter; // Its id, or 0.
    int32_t context;  // It shifts rather than hold more tokens. 0 if it never does.
    int32_t keep;     // Tokens, in whole blocks.
} SequenceRequest;

typedef enum {
    SEQUENCE_WAITING,
    SEQUENCE_RUNNING, // It has a slot, and blocks for the rows that are planned or due.
    SEQUENCE_LEAVING, // It gets no more rows, and gives both up when no step in flight names it.
    SEQUENCE_PARKED,  // It would be waiting, but it is held, or its adapter has no slot.
} SequenceState;

// Where a running sequence's recurrent state is saved: see recurrence.c. 0 is nowhere, or none.
typedef struct {
    // After so many tokens:
    int32_t last;   // Where it started, or has saved since.
    int32_t fork;   // Until the step that ends there is committed.
    int32_t prompt; // Until the step that ends there is committed.
    int32_t tail;   // Until the step that ends there is committed.
    int32_t latest;
    int32_t fallback; // Where a request would start if the next snapshot were lost.

    int32_t latest_snapshot; // That it holds.
} SequenceSaves;

// Only the scheduler writes to it.
typedef struct {
    void *owner; // NULL once it has ended.
    SchedulerTenant *tenant;
    SequenceState state;
    HeapNode rank; // Its priority, then its order of arrival.
    int32_t prompt_count;
    int32_t max_tokens;
    bool score_prompt;
    bool shares_prompt;
    bool has_private_root;

    int32_t *tokens; // [known]
    size_t token_capacity;
    int32_t known;
    int32_t length;  // Also counts the tokens that steps in flight are choosing.
    int32_t planned; // Preemption sets it back.
    int32_t reached; // The most that `planned` has ever been.
    int32_t cached;  // Tokens of the prompt that the prefix cache spared it.
    int32_t context; // INT32_MAX if it never shifts.
    int32_t keep;
    int32_t dropped;

    uint64_t adapter;
    int32_t adapter_slot; // From 1, while it runs with an adapter. The engine fills that slot.

    int32_t slot;
    int32_t state_slot; // While it has `slot`, if the model has state.
    GroupTables tables;
    int32_t steps_in_flight;
    uint64_t awaited_restores; // If not 0, it gets no rows until so many have been made.
    bool is_just_restored;     // It has had no item since.
    bool is_held;              // It gets no rows until it is released.
    uint64_t turn_ends;        // It is the last to be preempted until so many plans have been made.
    uint64_t claim;     // While it waits: if others were preempted for it, its place among such.
    bool was_displaced; // By another tenant, so its own does not pay for the rows that it repeats.

    // The root, then one for each full block until a shift. NULL if it is not cached.
    BlockKey *keys;
    size_t key_capacity;
    int32_t block_size;
    // The choices of a prompt share all of it but its last token. If that ends within a block, it
    // is `tail` tokens, and the block is cached under this key for them to copy. Or else 0.
    int32_t tail;
    BlockKey tail_key;

    bool may_speculate;
    int32_t drafts_in_flight;                     // Tokens, in all its items.
    NgramProposer *proposer;                      // NULL unless that drafts for it.
    int32_t draft_tokens[NGRAM_MAX_DRAFT_TOKENS]; // Those of its item in flight.

    SequenceSaves saves;

    ImageSpan *images;
    int32_t image_count;
    int32_t unencoded_count;
} Sequence;

// Copies and hashes the prompt, on any thread.
Sequence *sequence_create(const SequenceRequest *request, int32_t block_size);
void sequence_free(Sequence *sequence);

void sequence_append(Sequence *sequence, int32_t token);

// The tokens that need a place in its table.
static inline int32_t sequence_extent(const Sequence *sequence) {
    return sequence->length - sequence->dropped;
}

// Whether it must shift before its next row.
static inline bool sequence_is_full(const Sequence *sequence) {
    return sequence_extent(sequence) > sequence->context;
}

// The tokens that a shift drops.
int32_t sequence_shift_distance(const Sequence *sequence);
// The token whose row follows those before `index`: that one, unless it is the first dropped.
int32_t sequence_skip_dropped(const Sequence *sequence, int32_t index);

// The key of each full block, if the sequence is cached.
const BlockKey *sequence_block_keys(const Sequence *sequence);
// No block beyond so many tokens enters the prefix cache, or comes from it.
int32_t sequence_cacheable(const Sequence *sequence);
// The most of a waiting sequence that the prefix cache may supply.
int32_t sequence_reusable_tokens(const Sequence *sequence);
int32_t sequence_reusable_blocks(const Sequence *sequence);

// The first image that has a token at `index` or later, or else their count.
int32_t sequence_next_image(const Sequence *sequence, int32_t index);
// The image that is whole and has the token at `index`, or NULL.
const ImageSpan *sequence_whole_image(const Sequence *sequence, int32_t index);
// How many later tokens of that image come before `end`. 0 if there is none.
int32_t sequence_rows_ahead(const Sequence *sequence, int32_t index, int32_t end);
