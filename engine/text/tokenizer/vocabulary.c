#include "engine/text/tokenizer/vocabulary.h"

#include <stdlib.h>
#include <string.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"

// FNV-1a. Prompts only look words up, so they cannot lengthen a chain.
static size_t hash_spelling(Slice spelling) {
    uint64_t hash = 0xCBF29CE484222325;
    for (size_t i = 0; i < spelling.length; i++) {
        hash = (hash ^ (uint8_t)spelling.data[i]) * 0x100000001B3;
    }
    return hash ^ (hash >> 32);
}

// The slot that holds this spelling's id, or else the free one where it belongs.
static int32_t *find_slot(const Vocabulary *vocabulary, Slice spelling) {
    for (size_t index = hash_spelling(spelling);; index++) {
        int32_t *slot = &vocabulary->slots[index & vocabulary->slot_mask];
        if (*slot < 0 ||
            slice_equal(slice_list_get(&vocabulary->spellings, (size_t)*slot), spelling)) {
            return slot;
        }
    }
}

static void index_spellings(Vocabulary *vocabulary, const Slice *spellings, size_t count) {
    size_t slot_count = 2;
    while (slot_count < 2 * count) {
        slot_count *= 2;
    }
    vocabulary->slots = memory_allocate(slot_count, sizeof *vocabulary->slots);
    memset(vocabulary->slots, -1, slot_count * sizeof *vocabulary->slots);
    vocabulary->slot_mask = slot_count - 1;
    for (size_t id = 0; id < count; id++) {
        slice_list_append(&vocabulary->spellings, spellings[id]);
        if (spellings[id].length > 0) {
            *find_slot(vocabulary, spellings[id]) = (int32_t)id;
        }
    }
}

static Status place_added_token(const AddedToken *token, Slice *spellings, uint8_t *flags,
                                Error *error) {
    Slice *spelling = &spellings[token->id];
    if (spelling->length == 0) {
        *spelling = token->spelling;
        flags[token->id] |= TOKEN_ONLY_ADDED;
    } else if (!slice_equal(*spelling, token->spelling)) {
        return error_set(error, STATUS_INVALID, "added_tokens: id %d belongs to another token",
                         token->id);
    }
    flags[token->id] |= token->special ? TOKEN_SPECIAL : 0;
    return STATUS_OK;
}

Status vocabulary_build(const TokenizerDescription *description, Vocabulary *vocabulary,
                        Error *error) {
    size_t count = description->spelling_count;
    for (size_t i = 0; i < description->added_count; i++) {
        count = MAX(count, (size_t)(uint32_t)description->added[i].id + 1);
    }
    if (count > TOKENIZER_MAX_TOKENS) {
        return error_set(error, STATUS_TOO_LARGE, "more than %d tokens", TOKENIZER_MAX_TOKENS);
    }
    vocabulary->flags = memory_allocate(count, sizeof *vocabulary->flags);
    AUTO_FREE Slice *spellings = memory_allocate(count, sizeof *spellings);
    memcpy(spellings, description->spellings, description->spelling_count * sizeof *spellings);
    Status status = STATUS_OK;
    for (size_t i = 0; i < description->added_count && status == STATUS_OK; i++) {
        status = place_added_token(&description->added[i], spellings, vocabulary->flags, error);
    }
    index_spellings(vocabulary, spellings, count);
    return status;
}

void vocabulary_free(Vocabulary *vocabulary) {
    slice_list_free(&vocabulary->spellings);
    free(vocabulary->flags);
    free(vocabulary->slots);
}

Status vocabulary_check_lengths(const Vocabulary *vocabulary, Error *error) {
    for (size_t id = 0; id < vocabulary->spellings.count; id++) {
        if (slice_list_get(&vocabulary->spellings, id).length > TOKENIZER_MAX_RANKED_BYTES) {
            return error_set(error, STATUS_TOO_LARGE, "tokens[%zu] is over %d bytes", id,
                             TOKENIZER_MAX_RANKED_BYTES);
        }
    }
    return STATUS_OK;
}

bool vocabulary_has(const Vocabulary *vocabulary, int32_t id) {
    return id >= 0 && (size_t)id < vocabulary->spellings.count &&
           slice_list_get(&vocabulary->spellings, (size_t)id).length > 0;
}

int32_t vocabulary_find(const Vocabulary *vocabulary, Slice spelling) {
    return *find_slot(vocabulary, spelling);
}
