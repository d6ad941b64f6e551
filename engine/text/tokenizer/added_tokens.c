#include "engine/text/tokenizer/added_tokens.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "config/base/words.h"
#include "engine/text/tokenizer/characters.h"
#include "engine/text/tokenizer/marks.h"

static int compare_spellings(const void *left, const void *right) {
    return slice_compare(((const AddedToken *)left)->spelling,
                         ((const AddedToken *)right)->spelling);
}

Status added_tokens_build(const TokenizerDescription *description,
                          const Normalization *normalization, AddedTokenSet *set, Error *error) {
    set->tokens = memory_allocate(description->added_count, sizeof *set->tokens);
    for (size_t i = 0; i < description->added_count; i++) {
        const AddedToken *token = &description->added[i];
        if (token->spelling.length == 0 || token->spelling.length > TOKENIZER_MAX_ADDED_BYTES) {
            return error_set(error, STATUS_INVALID,
                             "added_tokens: the spelling of id %d must have 1 to %d bytes",
                             token->id, TOKENIZER_MAX_ADDED_BYTES);
        }
        if (token->normalized != (normalization != NULL)) {
            continue;
        }
        MarkedText spelling = {0};
        marked_text_append(&spelling, token->spelling, false);
        if (normalization != NULL) {
            normalization_run(normalization, &spelling);
        }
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

static bool starts_with(Slice text, const char *start) {
    return slice_starts_with(text, slice_of(start));
}

// The bytes of space at the start of a spelling. A normalizer may have put it there.
static size_t leading_space(Slice spelling) {
    size_t length = 0;
    for (Slice rest = spelling;; rest = slice_between(spelling, length, spelling.length)) {
        if (starts_with(rest, SPACE_MARK)) {
            length += strlen(SPACE_MARK);
        } else if (starts_with(rest, " ") || starts_with(rest, "\n")) {
            length++;
        } else {
            return length;
        }
    }
}

// Gemma and its like add HTML's tags as words, which they learnt from pages and not from chats.
static bool is_html(Slice name) {
    static const char elements[] =
        "a b bbox blockquote body br caption code div em footer h1 h2 h3 h4 h5 h6 head hr html i "
        "iframe img li ol p pre s span strong sub sup table tbody td tfoot th thead tr u ul";
    return words_have(elements, slice_between(name, starts_with(name, "/"), name.length));
}

static bool has_letter(Slice text) {
    bool found = false;
    for (size_t i = 0; i < text.length && !found; i++) {
        found = isalpha((uint8_t)text.data[i]);
    }
    return found;
}

bool added_token_is_markup(const AddedToken *token) {
    static const char *const brackets[][2] = {{"<", ">"}, {"[", "]"}, {"◁", "▷"}};
    Slice tag =
        slice_between(token->spelling, leading_space(token->spelling), token->spelling.length);
    while (tag.length > 0 && isspace((uint8_t)tag.data[tag.length - 1])) {
        tag.length--;
    }
    for (size_t i = 0; i < COUNT_OF(brackets) && !token->special; i++) {
        size_t width = strlen(brackets[i][0]);
        if (tag.length > 2 * width && starts_with(tag, brackets[i][0]) &&
            starts_with(slice_between(tag, tag.length - width, tag.length), brackets[i][1])) {
            Slice name = slice_between(tag, width, tag.length - width);
            bool is_byte = starts_with(name, "0x");
            return has_letter(name) && !is_byte && !(i == 0 && is_html(name));
        }
    }
    return false;
}

static bool is_barred(const AddedToken *token, const MarkedText *text, size_t start) {
    ByteRange range = {start, start + token->spelling.length};
    if (token->special) {
        return marks_touch(text, range);
    }
    range.start += leading_space(token->spelling);
    return marks_touch(text, range) && added_token_is_markup(token);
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
        if (low < high && low->spelling.length == depth + 1 && !is_barred(low, text, start)) {
            longest = low;
        }
    }
    return longest;
}

static bool touches_word(Slice text, size_t start, size_t end) {
    return (start > 0 && character_is_word(character_before(text, start).code)) ||
           (end < text.length && character_is_word(character_at(text, end).code));
}

int32_t added_tokens_next(AddedTokenScan *scan, ByteRange *plain) {
    Slice text = bytes_slice(&scan->text->bytes);
    while (scan->searched < text.length) {
        size_t start = scan->searched++;
        const AddedToken *token = scan->set->first_bytes[(uint8_t)text.data[start]]
                                      ? longest_at(scan->set, scan->text, start)
                                      : NULL;
        if (token == NULL) {
            continue;
        }
        size_t end = start + token->spelling.length;
        scan->searched = end;
        if (token->single_word && touches_word(text, start, end)) {
            continue;
        }
        if (token->strip_left) {
            start = characters_skip_space_back(text, start, scan->consumed);
        }
        if (token->strip_right) {
            scan->space_end = characters_skip_space(text, MAX(end, scan->space_end));
            end = scan->space_end;
        }
        // A token made of white space may lie in what the last one stripped.
        *plain = (ByteRange){MIN(scan->consumed, start), start};
        scan->consumed = end;
        return token->id;
    }
    *plain = (ByteRange){scan->consumed, text.length};
    return -1;
}
