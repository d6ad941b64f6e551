#include "engine/text/tokenizer/gguf_extras.h"

#include <stdio.h>
#include <stdlib.h>

#include "config/base/field.h"
#include "engine/text/tokenizer/read_added.h"
#include "engine/text/tokenizer/read_stages.h"

#define ADDED "added_tokens_decoder"

typedef struct {
    char text[16];
} IdKey;

static IdKey key_of(const AddedToken *token) {
    IdKey key;
    snprintf(key.text, sizeof key.text, "%d", token->id);
    return key;
}

json_t *gguf_extras_write(const TokenizerDescription *description) {
    json_t *added = json_object();
    for (size_t i = 0; i < description->added_count; i++) {
        const AddedToken *token = &description->added[i];
        json_object_set_new(added, key_of(token).text,
                            json_pack("{s:b, s:b, s:b, s:b}", "normalized", token->normalized,
                                      "single_word", token->single_word, "lstrip",
                                      token->strip_left, "rstrip", token->strip_right));
    }
    const json_t *source = description->source;
    json_t *extras =
        json_pack("{s:O?, s:O?, s:O?, s:o, s:b}", "normalizer", field_get(source, "normalizer"),
                  "pre_tokenizer", field_get(source, "pre_tokenizer"), "decoder",
                  field_get(source, "decoder"), ADDED, added, "ignore_merges",
                  description->bpe.ignore_merges);
    char *text = json_dumps(extras, JSON_COMPACT);
    json_t *entry = json_string(text);
    free(text);
    json_decref(extras);
    return entry;
}

Status gguf_extras_read(const json_t *entry, json_t **extras, AddedToken *added,
                        TokenizerDescription *description, Error *error) {
    Slice text = field_slice(entry);
    *extras = json_loadb(text.data, text.length, 0, NULL);
    if (!json_is_object(*extras)) {
        return error_set(error, STATUS_INVALID, "must be a string that holds a JSON object");
    }
    for (size_t i = 0; i < description->added_count; i++) {
        const json_t *options = field_get(field_get(*extras, ADDED), key_of(&added[i]).text);
        TRY(added_token_read_options(options, &added[i], error));
    }
    TRY(field_boolean(*extras, "ignore_merges", &description->bpe.ignore_merges, error));
    description->normalizer_count = 0;
    description->pre_tokenizer_count = 0;
    description->decoder = (Decoder){0};
    return tokenizer_read_stages(*extras, description, error);
}
