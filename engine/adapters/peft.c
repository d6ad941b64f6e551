#include "engine/adapters/peft.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <fnmatch.h>
#include <math.h>
#include <pcre2.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "config/base/field.h"
#include "config/base/numbers.h"
#include "engine/load/model_json.h"
#include "engine/load/safetensors.h"

#define WRAPPER "base_model.model."

enum {
    MAX_CONFIG_BYTES = 4 << 20,
    MAX_NAME_BYTES = 512,
    DEFAULT_VALUE = 8,   // Of `r`, and of `lora_alpha`.
    MATCH_LIMIT = 10000, // Of PCRE2's steps, for one pattern and one name.
};

// Each is refused unless it is null, false or empty.
static const struct {
    const char *key;
    const char *what;
} VARIANTS[] = {
    {"use_dora", "DoRA"},
    {"modules_to_save", "replacing whole modules"},
    {"trainable_token_indices", "training tokens' embeddings"},
    {"lora_bias", "a bias on B"},
    {"alora_invocation_tokens", "activated LoRA"},
    {"layer_replication", "repeating layers"},
    {"use_qalora", "QA-LoRA"},
    {"use_bdlora", "block-diagonal LoRA"},
    {"arrow_config", "Arrow"},
    {"kasa_config", "KaSA"},
    {"monteclora_config", "MonteCLoRA"},
};

// Values of init_lora_weights under which the adapter was trained on other weights than the base's.
static const char *const BASE_CHANGERS[] = {"pissa*", "olora", "corda*",
                                            "astra*", "loftq", "lora_ga"};

// The first that matches a tensor which is no A or B says why it is refused.
static const struct {
    const char *pattern;
    const char *cause;
} STRAY_TENSORS[] = {
    {"*.lora_embedding_?", "LoRA on an embedding is not supported"},
    {"*.lora_magnitude_vector*", "DoRA is not supported"},
    {"*.bias", "a trained bias is not supported: `bias` must be \"none\""},
    {"*", "only lora_A.weight and lora_B.weight are supported"},
};

typedef struct {
    pcre2_code *code;
    double value;
} PeftPattern;

// A number that may differ from module to module.
struct PeftPatterns {
    const char *key;
    double otherwise;
    ARRAY_OF(PeftPattern) patterns;
};

static bool is_set(const json_t *value) {
    return value != NULL && !json_is_false(value) &&
           !(json_is_array(value) && json_array_size(value) == 0) &&
           !(json_is_object(value) && json_object_size(value) == 0);
}

static Status check_variant(const json_t *config, Error *error) {
    const char *type = "missing";
    TRY(field_string(config, "peft_type", &type, error));
    if (strcasecmp(type, "LORA") != 0) {
        return error_set(error, STATUS_UNSUPPORTED, "peft_type is %s, and only LORA is supported",
                         type);
    }
    for (size_t i = 0; i < COUNT_OF(VARIANTS); i++) {
        if (is_set(field_get(config, VARIANTS[i].key))) {
            return error_set(error, STATUS_UNSUPPORTED, "%s: %s is not supported", VARIANTS[i].key,
                             VARIANTS[i].what);
        }
    }
    const char *start = json_string_value(field_get(config, "init_lora_weights"));
    for (size_t i = 0; start != NULL && i < COUNT_OF(BASE_CHANGERS); i++) {
        if (fnmatch(BASE_CHANGERS[i], start, FNM_CASEFOLD) == 0) {
            return error_set(error, STATUS_UNSUPPORTED,
                             "init_lora_weights is %s, which changes the base's weights: convert "
                             "the adapter to plain LoRA with PEFT",
                             start);
        }
    }
    return STATUS_OK;
}

static Status read_number(const json_t *value, const char *key, double *number, Error *error) {
    *number = value != NULL ? json_number_value(value) : DEFAULT_VALUE;
    return value == NULL || json_is_number(value)
               ? STATUS_OK
               : error_set(error, STATUS_INVALID, "%s must be a number", key);
}

static Status add_pattern(PeftPatterns *own, const char *source, const json_t *value,
                          Error *error) {
    PeftPattern pattern;
    TRY(read_number(value, source, &pattern.value, error));
    AUTO_FREE char *whole = memory_format("(*LIMIT_MATCH=%d)(.*\\.)?(%s)$", MATCH_LIMIT, source);
    int cause = 0;
    PCRE2_SIZE place = 0;
    pattern.code = pcre2_compile((PCRE2_SPTR)whole, PCRE2_ZERO_TERMINATED, PCRE2_ANCHORED, &cause,
                                 &place, NULL);
    if (pattern.code == NULL) {
        return error_set(error, STATUS_INVALID, "%s is no regular expression", source);
    }
    ARRAY_APPEND(&own->patterns, pattern);
    return STATUS_OK;
}

static Status read_patterns(const json_t *config, const char *usual, const char *key,
                            PeftPatterns **patterns, Error *error) {
    PeftPatterns *own = *patterns = memory_allocate(1, sizeof *own);
    own->key = key;
    TRY(read_number(field_get(config, usual), usual, &own->otherwise, error));
    const json_t *object = field_get(config, key);
    if (object != NULL &&
        (!json_is_object(object) || json_object_size(object) > PEFT_MAX_PATTERNS)) {
        return error_set(error, STATUS_INVALID, "%s must be an object of at most %d patterns", key,
                         PEFT_MAX_PATTERNS);
    }
    FOR_EACH_MEMBER(source, value, object) {
        TRY(error_wrap(error, add_pattern(own, source, value, error), "%s", key));
    }
    return STATUS_OK;
}

static void free_patterns(PeftPatterns *own) {
    if (own != NULL) {
        for (size_t i = 0; i < own->patterns.count; i++) {
            pcre2_code_free(own->patterns.items[i].code);
        }
        free(own->patterns.items);
        free(own);
    }
}

// The first pattern that matches gives it.
static Status value_for(const PeftPatterns *own, const char *name, double *value, Error *error) {
    pcre2_match_data *match = pcre2_match_data_create(1, NULL);
    INVARIANT(match != NULL);
    int result = PCRE2_ERROR_NOMATCH;
    *value = own->otherwise;
    for (size_t i = 0; i < own->patterns.count && result == PCRE2_ERROR_NOMATCH; i++) {
        const PeftPattern *pattern = &own->patterns.items[i];
        result = pcre2_match(pattern->code, (PCRE2_SPTR)name, strlen(name), 0, 0, match, NULL);
        *value = result >= 0 ? pattern->value : *value;
    }
    pcre2_match_data_free(match);
    return result >= PCRE2_ERROR_NOMATCH
               ? STATUS_OK
               : error_set(error, STATUS_TOO_LARGE, "%s has a pattern that is too costly to match",
                           own->key);
}

static Status read_fields(Peft *peft, Error *error) {
    const json_t *config = peft->checkpoint.config;
    TRY(check_variant(config, error));
    TRY(field_boolean(config, "use_rslora", &peft->uses_rslora, error));
    TRY(read_patterns(config, "r", "rank_pattern", &peft->ranks, error));
    return read_patterns(config, "lora_alpha", "alpha_pattern", &peft->alphas, error);
}

static Status read_config(const char *folder, Peft *peft, Error *error) {
    TRY(model_json_read_in(folder, ADAPTER_CONFIG_FILE, MAX_CONFIG_BYTES, &peft->checkpoint.config,
                           error));
    return error_wrap(error, read_fields(peft, error), ADAPTER_CONFIG_FILE);
}

const char *peft_short_name(const char *name) {
    static const char *const holders[] = {"base_model.", "model.", "language_model.", "text_model.",
                                          "backbone.",   "bert.",  "roberta."};
    for (size_t i = 0; i < COUNT_OF(holders); i++) {
        while (slice_starts_with(slice_of(name), slice_of(holders[i]))) {
            name += strlen(holders[i]);
            i = 0;
        }
    }
    return name;
}

PeftModule *peft_find(const Peft *peft, const char *short_name) {
    const json_t *place = json_object_get(peft->places, short_name);
    return place != NULL ? &peft->modules.items[json_integer_value(place)] : NULL;
}

static Status find_factor(const Peft *peft, const char *stem, char letter, HostTensor *tensor,
                          Error *error) {
    AUTO_FREE char *name = memory_format("%s.lora_%c.weight", stem, letter);
    TRY(checkpoint_find(&peft->checkpoint, name, tensor, error));
    if (tensor->format == FORMAT_FP8) {
        return error_set(error, STATUS_UNSUPPORTED, "tensor %s: an adapter cannot be in FP8", name);
    }
    return STATUS_OK;
}

// `name` is that of either of its tensors.
static Status add_module(Peft *peft, const char *name, Error *error) {
    AUTO_FREE char *stem =
        memory_format("%.*s", (int)(strlen(name) - strlen(".lora_A.weight")), name);
    PeftModule module = {0};
    TRY(find_factor(peft, stem, 'A', &module.a, error));
    TRY(find_factor(peft, stem, 'B', &module.b, error));
    if (name != module.a.name) {
        return STATUS_OK;
    }
    if (peft_find(peft, peft_short_name(stem)) != NULL) {
        return error_set(error, STATUS_INVALID, "%s is adapted twice", peft_short_name(stem));
    }
    json_object_set_new(peft->places, peft_short_name(stem),
                        json_integer((json_int_t)peft->modules.count));
    bool is_wrapped = slice_starts_with(slice_of(stem), slice_of(WRAPPER));
    module.name = memory_format("%s", stem + (is_wrapped ? strlen(WRAPPER) : 0));
    ARRAY_APPEND(&peft->modules, module);
    return STATUS_OK;
}

static Status read_tensor(Peft *peft, const char *name, Error *error) {
    if (strlen(name) > MAX_NAME_BYTES) {
        return error_set(error, STATUS_TOO_LARGE, "a tensor's name has over %d bytes",
                         MAX_NAME_BYTES);
    }
    if (fnmatch("*.lora_[AB].weight", name, 0) == 0) {
        return add_module(peft, name, error);
    }
    if (fnmatch("*.weight", name, 0) == 0 && strstr(name, "lora_") == NULL) {
        const char *stem = peft_short_name(name);
        const char *end = strstr(stem, ".base_layer.");
        end = end != NULL ? end : strrchr(name, '.');
        json_object_setn_new(peft->copies, stem, MAX(end - stem, 0), json_string(name));
        return STATUS_OK;
    }
    size_t stray = 0;
    while (fnmatch(STRAY_TENSORS[stray].pattern, name, 0) != 0) {
        stray++;
    }
    return error_set(error, STATUS_UNSUPPORTED, "tensor %s: %s", name, STRAY_TENSORS[stray].cause);
}

Status peft_open(const char *folder, Peft *peft, Error *error) {
    TRY(read_config(folder, peft, error));
    Status status = safetensors_open_file(folder, ADAPTER_FILE, &peft->checkpoint, error);
    AUTO_FREE char *pickle = memory_format("%s/adapter_model.bin", folder);
    if (status == STATUS_NOT_FOUND && access(pickle, F_OK) == 0) {
        return error_set(error, STATUS_UNSUPPORTED,
                         "adapter_model.bin is a pickle: save the adapter as safetensors");
    }
    TRY(status);
    peft->places = json_object();
    peft->copies = json_object();
    for (size_t i = 0; i < peft->checkpoint.tensor_count; i++) {
        TRY(read_tensor(peft, peft->checkpoint.tensors[i].host.name, error));
    }
    return STATUS_OK;
}

void peft_close(Peft *peft) {
    for (size_t i = 0; i < peft->modules.count; i++) {
        free(peft->modules.items[i].name);
    }
    free(peft->modules.items);
    json_decref(peft->places);
    json_decref(peft->copies);
    free_patterns(peft->ranks);
    free_patterns(peft->alphas);
    checkpoint_close(&peft->checkpoint);
}

Status peft_check_folder(const char *folder, Error *error) {
    AUTO(peft_close) Peft peft = {0};
    return read_config(folder, &peft, error);
}

// What PEFT matches its patterns with: the name of a parameter that was a target itself, as a
// router's is, and else that of the module. The caller frees it.
static char *pattern_subject(const Peft *peft, const PeftModule *module) {
    AUTO_FREE char *dotted = memory_format(".%s.weight", module->name);
    const char *end = dotted + strlen(dotted);
    const json_t *targets = field_get(peft->checkpoint.config, "target_parameters");
    for (size_t i = 0; i < json_array_size(targets); i++) {
        Slice target = field_slice(json_array_get(targets, i));
        if (target.length < (size_t)(end - dotted) && (end - target.length)[-1] == '.' &&
            slice_equal(slice_of(end - target.length), target)) {
            return memory_format("%s", dotted + 1);
        }
    }
    return memory_format("%s", module->name);
}

Status peft_take(const Peft *peft, PeftModule *module, Error *error) {
    if (module->is_taken) {
        return STATUS_OK;
    }
    double rank = 0;
    double alpha = 0;
    AUTO_FREE char *subject = pattern_subject(peft, module);
    TRY(value_for(peft->ranks, subject, &rank, error));
    TRY(value_for(peft->alphas, subject, &alpha, error));
    if (rank != module->a.rows || rank != module->b.columns || rank < 1) {
        return error_set(error, STATUS_INVALID,
                         "A has a rank of %d and B of %d, but " ADAPTER_CONFIG_FILE " says %g",
                         module->a.rows, module->b.columns, rank);
    }
    module->scale = (float)(alpha / (peft->uses_rslora ? sqrt(rank) : rank));
    module->is_taken = true;
    return STATUS_OK;
}
