// Reads a GGUF file's tokenizer.ggml.* entries into a description.
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#include "config/base/memory.h"
#include "config/base/words.h"
#include "engine/load/gguf/gguf.h"
#include "engine/load/gguf/vocabulary.h"
#include "engine/text/tokenizer/fields.h"
#include "engine/text/tokenizer/gguf_extras.h"
#include "engine/text/tokenizer/gguf_schemes.h"

#define KEY(name) "tokenizer.ggml." name

// A description, and all that it borrows.
typedef struct {
    TokenizerDescription description;
    json_t *metadata;
    json_t *extras;
    size_t count;
    Slice *spellings;     // By id.
    GgufTokenType *types; // By id.
    uint32_t *ranks;      // By id.
    Merge *merges;
    AddedToken *added;

    // What holds where the file is silent.
    bool adds_bos;
    int32_t bos;
    int32_t eos;
} GgufTokenizerReader;

typedef struct {
    double score;
    int32_t id;
} ScoredToken;

// An optional list with an item for each token.
static Status find_list(const GgufTokenizerReader *reader, const char *key, const json_t **list,
                        Error *error) {
    *list = field_get(reader->metadata, key);
    if (*list != NULL && json_array_size(*list) != reader->count) {
        return error_set(error, STATUS_INVALID, "%s must have an item for each of the %zu tokens",
                         key, reader->count);
    }
    return STATUS_OK;
}

static Status read_tokens(GgufTokenizerReader *reader, Error *error) {
    json_t *tokens = NULL;
    const json_t *types = NULL;
    TRY(field_require(reader->metadata, KEY("tokens"), JSON_ARRAY, &tokens, error));
    reader->count = json_array_size(tokens);
    TRY(find_list(reader, KEY("token_type"), &types, error));
    reader->spellings = memory_allocate(reader->count, sizeof *reader->spellings);
    reader->types = memory_allocate(reader->count, sizeof *reader->types);
    for (size_t id = 0; id < reader->count; id++) {
        const json_t *token = json_array_get(tokens, id);
        json_int_t type =
            types != NULL ? json_integer_value(json_array_get(types, id)) : GGUF_TOKEN_NORMAL;
        if (!json_is_string(token)) {
            return error_set(error, STATUS_INVALID, KEY("tokens[%zu] must be UTF-8 text"), id);
        }
        if (type < GGUF_TOKEN_NORMAL || type > GGUF_TOKEN_BYTE) {
            return error_set(error, STATUS_INVALID, KEY("token_type[%zu] must be 1 to 6"), id);
        }
        reader->types[id] = (GgufTokenType)type;
        reader->spellings[id] = type == GGUF_TOKEN_UNUSED ? slice_of("") : field_slice(token);
    }
    reader->description.spellings = reader->spellings;
    reader->description.spelling_count = reader->count;
    return STATUS_OK;
}

static Status read_merges(GgufTokenizerReader *reader, Error *error) {
    BpeDescription *bpe = &reader->description.bpe;
    TRY(field_merges(reader->metadata, KEY("merges"), &reader->merges, &bpe->merge_count, error));
    bpe->merges = reader->merges;
    return STATUS_OK;
}

static Status read_byte_level(GgufTokenizerReader *reader, Error *error) {
    const char *name = "default";
    TRY(field_string(reader->metadata, KEY("pre"), &name, error));
    const GgufScheme *scheme = gguf_scheme_named(name);
    if (strcmp(name, "default") == 0) {
        return error_set(error, STATUS_UNSUPPORTED,
                         KEY("pre does not say how to split words: convert the model again"));
    }
    if (scheme == NULL) {
        return error_set(error, STATUS_UNSUPPORTED, KEY("pre \"%.64s\" is not supported"), name);
    }
    gguf_scheme_describe(scheme, &reader->description);
    reader->adds_bos = scheme->adds_bos;
    return scheme->ranks_by_id ? STATUS_OK : read_merges(reader, error);
}

static int compare_scores(const void *left, const void *right) {
    double first = ((const ScoredToken *)left)->score;
    double second = ((const ScoredToken *)right)->score;
    return (first < second) - (first > second);
}

// The highest score ranks first. Equal scores get equal ranks, so that the leftmost pair wins.
static void rank_tokens(GgufTokenizerReader *reader, const json_t *scores) {
    ScoredToken *order = memory_allocate(reader->count, sizeof *order);
    for (size_t id = 0; id < reader->count; id++) {
        order[id] = (ScoredToken){json_number_value(json_array_get(scores, id)), (int32_t)id};
    }
    qsort(order, reader->count, sizeof *order, compare_scores);
    reader->ranks = memory_allocate(reader->count, sizeof *reader->ranks);
    uint32_t rank = 0;
    for (size_t i = 0; i < reader->count; i++) {
        rank += i == 0 || order[i].score != order[i - 1].score;
        reader->ranks[order[i].id] = reader->types[order[i].id] == GGUF_TOKEN_NORMAL ? rank : 0;
    }
    free(order);
}

static Status read_scores(GgufTokenizerReader *reader, Error *error) {
    const json_t *scores = NULL;
    TRY(find_list(reader, KEY("scores"), &scores, error));
    for (size_t id = 0; id < reader->count; id++) {
        if (!json_is_number(json_array_get(scores, id))) {
            return error_set(error, STATUS_INVALID, KEY("scores[%zu] must be a number"), id);
        }
    }
    rank_tokens(reader, scores);
    reader->description.bpe.ranks = reader->ranks;
    return STATUS_OK;
}

// Gemma 4's kind lists its merges, where the older kind has scores.
static Status read_sentence_piece(GgufTokenizerReader *reader, bool has_merges, Error *error) {
    bool prepends = !has_merges;
    TRY(field_boolean(reader->metadata, KEY("add_space_prefix"), &prepends, error));
    TokenizerDescription *description = &reader->description;
    description->normalizers[0] = NORMALIZER_MARK_SPACES;
    description->normalizers[1] = NORMALIZER_PREPEND_MARK;
    description->normalizer_count = prepends ? 2 : 1;
    description->bpe = (BpeDescription){.byte_fallback = true, .fuse_unknown = true};
    description->decoder =
        (Decoder){.space_marks = true, .byte_fallback = true, .drops_first_space = prepends};
    reader->adds_bos = true;
    reader->bos = has_merges ? -1 : 1;
    reader->eos = has_merges ? -1 : 2;
    return has_merges ? read_merges(reader, error) : read_scores(reader, error);
}

// `*id` holds the default, or -1. As in a folder, being named makes a token a control token.
static Status read_named_token(GgufTokenizerReader *reader, const char *key, int32_t *id,
                               const char **name, Error *error) {
    // Some converters write "none" as -1, in either sign.
    json_int_t written = json_integer_value(field_get(reader->metadata, key));
    if (written == -1 || written == UINT32_MAX) {
        *id = -1;
        return STATUS_OK;
    }
    TRY(field_integer(reader->metadata, key, 0, (int32_t)reader->count - 1, id, error));
    if (*id < 0 || (size_t)*id >= reader->count || reader->spellings[*id].length == 0) {
        *id = -1;
        return STATUS_OK;
    }
    reader->types[*id] = GGUF_TOKEN_CONTROL;
    *name = reader->spellings[*id].data;
    return STATUS_OK;
}

static Status read_surroundings(GgufTokenizerReader *reader, Error *error) {
    bool adds_eos = false;
    reader->adds_bos = reader->adds_bos && reader->bos >= 0;
    TRY(field_boolean(reader->metadata, KEY("add_bos_token"), &reader->adds_bos, error));
    TRY(field_boolean(reader->metadata, KEY("add_eos_token"), &adds_eos, error));
    if ((reader->adds_bos && reader->bos < 0) || (adds_eos && reader->eos < 0)) {
        return error_set(error, STATUS_INVALID, "%s is missing, but every prompt is to have it",
                         adds_eos && reader->eos < 0 ? KEY("eos_token_id") : KEY("bos_token_id"));
    }
    if (reader->adds_bos) {
        token_list_append(&reader->description.before, reader->bos);
        reader->description.opens_chats = !gguf_is_from_first_quantize(reader->metadata);
    }
    if (adds_eos) {
        token_list_append(&reader->description.after, reader->eos);
    }
    return STATUS_OK;
}

static Status read_named_tokens(GgufTokenizerReader *reader, bool has_unknown, Error *error) {
    NamedTokens *named = &reader->description.named;
    int32_t pad = -1;
    int32_t unknown = reader->types[0] == GGUF_TOKEN_UNKNOWN ? 0 : -1;
    TRY(read_named_token(reader, KEY("bos_token_id"), &reader->bos, &named->bos, error));
    TRY(read_named_token(reader, KEY("eos_token_id"), &reader->eos, &named->eos, error));
    // Nothing is ever padded, so an id past the vocabulary does no harm.
    const json_t *padding = field_get(reader->metadata, KEY("padding_token_id"));
    if (json_integer_value(padding) < (json_int_t)reader->count) {
        TRY(read_named_token(reader, KEY("padding_token_id"), &pad, &named->pad, error));
    }
    TRY(read_named_token(reader, KEY("unknown_token_id"), &unknown, &named->unknown, error));
    reader->description.bpe.unknown = has_unknown ? unknown : -1;
    return read_surroundings(reader, error);
}

// Older converters left such tokens as <|im_start|> unmarked, which would let a message write them.
static bool is_control(const GgufTokenizerReader *reader, size_t id) {
    GgufTokenType type = reader->types[id];
    return type == GGUF_TOKEN_CONTROL || type == GGUF_TOKEN_UNKNOWN ||
           gguf_is_end_spelling(reader->metadata, reader->spellings[id]) ||
           (type == GGUF_TOKEN_USER_DEFINED &&
            fnmatch("<|*|>", reader->spellings[id].data, 0) == 0);
}

// No key says which tokens take the white space after them. Those of one vocabulary do, whatever
// model has it: Phi-3's, which is known by the last of its spare tokens.
static bool strips_right(const GgufTokenizerReader *reader) {
    bool is_sentence_piece = field_is_text(field_get(reader->metadata, KEY("model")), "llama");
    for (size_t id = 0; id < reader->count && is_sentence_piece; id++) {
        if (words_have("<|placeholder6|>", reader->spellings[id])) {
            return true;
        }
    }
    return false;
}

static void list_added_tokens(GgufTokenizerReader *reader) {
    size_t count = 0;
    size_t capacity = 0;
    bool strips = strips_right(reader);
    for (size_t id = 0; id < reader->count; id++) {
        bool special = is_control(reader, id);
        bool is_added = special || reader->types[id] == GGUF_TOKEN_USER_DEFINED;
        if (is_added && reader->spellings[id].length > 0) {
            reader->added = memory_grow(reader->added, &capacity, count + 1, sizeof(AddedToken));
            reader->added[count++] =
                (AddedToken){.spelling = reader->spellings[id],
                             .id = (int32_t)id,
                             .special = special,
                             .strip_right = strips && !words_have("<unk> <s> <|endoftext|>",
                                                                  reader->spellings[id])};
        }
    }
    reader->description.added = reader->added;
    reader->description.added_count = count;
}

static Status describe(GgufTokenizerReader *reader, DescriptionUser *use, void *context,
                       Error *error) {
    const char *model = "";
    TRY(field_string(reader->metadata, KEY("model"), &model, error));
    bool is_gemma = strcmp(model, "gemma4") == 0;
    bool is_sentence_piece = is_gemma || strcmp(model, "llama") == 0;
    if (!is_sentence_piece && strcmp(model, "gpt2") != 0) {
        return error_set(error, STATUS_UNSUPPORTED,
                         KEY("model \"%.64s\" is not gpt2, llama or gemma4"), model);
    }
    TRY(read_tokens(reader, error));
    TRY(is_sentence_piece ? read_sentence_piece(reader, is_gemma, error)
                          : read_byte_level(reader, error));
    TRY(read_named_tokens(reader, is_sentence_piece, error));
    list_added_tokens(reader);
    const json_t *entry = field_get(reader->metadata, GGUF_TOKENIZER_EXTRAS);
    if (entry != NULL) {
        Status status =
            gguf_extras_read(entry, &reader->extras, reader->added, &reader->description, error);
        TRY(error_wrap(error, status, GGUF_TOKENIZER_EXTRAS));
    }
    return use(&reader->description, context, error);
}

Status tokenizer_describe_gguf(const char *path, DescriptionUser *use, void *context,
                               Error *error) {
    GgufTokenizerReader reader = {.bos = -1, .eos = -1};
    TRY(gguf_read_metadata(path, &reader.metadata, error));
    Status status = describe(&reader, use, context, error);
    token_list_free(&reader.description.before);
    token_list_free(&reader.description.after);
    json_decref(reader.metadata);
    json_decref(reader.extras);
    free(reader.spellings);
    free(reader.types);
    free(reader.ranks);
    free(reader.merges);
    free(reader.added);
    return error_wrap(error, status, "%s", path);
}
