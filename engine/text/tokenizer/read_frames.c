#include "engine/text/tokenizer/read_frames.h"

#include "config/base/memory.h"
#include "engine/text/tokenizer/fields.h"

static Status read_special(const json_t *step, const json_t *item, TokenList *tokens,
                           Error *error) {
    json_t *token = NULL;
    json_t *name = NULL;
    TRY(field_require(item, "SpecialToken", JSON_OBJECT, &token, error));
    TRY(field_require(token, "id", JSON_STRING, &name, error));
    json_t *entry = field_get(field_get(step, "special_tokens"), json_string_value(name));
    json_t *ids = NULL;
    Status status = field_require(entry, "ids", JSON_ARRAY, &ids, error);
    for (size_t i = 0; status == STATUS_OK && i < json_array_size(ids); i++) {
        int32_t id = 0;
        status = field_id(json_array_get(ids, i), &id, error);
        token_list_append(tokens, id);
    }
    return error_wrap(error, status, "special_tokens: \"%s\"", json_string_value(name));
}

static Status read_single(const json_t *step, TokenizerDescription *description, Error *error) {
    json_t *items = NULL;
    TRY(field_require(step, "single", JSON_ARRAY, &items, error));
    if (json_array_size(items) > TOKENIZER_MAX_STEPS) {
        return error_set(error, STATUS_TOO_LARGE, "single has over %d items", TOKENIZER_MAX_STEPS);
    }
    size_t prompts = 0;
    for (size_t i = 0; i < json_array_size(items); i++) {
        const json_t *item = json_array_get(items, i);
        if (field_get(item, "Sequence") != NULL) {
            prompts++;
            continue;
        }
        TokenList *side = prompts == 0 ? &description->before : &description->after;
        TRY(error_wrap(error, read_special(step, item, side, error), "single[%zu]", i));
    }
    if (prompts != 1) {
        return error_set(error, STATUS_INVALID, "single must hold one Sequence");
    }
    return STATUS_OK;
}

static bool read_pair_item(const json_t *step, const json_t *item, PairItem *read) {
    const json_t *text = field_get(item, "Sequence");
    const json_t *type =
        field_get(text != NULL ? text : field_get(item, "SpecialToken"), "type_id");
    read->type = json_integer_value(type) == 1;
    read->id = field_is_text(field_get(text, "id"), "A") ? PAIR_FIRST : PAIR_SECOND;
    AUTO(token_list_free) TokenList tokens = {0};
    if (text == NULL) {
        if (read_special(step, item, &tokens, &(Error){0}) != STATUS_OK || tokens.count != 1) {
            return false;
        }
        read->id = tokens.ids[0];
    }
    return json_integer_value(type) == read->type;
}

// A model that only generates has no use for a pair, so one that cannot be followed is no fault.
static bool read_pair(const json_t *step, PairFrame *pair) {
    const json_t *items = field_get(step, "pair");
    size_t firsts = 0;
    size_t seconds = 0;
    for (size_t i = 0; i < json_array_size(items); i++) {
        PairItem *item = &pair->items[i];
        if (i == COUNT_OF(pair->items) || !read_pair_item(step, json_array_get(items, i), item) ||
            (i > 0 && item->type < item[-1].type)) {
            return false;
        }
        firsts += item->id == PAIR_FIRST;
        seconds += item->id == PAIR_SECOND;
    }
    return firsts == 1 && seconds == 1;
}

Status frames_read_template(const json_t *step, TokenizerDescription *description, Error *error) {
    bool has_pair = read_pair(step, &description->pair);
    description->pair.count = has_pair ? json_array_size(field_get(step, "pair")) : 0;
    return read_single(step, description, error);
}

// Each is a spelling and an id.
static Status read_ends(const json_t *step, TokenizerDescription *description, int32_t *cls,
                        int32_t *sep, Error *error) {
    TRY(error_wrap(error, field_id(json_array_get(field_get(step, "cls"), 1), cls, error), "cls"));
    TRY(error_wrap(error, field_id(json_array_get(field_get(step, "sep"), 1), sep, error), "sep"));
    token_list_append(&description->before, *cls);
    token_list_append(&description->after, *sep);
    return STATUS_OK;
}

Status frames_read_bert(const json_t *step, TokenizerDescription *description, Error *error) {
    int32_t cls = 0;
    int32_t sep = 0;
    TRY(read_ends(step, description, &cls, &sep, error));
    description->pair =
        (PairFrame){{{cls, 0}, {PAIR_FIRST, 0}, {sep, 0}, {PAIR_SECOND, 1}, {sep, 1}}, 5};
    return STATUS_OK;
}

Status frames_read_roberta(const json_t *step, TokenizerDescription *description, Error *error) {
    int32_t cls = 0;
    int32_t sep = 0;
    TRY(read_ends(step, description, &cls, &sep, error));
    description->pair =
        (PairFrame){{{cls, 0}, {PAIR_FIRST, 0}, {sep, 0}, {sep, 0}, {PAIR_SECOND, 0}, {sep, 0}}, 6};
    return STATUS_OK;
}
