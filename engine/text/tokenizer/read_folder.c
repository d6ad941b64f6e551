// Reads tokenizer_config.json, with tokenizer.json or else tiktoken.model, into a description.
#include <stdlib.h>
#include <unistd.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "engine/load/model_json.h"
#include "engine/text/tokenizer/fields.h"
#include "engine/text/tokenizer/gguf_schemes.h"
#include "engine/text/tokenizer/read_added.h"
#include "engine/text/tokenizer/read_stages.h"
#include "engine/text/tokenizer/tiktoken.h"

// A description, and all that it borrows.
typedef struct {
    TokenizerDescription description;
    json_t *root;
    json_t *config;
    json_t *vocabulary; // Within `root`.
    Slice *spellings;
    Merge *merges;
    AddedList added;
} Folder;

// The id that the model's vocabulary gives to a spelling, or -1.
static int32_t find_id(const Folder *folder, Slice spelling) {
    const json_t *id = json_object_getn(folder->vocabulary, spelling.data, spelling.length);
    return id != NULL ? (int32_t)json_integer_value(id) : -1;
}

static Status read_vocabulary(Folder *folder, Error *error) {
    size_t count = 0;
    FOR_EACH_MEMBER(key, value, folder->vocabulary) {
        int32_t id = 0;
        TRY(error_wrap(error, field_id(value, &id, error), "vocab: \"%s\"", key));
        count = MAX(count, (size_t)id + 1);
    }
    if (count == 0) {
        return error_set(error, STATUS_INVALID, "vocab is empty");
    }
    folder->spellings = memory_allocate(count, sizeof *folder->spellings);
    FOR_EACH_MEMBER(key, value, folder->vocabulary) {
        Slice *spelling = &folder->spellings[json_integer_value(value)];
        if (spelling->data != NULL) {
            return error_set(error, STATUS_INVALID, "vocab: \"%s\" and \"%s\" have the same id",
                             spelling->data, key);
        }
        *spelling = slice_of(key);
    }
    folder->added.vocabulary = folder->vocabulary;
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

// `truncation` and `padding` are left over from training, and transformers too sets them aside.
static Status read_root(Folder *folder, Error *error) {
    json_t *model = NULL;
    TRY(field_require(folder->root, "model", JSON_OBJECT, &model, error));
    TRY(error_wrap(error, read_model(folder, model, error), "model"));
    TRY(added_list_read_tokenizer(&folder->added, folder->root, error));
    folder->description.source = folder->root;
    return tokenizer_read_stages(folder->root, &folder->description, error);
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
    return error_wrap(error, added_list_read_reserved(&folder->added, folder->config, error), "%s",
                      config_path);
}

// The settings with which transformers overrules tokenizer.json.
static Status read_overrides(const json_t *config, TokenizerDescription *description,
                             Error *error) {
    if (json_is_true(field_get(config, "split_special_tokens"))) {
        return error_set(error, STATUS_UNSUPPORTED, "split_special_tokens is not supported");
    }
    // Some of Mistral's models were published with Llama 3's pattern in place of their own.
    if (json_is_true(field_get(config, "fix_mistral_regex")) &&
        gguf_scheme_of(description) == gguf_scheme_named("llama-bpe")) {
        gguf_scheme_describe(gguf_scheme_named("tekken"), description);
    }
    return STATUS_OK;
}

static Status read_files(Folder *folder, const char *place, const char *path, bool is_tiktoken,
                         const char *config_path, Error *error) {
    TokenizerDescription *description = &folder->description;
    Status status = model_json_read(config_path, TOKENIZER_MAX_FILE_BYTES, &folder->config, error);
    TRY(status == STATUS_NOT_FOUND ? STATUS_OK : status);
    if (is_tiktoken) {
        TRY(read_tiktoken(folder, path, config_path, error));
    } else {
        TRY(model_json_read(path, TOKENIZER_MAX_FILE_BYTES, &folder->root, error));
        TRY(error_wrap(error, read_root(folder, error), "%s", path));
    }
    TRY(added_list_read_configured(&folder->added, place, folder->config, &description->named,
                                   error));
    description->added = folder->added.tokens;
    description->added_count = folder->added.count;
    return error_wrap(error, read_overrides(folder->config, description, error), "%s", config_path);
}

Status tokenizer_describe_folder(const char *folder, DescriptionUser *use, void *context,
                                 Error *error) {
    char *json_path = memory_format("%s/tokenizer.json", folder);
    char *tiktoken_path = memory_format("%s/tiktoken.model", folder);
    char *config_path = memory_format("%s/tokenizer_config.json", folder);
    bool is_tiktoken = access(json_path, F_OK) != 0 && access(tiktoken_path, F_OK) == 0;
    const char *path = is_tiktoken ? tiktoken_path : json_path;
    Folder contents = {0};
    Status status = read_files(&contents, folder, path, is_tiktoken, config_path, error);
    if (status == STATUS_OK) {
        status = error_wrap(error, use(&contents.description, context, error), "%s", path);
    }
    token_list_free(&contents.description.before);
    token_list_free(&contents.description.after);
    json_decref(contents.root);
    json_decref(contents.config);
    free(contents.spellings);
    free(contents.merges);
    added_list_free(&contents.added);
    free(config_path);
    free(tiktoken_path);
    free(json_path);
    return status;
}
