// Reads tokenizer_config.json, with tokenizer.json or else tiktoken.model, into a description.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "config/base/file.h"
#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "engine/text/tokenizer/fields.h"
#include "engine/text/tokenizer/gguf_schemes.h"
#include "engine/text/tokenizer/read_stages.h"
#include "engine/text/tokenizer/tiktoken.h"

enum {
    KIMI_RESERVED_TOKENS = 256
};

// A description, and all that it borrows.
typedef struct {
    TokenizerDescription description;
    json_t *root;
    json_t *config;
    json_t *vocabulary; // Within `root`.
    Slice *spellings;
    Merge *merges;
    AddedToken *added;
    size_t added_capacity;
    json_t *added_places; // Each added token's index in `added`, by its spelling.
} Folder;

// The id that the model's vocabulary gives to a spelling, or -1.
static int32_t find_id(const Folder *folder, Slice spelling) {
    const json_t *id = json_object_getn(folder->vocabulary, spelling.data, spelling.length);
    return id != NULL ? (int32_t)json_integer_value(id) : -1;
}

static Status read_vocabulary(Folder *folder, Error *error) {
    size_t count = 0;
    const char *key = NULL;
    json_t *value = NULL;
    json_object_foreach(folder->vocabulary, key, value) {
        int32_t id = 0;
        TRY(error_wrap(error, field_id(value, &id, error), "vocab: \"%s\"", key));
        count = MAX(count, (size_t)id + 1);
    }
    if (count == 0) {
        return error_set(error, STATUS_INVALID, "vocab is empty");
    }
    folder->spellings = memory_allocate(count, sizeof *folder->spellings);
    json_object_foreach(folder->vocabulary, key, value) {
        Slice *spelling = &folder->spellings[json_integer_value(value)];
        if (spelling->data != NULL) {
            return error_set(error, STATUS_INVALID, "vocab: \"%s\" and \"%s\" have the same id",
                             spelling->data, key);
        }
        *spelling = slice_of(key);
    }
    folder->description.spellings = folder->spellings;
    folder->description.spelling_count = count;
    return STATUS_OK;
}

static Status check_model_kind(const json_t *model, Error *error) {
    // The oldest files, GPT-2's among them, give no type.
    if (field_get(model, "type") != NULL) {
        TRY(field_expect(model, "type", "BPE", error));
    }
    static const char *const affixes[] = {"continuing_subword_prefix", "end_of_word_suffix"};
    for (size_t i = 0; i < COUNT_OF(affixes); i++) {
        if (field_get(model, affixes[i]) != NULL) {
            TRY(field_expect(model, affixes[i], "", error));
        }
    }
    if (json_number_value(field_get(model, "dropout")) != 0) {
        return error_set(error, STATUS_UNSUPPORTED, "dropout is not supported");
    }
    return STATUS_OK;
}

static Status read_model(Folder *folder, const json_t *model, Error *error) {
    BpeDescription *bpe = &folder->description.bpe;
    TRY(check_model_kind(model, error));
    TRY(field_require(model, "vocab", JSON_OBJECT, &folder->vocabulary, error));
    TRY(read_vocabulary(folder, error));
    TRY(field_merges(model, "merges", &folder->merges, &bpe->merge_count, error));
    bpe->merges = folder->merges;
    TRY(field_boolean(model, "ignore_merges", &bpe->ignore_merges, error));
    TRY(field_boolean(model, "byte_fallback", &bpe->byte_fallback, error));
    TRY(field_boolean(model, "fuse_unk", &bpe->fuse_unknown, error));
    const char *unknown = "";
    TRY(field_string(model, "unk_token", &unknown, error));
    bpe->unknown = find_id(folder, slice_of(unknown));
    if (bpe->unknown < 0 && unknown[0] != '\0') {
        return error_set(error, STATUS_INVALID, "unk_token \"%s\" is not in vocab", unknown);
    }
    return STATUS_OK;
}

static AddedToken *find_added(const Folder *folder, Slice spelling) {
    const json_t *place = json_object_getn(folder->added_places, spelling.data, spelling.length);
    return place != NULL ? &folder->added[json_integer_value(place)] : NULL;
}

static void append_added(Folder *folder, AddedToken token) {
    size_t place = folder->description.added_count++;
    folder->added = memory_grow(folder->added, &folder->added_capacity, place + 1, sizeof token);
    folder->added[place] = token;
    folder->description.added = folder->added;
    json_object_setn_new(folder->added_places, token.spelling.data, token.spelling.length,
                         json_integer((json_int_t)place));
}

static Status read_added_token(const json_t *item, AddedToken *token, Error *error) {
    json_t *content = NULL;
    TRY(field_require(item, "content", JSON_STRING, &content, error));
    token->spelling = field_slice(content);
    TRY(field_boolean(item, "special", &token->special, error));
    token->normalized = !token->special;
    TRY(field_boolean(item, "normalized", &token->normalized, error));
    TRY(field_boolean(item, "single_word", &token->single_word, error));
    TRY(field_boolean(item, "lstrip", &token->strip_left, error));
    return field_boolean(item, "rstrip", &token->strip_right, error);
}

// `tokenizers` pays no heed to the ids written here, so models are trained without them: a token
// that the vocabulary lacks takes the next id after it.
static Status read_added_tokens(Folder *folder, Error *error) {
    json_t *items = field_get(folder->root, "added_tokens");
    if (items != NULL) {
        TRY(field_require(folder->root, "added_tokens", JSON_ARRAY, &items, error));
    }
    int32_t next_id = (int32_t)json_object_size(folder->vocabulary);
    for (size_t i = 0; i < json_array_size(items); i++) {
        AddedToken token = {0};
        Status status = read_added_token(json_array_get(items, i), &token, error);
        TRY(error_wrap(error, status, "added_tokens[%zu]", i));
        AddedToken *earlier = find_added(folder, token.spelling);
        if (earlier != NULL) {
            token.id = earlier->id;
            token.special |= earlier->special;
            *earlier = token;
        } else if (token.spelling.length > 0) {
            int32_t known = find_id(folder, token.spelling);
            token.id = known >= 0 ? known : next_id++;
            append_added(folder, token);
        }
    }
    return STATUS_OK;
}

// Reads a spelling, which may be wrapped as {"content": ...}. Being named makes a token a control
// token, whatever tokenizer.json says, so that no message can hold an EOS.
static Status read_named_token(Folder *folder, const char *key, const char **name, Error *error) {
    const json_t *value = field_get(folder->config, key);
    if (json_is_object(value)) {
        TRY(error_wrap(error, field_string(value, "content", name, error), "%s", key));
    } else {
        TRY(field_string(folder->config, key, name, error));
    }
    if (*name == NULL) {
        return STATUS_OK;
    }
    Slice spelling = slice_of(*name);
    AddedToken *added = find_added(folder, spelling);
    int32_t id = find_id(folder, spelling);
    if (added != NULL) {
        added->special = true;
    } else if (id >= 0 && spelling.length > 0) {
        append_added(folder, (AddedToken){.spelling = spelling, .id = id, .special = true});
    }
    return STATUS_OK;
}

static Status read_named_tokens(Folder *folder, Error *error) {
    NamedTokens *named = &folder->description.named;
    TRY(read_named_token(folder, "bos_token", &named->bos, error));
    TRY(read_named_token(folder, "eos_token", &named->eos, error));
    TRY(read_named_token(folder, "pad_token", &named->pad, error));
    TRY(read_named_token(folder, "image_token", &(const char *){NULL}, error));
    return read_named_token(folder, "unk_token", &named->unknown, error);
}

// `truncation` and `padding` are left over from training, and transformers too sets them aside.
static Status read_root(Folder *folder, Error *error) {
    json_t *model = NULL;
    TRY(field_require(folder->root, "model", JSON_OBJECT, &model, error));
    TRY(error_wrap(error, read_model(folder, model, error), "model"));
    TRY(read_added_tokens(folder, error));
    return tokenizer_read_stages(folder->root, &folder->description, error);
}

// Nothing else would show that a file was cut off at the end of a line.
static Status check_named_ids(json_t *named, int32_t count, Error *error) {
    const char *key;
    json_t *unused;
    json_object_foreach(named, key, unused) {
        if (strtoll(key, NULL, 10) >= count + KIMI_RESERVED_TOKENS) {
            return error_set(error, STATUS_INVALID,
                             "added_tokens_decoder names the id %.20s, but tiktoken.model has only "
                             "%d tokens: it may be cut off",
                             key, count);
        }
    }
    return STATUS_OK;
}

// The configuration names some of the ids that follow the vocabulary, and the rest are numbered.
static Status read_reserved_tokens(Folder *folder, Error *error) {
    json_t *spellings = json_array();
    json_object_set_new(folder->root, "reserved", spellings);
    json_t *named = field_get(folder->config, "added_tokens_decoder");
    int32_t first = (int32_t)folder->description.spelling_count;
    TRY(check_named_ids(named, first, error));
    for (int32_t id = first; id < first + KIMI_RESERVED_TOKENS; id++) {
        char key[16];
        snprintf(key, sizeof key, "%d", id);
        json_t *spelling = json_sprintf("<|reserved_token_%d|>", id);
        json_array_append_new(spellings, spelling);
        AddedToken token = {field_slice(spelling), id, .special = true};
        if (field_get(named, key) != NULL) {
            token.special = false;
            Status status = read_added_token(field_get(named, key), &token, error);
            TRY(error_wrap(error, status, "added_tokens_decoder: %s", key));
        }
        // tiktoken finds a token by its spelling alone.
        append_added(folder, (AddedToken){token.spelling, id, .special = token.special});
    }
    return STATUS_OK;
}

// How such a tokenizer splits words is written only in the model's Python, which is never run. So
// the one class that is known is taken on trust, and any other is refused.
static Status read_tiktoken(Folder *folder, const char *path, const char *config_path,
                            Error *error) {
    if (field_get(folder->config, "tokenizer_class") != NULL) {
        Status status = field_expect(folder->config, "tokenizer_class", "TikTokenTokenizer", error);
        TRY(error_wrap(error, status, "%s", config_path));
    }
    folder->vocabulary = json_object();
    folder->root = json_pack("{so}", "vocab", folder->vocabulary);
    TRY(tiktoken_read(path, folder->vocabulary, error));
    TRY(error_wrap(error, read_vocabulary(folder, error), "%s", path));
    gguf_scheme_describe(gguf_scheme_named(GGUF_SCHEME_KIMI), &folder->description);
    folder->description.bpe.unknown = -1;
    return error_wrap(error, read_reserved_tokens(folder, error), "%s", config_path);
}

static Status read_files(Folder *folder, const char *path, bool is_tiktoken,
                         const char *config_path, Error *error) {
    // `model_max_length` is often 1e30, written as an integer.
    Status status = file_read_json(config_path, TOKENIZER_MAX_FILE_BYTES, JSON_DECODE_INT_AS_REAL,
                                   &folder->config, error);
    TRY(status == STATUS_NOT_FOUND ? STATUS_OK : status);
    if (is_tiktoken) {
        TRY(read_tiktoken(folder, path, config_path, error));
    } else {
        TRY(file_read_json(path, TOKENIZER_MAX_FILE_BYTES, JSON_ALLOW_NUL, &folder->root, error));
        TRY(error_wrap(error, read_root(folder, error), "%s", path));
    }
    return error_wrap(error, read_named_tokens(folder, error), "%s", config_path);
}

Status tokenizer_describe_folder(const char *folder, DescriptionUser *use, void *context,
                                 Error *error) {
    char *json_path = memory_format("%s/tokenizer.json", folder);
    char *tiktoken_path = memory_format("%s/tiktoken.model", folder);
    char *config_path = memory_format("%s/tokenizer_config.json", folder);
    bool is_tiktoken = access(json_path, F_OK) != 0 && access(tiktoken_path, F_OK) == 0;
    const char *path = is_tiktoken ? tiktoken_path : json_path;
    Folder contents = {.added_places = json_object()};
    Status status = read_files(&contents, path, is_tiktoken, config_path, error);
    if (status == STATUS_OK) {
        status = error_wrap(error, use(&contents.description, context, error), "%s", path);
    }
    token_list_free(&contents.description.before);
    token_list_free(&contents.description.after);
    json_decref(contents.root);
    json_decref(contents.config);
    json_decref(contents.added_places);
    free(contents.spellings);
    free(contents.merges);
    free(contents.added);
    free(config_path);
    free(tiktoken_path);
    free(json_path);
    return status;
}
