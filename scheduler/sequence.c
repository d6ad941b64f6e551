#include "scheduler/sequence.h"

#include <stdlib.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"

// The key of the first `end` tokens, given those of the blocks before the last.
static BlockKey hash_up_to(const Sequence *sequence, int32_t end) {
    int32_t block = (end - 1) / sequence->block_size;
    int32_t first = block * sequence->block_size;
    BlockKey key = block_key_next(&sequence->keys[block], &sequence->tokens[first], end - first);
    for (int32_t i = sequence_next_image(sequence, first);
         i < sequence->image_count && sequence->images[i].first < end; i++) {
        key = block_key_join(&key, &sequence->images[i].digest);
    }
    return key;
}

static void hash_block(Sequence *sequence, int32_t block) {
    int32_t end = (block + 1) * sequence->block_size;
    if (end > sequence_cacheable(sequence)) {
        return;
    }
    sequence->keys = memory_grow(sequence->keys, &sequence->key_capacity, (size_t)block + 2,
                                 sizeof *sequence->keys);
    sequence->keys[block + 1] = hash_up_to(sequence, end);
}

Sequence *sequence_create(const SequenceRequest *request, int32_t block_size) {
    Sequence *sequence = memory_allocate(1, sizeof *sequence);
    *sequence = (Sequence){
        .owner = request->owner,
        .rank.key = request->priority,
        .prompt_count = request->prompt_count,
        .max_tokens = request->max_tokens,
        .adapter = request->adapter,
        .score_prompt = request->score_prompt,
        .shares_prompt = request->shares_prompt,
        .may_speculate = request->may_speculate,
        .has_private_root = request->has_private_root,
        .tokens = memory_copy(request->prompt, request->prompt_count, sizeof *request->prompt),
        .token_capacity = request->prompt_count,
        .known = request->prompt_count,
        .length = request->prompt_count,
        .context = request->context > 0 ? request->context : INT32_MAX,
        .keep = request->keep,
        .block_size = block_size,
        .images = memory_copy(request->images, request->image_count, sizeof(ImageSpan)),
        .image_count = request->image_count,
        .unencoded_count = request->image_count,
    };
    INVARIANT(sequence->keep <= sequence->context - SEQUENCE_SHIFT_BLOCKS * block_size);
    if (request->cache_root != NULL) {
        sequence->keys = memory_copy(request->cache_root, 1, sizeof *sequence->keys);
        sequence->key_capacity = 1;
    }
    for (int32_t block = 0; block < sequence->known / block_size; block++) {
        hash_block(sequence, block);
    }
    if (request->shares_prompt && (request->prompt_count - 1) % block_size != 0) {
        sequence->tail = request->prompt_count - 1;
        sequence->tail_key = hash_up_to(sequence, sequence->tail);
    }
    if (request->may_speculate && !request->has_drafter) {
        sequence->proposer =
            ngram_proposer_create(request->prompt, request->prompt_count, request->max_tokens);
    }
    return sequence;
}

void sequence_free(Sequence *sequence) {
    ngram_proposer_free(sequence->proposer);
    free(sequence->images);
    free(sequence->keys);
    free(sequence->tokens);
    free(sequence);
}

void sequence_append(Sequence *sequence, int32_t token) {
    MEMORY_APPEND(sequence->tokens, sequence->known, sequence->token_capacity, token);
    if (sequence->known % sequence->block_size == 0) {
        hash_block(sequence, sequence->known / sequence->block_size - 1);
    }
    if (sequence->proposer != NULL) {
        ngram_proposer_observe(sequence->proposer, sequence->tokens);
    }
}

int32_t sequence_shift_distance(const Sequence *sequence) {
    return (sequence->context - sequence->keep) / sequence->block_size / 2 * sequence->block_size;
}

int32_t sequence_skip_dropped(const Sequence *sequence, int32_t index) {
    return index == sequence->keep ? index + sequence->dropped : index;
}

const BlockKey *sequence_block_keys(const Sequence *sequence) {
    return sequence->keys != NULL ? &sequence->keys[1] : NULL;
}

int32_t sequence_cacheable(const Sequence *sequence) {
    if (sequence->keys == NULL) {
        return 0;
    }
    if (sequence->dropped == 0) {
        return INT32_MAX;
    }
    // What a shift leaves of a whole image is computed without the rest, so it is not that image.
    const ImageSpan *cut = sequence_whole_image(sequence, sequence->keep);
    return cut != NULL ? cut->first : sequence->keep;
}

int32_t sequence_reusable_tokens(const Sequence *sequence) {
    // The last token always gets a row, since the next is chosen from it.
    int32_t tokens = MIN(sequence->known - 1, sequence_cacheable(sequence));
    return sequence->score_prompt ? MIN(tokens, sequence->reached) : tokens;
}

int32_t sequence_reusable_blocks(const Sequence *sequence) {
    return sequence_reusable_tokens(sequence) / sequence->block_size;
}

int32_t sequence_next_image(const Sequence *sequence, int32_t index) {
    int32_t low = 0;
    for (int32_t high = sequence->image_count; low < high;) {
        int32_t middle = (low + high) / 2;
        if (sequence->images[middle].end > index) {
            high = middle;
        } else {
            low = middle + 1;
        }
    }
    return low;
}

const ImageSpan *sequence_whole_image(const Sequence *sequence, int32_t index) {
    int32_t next = sequence_next_image(sequence, index);
    const ImageSpan *image = next < sequence->image_count ? &sequence->images[next] : NULL;
    return image != NULL && image->is_whole && image->first <= index ? image : NULL;
}

int32_t sequence_rows_ahead(const Sequence *sequence, int32_t index, int32_t end) {
    const ImageSpan *image = sequence_whole_image(sequence, index);
    return image != NULL ? MIN(image->end, end) - 1 - index : 0;
}
