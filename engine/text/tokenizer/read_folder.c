// Reads tokenizer_config.json, with tokenizer.json or else tiktoken.model, into a description.
#include <stdlib.h>
#include <unistd.h>

#include "config/base/memory.h"
#include "config/base/words.h"
#include "engine/load/model_json.h"
#include "engine/text/tokenizer/fields.h"
#include "engine/text/tokenizer/gguf_schemes.h"
#include "engine/text/tokenizer/read_added.h"
#include "engine/text/tokenizer/read_model.h"
#include "engine/text/tokenizer/read_stages.h"
#include "engine/text/tokenizer/tiktoken.h"

// A description, and all that it borrows.
typedef struct {
    TokenizerDescription description;
    json_t *root;
    json_t *config;
    ModelTables tables;
    AddedList added;
} Folder;

// transformers' classes for BERT's kind of tokenizer take these from the configuration.
static void overrule_bert_normalizer(json_t *normalizer, const json_t *config) {
    static const char *const keys[][2] = {{"do_lower_case", "lowercase"},
                                          {"strip_accents", "strip_accents"},
                                          {"tokenize_chinese_chars", "handle_chinese_chars"}};
    if (!field_is_text(field_get(normalizer, "type"), "BertNormalizer") ||
        words_have("PreTrainedTokenizerFast TokenizersBackend",
                   field_slice(field_get(config, "tokenizer_class")))) {
        return;
    }
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        json_t *value = json_object_get(config, keys[i][0]);
        if (value != NULL) {
            json_object_set(normalizer, keys[i][1], value);
        }
    }
}

// `truncation` and `padding` are left over from training, and transformers too sets them aside.
static Status read_root(Folder *folder, Error *error) {
    json_t *model = NULL;
    TRY(field_require(folder->root, "model", JSON_OBJECT, &model, error));
    Status status = tokenizer_read_model(model, &folder->tables, &folder->description, error);
    TRY(error_wrap(error, status, "model"));
    folder->added.vocabulary = folder->tables.ids;
    if (folder->description.model == SUBWORDS_UNIGRAM) {
        // Its list may hold a spelling twice, and each takes an id.
        folder->added.new_ids =
            (int32_t)(folder->description.spelling_count - json_object_size(folder->tables.ids));
    }
    overrule_bert_normalizer(field_get(folder->root, "normalizer"), folder->config);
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
    folder->added.vocabulary = folder->tables.ids = json_object();
    TRY(tiktoken_read(path, folder->tables.ids, error));
    Status status = tokenizer_read_spellings(&folder->tables, &folder->description, error);
    TRY(error_wrap(error, status, "%s", path));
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
    model_tables_free(&contents.tables);
    added_list_free(&contents.added);
    free(config_path);
    free(tiktoken_path);
    free(json_path);
    return status;
}
