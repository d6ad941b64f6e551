#include "engine/text/tokenizer/read_model.h"

#include <stdlib.h>
#include <string.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "engine/text/tokenizer/fields.h"

#define SUBWORD_PREFIX "continuing_subword_prefix"
#define LONGEST_WORD "max_input_chars_per_word"

void model_tables_free(ModelTables *tables) {
    json_decref(tables->ids);
    free(tables->spellings);
    free(tables->merges);
    free(tables->scores);
}

Status tokenizer_read_spellings(ModelTables *tables, TokenizerDescription *description,
                                Error *error) {
    size_t count = 0;
    FOR_EACH_MEMBER(key, value, tables->ids) {
        int32_t id = 0;
        TRY(error_wrap(error, field_id(value, &id, error), "vocab: \"%s\"", key));
        count = MAX(count, (size_t)id + 1);
    }
    if (count == 0) {
        return error_set(error, STATUS_INVALID, "vocab is empty");
    }
    tables->spellings = memory_allocate(count, sizeof *tables->spellings);
    FOR_EACH_MEMBER(key, value, tables->ids) {
        Slice *spelling = &tables->spellings[json_integer_value(value)];
        if (spelling->data != NULL) {
            return error_set(error, STATUS_INVALID, "vocab: \"%s\" and \"%s\" have the same id",
                             spelling->data, key);
        }
        *spelling = slice_of(key);
    }
    description->spellings = tables->spellings;
    description->spelling_count = count;
    return STATUS_OK;
}

static Status read_ids(const json_t *model, ModelTables *tables, TokenizerDescription *description,
                       Error *error) {
    json_t *ids = NULL;
    TRY(field_require(model, "vocab", JSON_OBJECT, &ids, error));
    tables->ids = json_incref(ids);
    return tokenizer_read_spellings(tables, description, error);
}

static Status read_unknown(const json_t *model, const ModelTables *tables, bool is_needed,
                           int32_t *unknown, Error *error) {
    const char *spelling = "";
    TRY(field_string(model, "unk_token", &spelling, error));
    const json_t *id = spelling[0] != '\0' ? json_object_get(tables->ids, spelling) : NULL;
    if (id == NULL && (is_needed || spelling[0] != '\0')) {
        return error_set(error, STATUS_INVALID, "unk_token \"%s\" is not in vocab", spelling);
    }
    *unknown = id != NULL ? (int32_t)json_integer_value(id) : -1;
    return STATUS_OK;
}

static Status read_bpe(const json_t *model, ModelTables *tables, TokenizerDescription *description,
                       Error *error) {
    static const char *const affixes[] = {SUBWORD_PREFIX, "end_of_word_suffix"};
    for (size_t i = 0; i < COUNT_OF(affixes); i++) {
        if (field_get(model, affixes[i]) != NULL) {
            TRY(field_expect(model, affixes[i], "", error));
        }
    }
    if (json_number_value(field_get(model, "dropout")) != 0) {
        return error_set(error, STATUS_UNSUPPORTED, "dropout is not supported");
    }
    BpeDescription *bpe = &description->bpe;
    TRY(read_ids(model, tables, description, error));
    TRY(field_merges(model, "merges", &tables->merges, &bpe->merge_count, error));
    bpe->merges = tables->merges;
    TRY(field_boolean(model, "ignore_merges", &bpe->ignore_merges, error));
    TRY(field_boolean(model, "byte_fallback", &bpe->byte_fallback, error));
    TRY(field_boolean(model, "fuse_unk", &bpe->fuse_unknown, error));
    return read_unknown(model, tables, false, &bpe->unknown, error);
}

static Status read_word_piece(const json_t *model, ModelTables *tables,
                              TokenizerDescription *description, Error *error) {
    WordPieceDescription *word_piece = &description->word_piece;
    description->model = SUBWORDS_WORD_PIECE;
    TRY(field_expect(model, SUBWORD_PREFIX, WORD_PIECE_PREFIX, error));
    word_piece->longest_word = 100;
    TRY(field_integer(model, LONGEST_WORD, 0, INT32_MAX, &word_piece->longest_word, error));
    TRY(read_ids(model, tables, description, error));
    return read_unknown(model, tables, true, &word_piece->unknown, error);
}

static Status read_unigram(const json_t *model, ModelTables *tables,
                           TokenizerDescription *description, Error *error) {
    json_t *tokens = NULL;
    description->model = SUBWORDS_UNIGRAM;
    if (json_is_true(field_get(model, "byte_fallback"))) {
        return error_set(error, STATUS_UNSUPPORTED, "byte_fallback is not supported with Unigram");
    }
    TRY(field_require(model, "vocab", JSON_ARRAY, &tokens, error));
    size_t count = json_array_size(tokens);
    tables->ids = json_object();
    description->spellings = tables->spellings = memory_allocate(count, sizeof(Slice));
    description->unigram.scores = tables->scores = memory_allocate(count, sizeof(double));
    description->spelling_count = count;
    for (size_t id = 0; id < count; id++) {
        const json_t *token = json_array_get(tokens, id);
        Slice spelling = tables->spellings[id] = field_slice(json_array_get(token, 0));
        if (spelling.length == 0 || !json_is_number(json_array_get(token, 1))) {
            return error_set(error, STATUS_INVALID, "vocab[%zu] must be a token and its score", id);
        }
        tables->scores[id] = json_number_value(json_array_get(token, 1));
        json_object_setn_new_nocheck(tables->ids, spelling.data, spelling.length,
                                     json_integer((json_int_t)id));
    }
    Status status = field_id(field_get(model, "unk_id"), &description->unigram.unknown, error);
    return error_wrap(error, status, "unk_id");
}

// The oldest files, those of GPT-2, BERT and XLM-RoBERTa among them, give no type.
static const char *type_by_fields(const json_t *model) {
    if (field_get(model, LONGEST_WORD) != NULL) {
        return "WordPiece";
    }
    return json_is_array(field_get(model, "vocab")) ? "Unigram" : "BPE";
}

Status tokenizer_read_model(const json_t *model, ModelTables *tables,
                            TokenizerDescription *description, Error *error) {
    const char *type = type_by_fields(model);
    TRY(field_string(model, "type", &type, error));
    if (strcmp(type, "BPE") == 0) {
        return read_bpe(model, tables, description, error);
    }
    if (strcmp(type, "WordPiece") == 0) {
        return read_word_piece(model, tables, description, error);
    }
    if (strcmp(type, "Unigram") == 0) {
        return read_unigram(model, tables, description, error);
    }
    return error_set(error, STATUS_UNSUPPORTED, "type \"%s\" is not supported", type);
}
