// Runs the tokenizer in a folder for test_tokenizer.py. Each line of standard input is a JSON
// request, and gets one line in reply:
//
//     {"text": "...", "add_special_tokens": true}   ids
//     {"pieces": [["...", untrusted], ...]}         ids
//     {"pair": ["...", "..."]}                      how many have type 0, and the ids
//     {"ids": [...], "skip_special_tokens": true}   the decoded bytes, in hexadecimal
//
// A request for ids may also give a "context", in which they are to fit.
#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>

#include "config/base/field.h"
#include "config/base/memory.h"
#include "engine/text/tokenizer/tokenizer.h"

static Status encode_pair(const Tokenizer *tokenizer, const json_t *pair, TokenList *tokens,
                          Error *error) {
    AUTO(token_list_free) TokenList first = {0};
    AUTO(token_list_free) TokenList second = {0};
    TRY(tokenizer_encode(tokenizer, field_slice(json_array_get(pair, 0)), false, &first, error));
    TRY(tokenizer_encode(tokenizer, field_slice(json_array_get(pair, 1)), false, &second, error));
    printf("%zu ", tokenizer_frame_pair(tokenizer, &first, &second, tokens));
    return STATUS_OK;
}

static Status encode(const Tokenizer *tokenizer, const json_t *request, TokenList *tokens,
                     Error *error) {
    if (field_get(request, "pair") != NULL) {
        return encode_pair(tokenizer, field_get(request, "pair"), tokens, error);
    }
    const json_t *pieces = json_object_get(request, "pieces");
    if (pieces == NULL) {
        bool add = json_is_true(json_object_get(request, "add_special_tokens"));
        return tokenizer_encode(tokenizer, field_slice(json_object_get(request, "text")), add,
                                tokens, error);
    }
    MarkedText text = {0};
    for (size_t i = 0; i < json_array_size(pieces); i++) {
        const json_t *piece = json_array_get(pieces, i);
        marked_text_append(&text, field_slice(json_array_get(piece, 0)),
                           json_is_true(json_array_get(piece, 1)));
    }
    Status status = tokenizer_encode_marked(tokenizer, &text, tokens, error);
    marked_text_free(&text);
    return status;
}

static void print_decoded(const Tokenizer *tokenizer, const json_t *ids, bool skip_special) {
    bool starts_text = true;
    for (size_t i = 0; i < json_array_size(ids); i++) {
        int32_t id = (int32_t)json_integer_value(json_array_get(ids, i));
        if (skip_special && tokenizer_is_special(tokenizer, id)) {
            continue;
        }
        Slice bytes = tokenizer_token_bytes(tokenizer, id, starts_text);
        starts_text = false;
        for (size_t offset = 0; offset < bytes.length; offset++) {
            printf("%02x", (unsigned char)bytes.data[offset]);
        }
    }
}

static Status answer(const Tokenizer *tokenizer, const json_t *request, Error *error) {
    const json_t *ids = json_object_get(request, "ids");
    if (ids != NULL) {
        print_decoded(tokenizer, ids,
                      json_is_true(json_object_get(request, "skip_special_tokens")));
        return STATUS_OK;
    }
    TokenList tokens = {.context = (int32_t)json_integer_value(field_get(request, "context"))};
    Status status = encode(tokenizer, request, &tokens, error);
    for (size_t i = 0; i < tokens.count; i++) {
        printf("%d ", tokens.ids[i]);
    }
    token_list_free(&tokens);
    return status;
}

int main(int argument_count, char **arguments) {
    INVARIANT(argument_count == 2);
    Tokenizer *tokenizer = NULL;
    Error error;
    Status status = tokenizer_load(arguments[1], &tokenizer, &error);
    char *line = NULL;
    size_t capacity = 0;
    while (status == STATUS_OK && getline(&line, &capacity, stdin) > 0) {
        json_t *request = json_loads(line, JSON_ALLOW_NUL, NULL);
        INVARIANT(request != NULL);
        status = answer(tokenizer, request, &error);
        putchar('\n');
        json_decref(request);
    }
    free(line);
    tokenizer_free(tokenizer);
    if (status != STATUS_OK) {
        fprintf(stderr, "%s\n", error.message);
    }
    return status == STATUS_OK ? EXIT_SUCCESS : EXIT_FAILURE;
}
