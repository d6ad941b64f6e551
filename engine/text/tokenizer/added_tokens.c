#include "engine/text/tokenizer/added_tokens.h"

#include <stdlib.h>
#include <string.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "engine/text/tokenizer/characters.h"
#include "engine/text/tokenizer/marks.h"
#include "engine/text/tokenizer/normalizer.h"

static int compare_spellings(const void *left, const void *right) {
    Slice first = ((const AddedToken *)left)->spelling;
    Slice second = ((const AddedToken *)right)->spelling;
    int order = memcmp(first.data, second.data, MIN(first.length, second.length));
    return order != 0 ? order : (first.length > second.length) - (first.length < second.length);
}

Status added_tokens_build(const TokenizerDescription *description, bool normalized,
                          AddedTokenSet *set, Error *error) {
    set->tokens = memory_allocate(description->added_count, sizeof *set->tokens);
    for (size_t i = 0; i < description->added_count; i++) {
        const AddedToken *token = &description->added[i];
        if (token->spelling.length == 0 || token->spelling.length > TOKENIZER_MAX_ADDED_BYTES) {
            return error_set(error, STATUS_INVALID,
                             "added_tokens: the spelling of id %d must have 1 to %d bytes",
                             token->id, TOKENIZER_MAX_ADDED_BYTES);
        }
        if (token->normalized != normalized) {
            continue;
        }
        MarkedText spelling = {0};
        marked_text_append(&spelling, token->spelling, false);
        normalizer_run(description->normalizers, normalized ? description->normalizer_count : 0,
                       &spelling);
        slice_list_append(&set->spellings, bytes_slice(&spelling.bytes));
        marked_text_free(&spelling);
        set->tokens[set->count++] = *token;
    }
    for (size_t i = 0; i < set->count; i++) {
        set->tokens[i].spelling = slice_list_get(&set->spellings, i);
        set->first_bytes[(uint8_t)set->tokens[i].spelling.data[0]] = true;
    }
    qsort(set->tokens, set->count, sizeof *set->tokens, compare_spellings);
    return STATUS_OK;
}

void added_tokens_free(AddedTokenSet *set) {
    slice_list_free(&set->spellings);
    free(set->tokens);
}

// Among tokens that agree before `depth`, the first whose byte there is at least `byte`.
static const AddedToken *first_from(const AddedToken *low, const AddedToken *high, size_t depth,
                                    int byte) {
    while (low < high) {
        const AddedToken *middle = low + (high - low) / 2;
        if (middle->spelling.length <= depth || (uint8_t)middle->spelling.data[depth] < byte) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low;
}

// The longest token that may stand at `start`, or NULL. Each byte narrows the sorted tokens to
// those that begin with the text so far, and one that ends there is the first of them.
static const AddedToken *longest_at(const AddedTokenSet *set, const MarkedText *text,
                                    size_t start) {
    const AddedToken *longest = NULL;
    const AddedToken *low = set->tokens;
    const AddedToken *high = low + set->count;
    for (size_t depth = 0; low < high && start + depth < text->bytes.length; depth++) {
        int byte = (uint8_t)text->bytes.data[start + depth];
        low = first_from(low, high, depth, byte);
        high = first_from(low, high, depth, byte + 1);
        if (low < high && low->spelling.length == depth + 1 &&
            !(low->special && marks_touch(text, (ByteRange){start, start + depth + 1}))) {
            longest = low;
        }
    }
    return longest;
}

static bool touches_word(Slice text, size_t start, size_t end) {
    return (start > 0 && character_is_word(character_before(text, start).code)) ||
           (end < text.length && character_is_word(character_at(text, end).code));
}

static size_t skip_space_back(Slice text, size_t offset, size_t limit) {
    while (offset > limit && character_is_space(character_before(text, offset).code)) {
        offset -= character_before(text, offset).length;
    }
    return offset;
}

static size_t skip_space(Slice text, size_t offset) {
    while (offset < text.length && character_is_space(character_at(text, offset).code)) {
        offset += character_at(text, offset).length;
    }
    return offset;
}

int32_t added_tokens_next(AddedTokenWalk *walk, ByteRange *plain) {
    Slice text = bytes_slice(&walk->text->bytes);
    while (walk->searched < text.length) {
        size_t start = walk->searched++;
        const AddedToken *token = walk->set->first_bytes[(uint8_t)text.data[start]]
                                      ? longest_at(walk->set, walk->text, start)
                                      : NULL;
        if (token == NULL) {
            continue;
        }
        size_t end = start + token->spelling.length;
        walk->searched = end;
        if (token->single_word && touches_word(text, start, end)) {
            continue;
        }
        if (token->strip_left) {
            start = skip_space_back(text, start, walk->consumed);
        }
        if (token->strip_right) {
            walk->space_end = skip_space(text, MAX(end, walk->space_end));
            end = walk->space_end;
        }
        // A token made of white space may lie in what the last one stripped.
        *plain = (ByteRange){MIN(walk->consumed, start), start};
        walk->consumed = end;
        return token->id;
    }
    *plain = (ByteRange){walk->consumed, text.length};
    return -1;
}
