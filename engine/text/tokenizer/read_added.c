#include "engine/text/tokenizer/read_added.h"

#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "config/base/memory.h"
#include "engine/load/model_json.h"
#include "engine/text/tokenizer/fields.h"

#define CONFIG "tokenizer_config.json"
#define SPECIAL_MAP "special_tokens_map.json"
#define OLDER_IDS "added_tokens.json"
#define DECODER "added_tokens_decoder"
#define EXTRA "extra_special_tokens"
#define ADDITIONAL "additional_special_tokens" // The older name of EXTRA.

enum {
    KIMI_RESERVED_TOKENS = 256
};

// In the order in which transformers gives them ids.
static const char *const STANDARD_NAMES[] = {
    "bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token",
};

void added_list_free(AddedList *list) {
    free(list->tokens);
    json_decref(list->places);
    json_decref(list->spellings);
    json_decref(list->special_map);
    json_decref(list->older_ids);
}

static AddedToken *find(const AddedList *list, Slice spelling) {
    const json_t *place = json_object_getn(list->places, spelling.data, spelling.length);
    return place != NULL ? &list->tokens[json_integer_value(place)] : NULL;
}

static int32_t take_id(AddedList *list) {
    return (int32_t)json_object_size(list->vocabulary) + list->new_ids++;
}

static void append(AddedList *list, AddedToken token) {
    list->places = list->places != NULL ? list->places : json_object();
    json_object_setn_new(list->places, token.spelling.data, token.spelling.length,
                         json_integer((json_int_t)list->count));
    MEMORY_APPEND(list->tokens, list->count, list->capacity, token);
}

// A token that is there already keeps its id and takes the new options.
static void add(AddedList *list, AddedToken token) {
    AddedToken *earlier = find(list, token.spelling);
    if (earlier != NULL) {
        token.id = earlier->id;
        token.special |= earlier->special;
        *earlier = token;
    } else if (token.spelling.length > 0) {
        json_t *id = json_object_getn(list->vocabulary, token.spelling.data, token.spelling.length);
        token.id = id != NULL ? (int32_t)json_integer_value(id) : take_id(list);
        append(list, token);
    }
}

Status added_token_read_options(const json_t *item, AddedToken *token, Error *error) {
    TRY(field_boolean(item, "normalized", &token->normalized, error));
    TRY(field_boolean(item, "single_word", &token->single_word, error));
    TRY(field_boolean(item, "lstrip", &token->strip_left, error));
    return field_boolean(item, "rstrip", &token->strip_right, error);
}

static Status read_token(const json_t *item, AddedToken *token, Error *error) {
    json_t *content = NULL;
    TRY(field_require(item, "content", JSON_STRING, &content, error));
    token->spelling = field_slice(content);
    TRY(field_boolean(item, "special", &token->special, error));
    token->normalized = !token->special;
    return added_token_read_options(item, token, error);
}

Status added_list_read_tokenizer(AddedList *list, const json_t *root, Error *error) {
    json_t *items = field_get(root, "added_tokens");
    if (items != NULL) {
        TRY(field_require(root, "added_tokens", JSON_ARRAY, &items, error));
    }
    for (size_t i = 0; i < json_array_size(items); i++) {
        AddedToken token = {0};
        Status status = read_token(json_array_get(items, i), &token, error);
        TRY(error_wrap(error, status, "added_tokens[%zu]", i));
        add(list, token);
    }
    return STATUS_OK;
}

// Nothing else would show that a file was cut off at the end of a line.
static Status check_named_ids(json_t *named, int32_t count, Error *error) {
    FOR_EACH_MEMBER(key, unused, named) {
        if (strtoll(key, NULL, 10) >= count + KIMI_RESERVED_TOKENS) {
            return error_set(error, STATUS_INVALID,
                             DECODER " names the id %.20s, but tiktoken.model has only %d tokens: "
                                     "it may be cut off",
                             key, count);
        }
    }
    return STATUS_OK;
}

// The configuration names some of the ids that follow the vocabulary, and the rest are numbered.
Status added_list_read_reserved(AddedList *list, const json_t *config, Error *error) {
    list->spellings = json_array();
    json_t *named = field_get(config, DECODER);
    TRY(check_named_ids(named, (int32_t)json_object_size(list->vocabulary), error));
    while (list->new_ids < KIMI_RESERVED_TOKENS) {
        int32_t id = take_id(list);
        char key[16];
        snprintf(key, sizeof key, "%d", id);
        json_t *spelling = json_sprintf("<|reserved_token_%d|>", id);
        json_array_append_new(list->spellings, spelling);
        AddedToken token = {field_slice(spelling), id, .special = true};
        if (field_get(named, key) != NULL) {
            token.special = false;
            Status status = read_token(field_get(named, key), &token, error);
            TRY(error_wrap(error, status, DECODER ": %s", key));
        }
        // tiktoken finds a token by its spelling alone.
        append(list, (AddedToken){token.spelling, id, .special = token.special});
    }
    return STATUS_OK;
}

static int compare_ids(const void *left, const void *right) {
    int32_t first = ((const AddedToken *)left)->id;
    int32_t second = ((const AddedToken *)right)->id;
    return (first > second) - (first < second);
}

// An entry is an id and a token in the decoder, and a spelling and an id in the older file.
static Status read_numbered(const char *key, const json_t *value, AddedToken *token, Error *error) {
    if (json_is_number(value)) {
        *token = (AddedToken){slice_of(key), .normalized = true};
        return field_id(value, &token->id, error);
    }
    token->id = (int32_t)strtol(key, NULL, 10);
    return read_token(value, token, error);
}

// The ids that are written give only the order. The older file has no options to change a token's.
static Status add_numbered(AddedList *list, json_t *entries, Error *error) {
    AUTO_FREE AddedToken *tokens = memory_allocate(json_object_size(entries), sizeof *tokens);
    size_t count = 0;
    FOR_EACH_MEMBER(key, value, entries) {
        bool is_known = json_is_number(value) && find(list, slice_of(key)) != NULL;
        if (!is_known) {
            TRY(error_wrap(error, read_numbered(key, value, &tokens[count++], error), "%s", key));
        }
    }
    qsort(tokens, count, sizeof *tokens, compare_ids);
    for (size_t i = 0; i < count; i++) {
        add(list, tokens[i]);
    }
    return STATUS_OK;
}

// The tokens that are special by being named, in transformers' order.
typedef struct {
    json_t *named; // By such keys as eos_token.
    json_t *own;   // By keys of the model's own. They come after `named`.
    json_t *extra; // A list of those that have no key.
} SpecialTokens;

// Such a key as add_bos_token names no token.
static bool names_token(const char *key, const json_t *value) {
    return fnmatch("*_token", key, 0) == 0 &&
           (json_is_string(value) || json_is_string(field_get(value, "content")));
}

// A key of a model's own goes in `own_strings`, if it gives only a spelling.
static Status gather(json_t *file, json_t *own_strings, SpecialTokens *tokens, Error *error) {
    for (size_t i = 0; i < COUNT_OF(STANDARD_NAMES); i++) {
        const char *name = STANDARD_NAMES[i];
        if (field_get(file, name) != NULL && !names_token(name, field_get(file, name))) {
            return error_set(error, STATUS_INVALID, "%s must be a string, or have one as content",
                             name);
        }
    }
    FOR_EACH_MEMBER(key, value, file) {
        bool is_own = json_is_string(value) && json_object_get(tokens->named, key) == NULL;
        if (names_token(key, value)) {
            json_object_set(is_own ? own_strings : tokens->named, key, value);
        }
    }
    json_t *extra = json_object_get(file, EXTRA);
    if (extra == NULL && json_array_size(tokens->extra) == 0) {
        extra = json_object_get(file, ADDITIONAL);
    }
    json_object_update(tokens->own, extra);
    json_array_extend(tokens->extra, extra);
    return STATUS_OK;
}

// `value` is a spelling, or a token with its options. One that was described before keeps its own.
static Status add_special(AddedList *list, const json_t *value, Error *error) {
    AddedToken token = {field_slice(value), .special = true};
    if (json_is_object(value)) {
        TRY(read_token(value, &token, error));
        token.special = true;
    }
    const AddedToken *earlier = find(list, token.spelling);
    if (earlier == NULL || earlier >= list->tokens + list->described) {
        add(list, token);
    }
    return STATUS_OK;
}

// These are control tokens whatever tokenizer.json says, so that no message can hold an EOS.
static const char *make_control(AddedList *list, const json_t *named, const char *key) {
    const json_t *value = field_get(named, key);
    value = json_is_object(value) ? field_get(value, "content") : value;
    AddedToken *token = find(list, field_slice(value));
    if (token != NULL) {
        token->special = true;
    }
    return json_string_value(value);
}

static Status add_specials(AddedList *list, const SpecialTokens *tokens, NamedTokens *named,
                           Error *error) {
    json_object_update(tokens->named, tokens->own);
    FOR_EACH_MEMBER(key, value, tokens->named) {
        TRY(error_wrap(error, add_special(list, value, error), "%s", key));
    }
    for (size_t i = 0; i < json_array_size(tokens->extra); i++) {
        Status status = add_special(list, json_array_get(tokens->extra, i), error);
        TRY(error_wrap(error, status, EXTRA "[%zu]", i));
    }
    named->bos = make_control(list, tokens->named, "bos_token");
    named->eos = make_control(list, tokens->named, "eos_token");
    named->pad = make_control(list, tokens->named, "pad_token");
    named->unknown = make_control(list, tokens->named, "unk_token");
    make_control(list, tokens->named, "image_token");
    return STATUS_OK;
}

static Status read_specials(AddedList *list, const char *folder, json_t *config,
                            SpecialTokens *tokens, NamedTokens *named, Error *error) {
    for (size_t i = 0; i < COUNT_OF(STANDARD_NAMES); i++) {
        json_object_set_new(tokens->named, STANDARD_NAMES[i], json_null());
    }
    TRY(error_wrap(error, gather(config, tokens->own, tokens, error), "%s/" CONFIG, folder));
    Status status = gather(list->special_map, tokens->named, tokens, error);
    TRY(error_wrap(error, status, "%s/" SPECIAL_MAP, folder));
    return error_wrap(error, add_specials(list, tokens, named, error), "%s/" CONFIG "%s", folder,
                      list->special_map != NULL ? " or " SPECIAL_MAP : "");
}

static Status read_optional(const char *folder, const char *name, json_t **object, Error *error) {
    Status status = model_json_read_in(folder, name, TOKENIZER_MAX_FILE_BYTES, object, error);
    return status == STATUS_NOT_FOUND ? STATUS_OK : status;
}

// transformers opens the two older files only if the configuration has no decoder.
Status added_list_read_configured(AddedList *list, const char *folder, json_t *config,
                                  NamedTokens *named, Error *error) {
    json_t *decoder = field_get(config, DECODER);
    list->described = list->count;
    if (decoder == NULL) {
        TRY(read_optional(folder, SPECIAL_MAP, &list->special_map, error));
        TRY(read_optional(folder, OLDER_IDS, &list->older_ids, error));
        TRY(error_wrap(error, add_numbered(list, list->older_ids, error), "%s/" OLDER_IDS, folder));
    } else if (list->spellings == NULL) {
        TRY(error_wrap(error, add_numbered(list, decoder, error), "%s/" CONFIG ": " DECODER,
                       folder));
        list->described = list->count;
    }
    SpecialTokens tokens = {json_object(), json_object(), json_array()};
    Status status = read_specials(list, folder, config, &tokens, named, error);
    json_decref(tokens.named);
    json_decref(tokens.own);
    json_decref(tokens.extra);
    return status;
}
