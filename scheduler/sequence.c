#include "scheduler/sequence.h"

#include <stdlib.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"

static void hash_block(Sequence *sequence, int32_t block) {
    if (sequence->keys == NULL) {
        return;
    }
    sequence->keys = memory_grow(sequence->keys, &sequence->key_capacity, (size_t)block + 2,
                                 sizeof *sequence->keys);
    const int32_t *tokens = &sequence->tokens[(size_t)block * sequence->block_size];
    sequence->keys[block + 1] =
        block_key_next(&sequence->keys[block], tokens, sequence->block_size);
}

Sequence *sequence_create(const SequenceRequest *request, int32_t block_size) {
    Sequence *sequence = memory_allocate(1, sizeof *sequence);
    *sequence = (Sequence){
        .owner = request->owner,
        .rank.key = request->priority,
        .prompt_count = request->prompt_count,
        .max_tokens = request->max_tokens,
        .score_prompt = request->score_prompt,
        .tokens = memory_copy(request->prompt, request->prompt_count, sizeof *request->prompt),
        .token_capacity = request->prompt_count,
        .known = request->prompt_count,
        .length = request->prompt_count,
        .block_size = block_size,
    };
    if (request->cache_root != NULL) {
        sequence->keys = memory_copy(request->cache_root, 1, sizeof *sequence->keys);
        sequence->key_capacity = 1;
    }
    for (int32_t block = 0; block < sequence->known / block_size; block++) {
        hash_block(sequence, block);
    }
    if (request->may_guess) {
        sequence->guesser =
            guesser_create(request->prompt, request->prompt_count, request->max_tokens);
    }
    return sequence;
}

void sequence_free(Sequence *sequence) {
    guesser_free(sequence->guesser);
    free(sequence->keys);
    free(sequence->tokens);
    free(sequence);
}

void sequence_append(Sequence *sequence, int32_t token) {
    sequence->tokens = memory_grow(sequence->tokens, &sequence->token_capacity,
                                   (size_t)sequence->known + 1, sizeof *sequence->tokens);
    sequence->tokens[sequence->known++] = token;
    if (sequence->known % sequence->block_size == 0) {
        hash_block(sequence, sequence->known / sequence->block_size - 1);
    }
    if (sequence->guesser != NULL) {
        guesser_observe(sequence->guesser, sequence->tokens);
    }
}

int32_t sequence_blocks_needed(const Sequence *sequence) {
    return DIVIDE_UP(sequence->length, sequence->block_size);
}

const BlockKey *sequence_block_keys(const Sequence *sequence) {
    return sequence->keys != NULL ? &sequence->keys[1] : NULL;
}

PrefixMatch sequence_match(const Sequence *sequence, const Pool *pool) {
    if (sequence->keys == NULL) {
        return (PrefixMatch){0};
    }
    // The last token always gets a row, since the next is chosen from it.
    int32_t tokens = sequence->known - 1;
    if (sequence->score_prompt) {
        tokens = MIN(tokens, sequence->reached);
    }
    return pool_match(pool, sequence_block_keys(sequence), tokens / sequence->block_size);
}
