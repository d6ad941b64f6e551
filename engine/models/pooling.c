#include "engine/models/pooling.h"

#include <fnmatch.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "config/base/words.h"
#include "engine/architecture/family.h"
#include "engine/architecture/fields.h"
#include "engine/models/gguf_config.h"
#include "engine/models/sentence_transformers.h"
#include "engine/text/tokenizer/tokenizer.h"

static const char *const TYPE_NAMES[] = {
    [POOLING_CLS] = "CLS", [POOLING_MEAN] = "MEAN", [POOLING_MAX] = "MAX", [POOLING_LAST] = "LAST"};

static const char *class_of(const json_t *config) {
    return field_slice(json_array_get(field_get(config, "architectures"), 0)).data;
}

static bool has_class(const json_t *config, const char *pattern) {
    return fnmatch(pattern, class_of(config), FNM_EXTMATCH) == 0;
}

// llama.cpp's converter notes what a Pooling module does.
static void read_gguf(const json_t *metadata, Pooler *pooler, SentenceModel *model) {
    static const PoolingType types[] = {POOLING_MEAN, POOLING_CLS, POOLING_LAST};
    json_int_t type = json_integer_value(gguf_config_get(metadata, "pooling_type"));
    if (type >= 1 && type <= (json_int_t)COUNT_OF(types)) {
        model->pools = model->normalizes = true;
        pooler->type = types[type - 1];
    }
}

static Status choose_task(const json_t *config, const Settings *settings,
                          const SentenceModel *model, Architecture *architecture, Error *error) {
    PoolerTask *task = &architecture->pooler.task;
    bool is_classifier = has_class(config, "*ForSequenceClassification") ||
                         field_get(config, "classifier_from_token") != NULL;
    bool classifies = model->scores || (is_classifier && !model->pools);
    if (settings->convert != CONVERT_AUTO) {
        *task = settings->convert == CONVERT_EMBED ? POOLER_EMBED : POOLER_CLASSIFY;
    } else if (classifies) {
        *task = POOLER_CLASSIFY;
    } else if (model->pools || architecture->family->is_encoder ||
               settings->runner == RUNNER_POOLING) {
        *task = POOLER_EMBED;
        if (!model->pools && has_class(config, "*For@(TokenClassification|QuestionAnswering)")) {
            return error_set(error, STATUS_UNSUPPORTED,
                             "%.96s has a result for each token, which is not supported; "
                             "--convert embed serves its embeddings",
                             class_of(config));
        }
    }
    if ((model->pools || model->scores) && (*task == POOLER_CLASSIFY) != model->scores) {
        return error_set(error, STATUS_INVALID, "--convert: the model's modules give %s",
                         model->scores ? "scores" : "embeddings");
    }
    return STATUS_OK;
}

static Status find_label_tokens(const json_t *spellings, const Tokenizer *tokenizer,
                                Architecture *architecture, Error *error) {
    HeadShape *head = &architecture->head;
    for (int32_t i = 0; i < head->label_token_count; i++) {
        Slice spelling = field_slice(json_array_get(spellings, i));
        int32_t token = head->label_tokens[i] = tokenizer_find(tokenizer, spelling);
        if (token < 0 || token >= architecture->shape.vocabulary) {
            return error_set(error, STATUS_INVALID,
                             "classifier_from_token: \"%.64s\" is not one of the model's tokens",
                             spelling.data);
        }
    }
    return STATUS_OK;
}

// vLLM's way to make a classifier of a decoder.
static Status read_label_tokens(const char *path, const json_t *config, Architecture *architecture,
                                Error *error) {
    HeadShape *head = &architecture->head;
    const json_t *spellings = field_get(config, "classifier_from_token");
    size_t count = json_array_size(spellings);
    head->subtracts = !field_is_text(field_get(config, "method"), "no_post_processing");
    TRY(head->subtracts ? field_only(config, "method", "from_2_way_softmax", error) : STATUS_OK);
    if (head->subtracts ? count != 2 : count < 1 || count > HEAD_MAX_LABEL_TOKENS) {
        return error_set(error, STATUS_INVALID,
                         "classifier_from_token must list the tokens for false and for true, or "
                         "up to %d under the method no_post_processing",
                         HEAD_MAX_LABEL_TOKENS);
    }
    head->label_token_count = (int32_t)count;
    Tokenizer *tokenizer = NULL;
    TRY(tokenizer_load(path, &tokenizer, error));
    Status status = find_label_tokens(spellings, tokenizer, architecture, error);
    tokenizer_free(tokenizer);
    return status;
}

static Status count_labels(const json_t *config, Architecture *architecture, Error *error) {
    HeadShape *head = &architecture->head;
    int32_t *width = &architecture->pooler.width;
    if (head->label_token_count > 0) {
        *width = head->subtracts ? 1 : head->label_token_count;
        return architecture->family->is_encoder || architecture->logit_cap != 0
                   ? error_set(error, STATUS_UNSUPPORTED, "a %s model cannot score by its tokens",
                               architecture->shape.family)
                   : STATUS_OK;
    }
    if (head->module_count > 0) {
        return STATUS_OK;
    }
    if (tensors_find(architecture->family->tensors, ROLE_CLASSIFIER) == NULL) {
        return error_set(error, STATUS_UNSUPPORTED, "a %s model has no classifier",
                         architecture->shape.family);
    }
    head->has_classifier = true;
    if (architecture->family->is_encoder) {
        architecture->pooler.type = head->classifier_pooling;
    }
    size_t named = json_object_size(field_get(config, "id2label"));
    *width = named > 0 ? (int32_t)MIN(named, INT32_MAX) : 2;
    return field_count(named > 0 ? NULL : config, "num_labels", 1, POOLING_MAX_WIDTH, width, error);
}

static json_t *name_labels(const json_t *config, int32_t count) {
    const json_t *names = field_get(config, "id2label");
    json_t *labels = json_array();
    for (int32_t i = 0; i < count; i++) {
        AUTO_FREE char *id = memory_format("%d", i);
        json_t *name = field_get(names, id);
        bool is_named = json_is_string(name) && json_object_size(names) == (size_t)count;
        json_array_append_new(labels, is_named ? json_incref(name) : json_sprintf("LABEL_%d", i));
    }
    return labels;
}

// The kind of problem that it was trained on decides, and otherwise what a CrossEncoder would
// apply.
static Status choose_activation(const json_t *config, const json_t *whole, Pooler *pooler,
                                Error *error) {
    const json_t *problem = field_get(config, "problem_type");
    const char *path = "Softmax";
    if (problem == NULL) {
        TRY(field_string(config, "sbert_ce_default_activation_function", &path, error));
        TRY(field_string(field_get(config, "sentence_transformers"), "activation_fn", &path,
                         error));
        TRY(field_string(whole, "activation_fn", &path, error));
    }
    const char *name = field_is_text(problem, "regression") ? "Identity"
                       : field_is_text(problem, "multi_label_classification")
                           ? "Sigmoid"
                           : python_class_name(path);
    if (!words_have("Identity Sigmoid Softmax", slice_of(name))) {
        return error_set(error, STATUS_UNSUPPORTED,
                         "the scores' activation must be Identity, Sigmoid or Softmax, not %.64s",
                         path);
    }
    pooler->activation = strcmp(name, "Identity") == 0                        ? POOLER_IDENTITY
                         : strcmp(name, "Sigmoid") == 0 || pooler->width == 1 ? POOLER_SIGMOID
                                                                              : POOLER_SOFTMAX;
    return STATUS_OK;
}

static Status read_classifier(const char *path, const json_t *config, const SentenceModel *model,
                              Architecture *architecture, Error *error) {
    Pooler *pooler = &architecture->pooler;
    if (!model->pools && field_get(config, "classifier_from_token") != NULL) {
        TRY(read_label_tokens(path, config, architecture, error));
    }
    TRY(count_labels(config, architecture, error));
    if (architecture->head.label_token_count > 0 && !pooler->pairs_by_template) {
        pooler->pair_template = architecture->family->pair_template;
        pooler->pairs_by_template = pooler->pair_template != NULL;
    }
    pooler->labels = name_labels(config, pooler->width);
    pooler->uses_activation = true;
    return choose_activation(config, model->whole, pooler, error);
}

static Status read_embedder(const json_t *config, const SentenceModel *model, Pooler *pooler,
                            Error *error) {
    pooler->activation = POOLER_NORMALIZE;
    pooler->uses_activation = model->normalizes || !model->pools;
    pooler->dimensions = MIN(pooler->dimensions, pooler->width);
    json_t *sizes = field_get(config, "matryoshka_dimensions");
    bool is_valid = sizes == NULL || json_array_size(sizes) > 0;
    for (size_t i = 0; i < json_array_size(sizes); i++) {
        is_valid = is_valid && json_integer_value(json_array_get(sizes, i)) > 0;
    }
    pooler->matryoshka_dimensions = json_incref(sizes);
    return is_valid ? STATUS_OK
                    : error_set(error, STATUS_INVALID,
                                "matryoshka_dimensions must list positive integers");
}

static Status override_type(const json_t *overrides, Pooler *pooler, Error *error) {
    const char *key = field_either(overrides, "seq_pooling_type", "pooling_type");
    const char *name = TYPE_NAMES[pooler->type];
    TRY(field_string(overrides, key, &name, error));
    for (size_t i = 0; i < COUNT_OF(TYPE_NAMES); i++) {
        if (strcasecmp(name, TYPE_NAMES[i]) == 0) {
            pooler->type = (PoolingType)i;
            return STATUS_OK;
        }
    }
    return error_set(error, STATUS_UNSUPPORTED, "%s must be CLS, MEAN, MAX or LAST, not %.64s", key,
                     name);
}

static Status override_calibration(const json_t *overrides, Pooler *pooler, Error *error) {
    const json_t *mean = field_get(overrides, "logit_mean");
    if (mean != NULL && !json_is_number(mean)) {
        return error_set(error, STATUS_INVALID, "logit_mean must be a number");
    }
    pooler->logit_mean = json_number_value(mean);
    pooler->logit_sigma = 1;
    return field_positive(overrides, "logit_sigma", &pooler->logit_sigma, error);
}

static Status override(const json_t *overrides, Pooler *pooler, Error *error) {
    bool embeds = pooler->task == POOLER_EMBED;
    FOR_EACH_MEMBER(name, value, overrides) {
        bool is_known =
            words_have("task pooling_type seq_pooling_type use_activation", slice_of(name)) ||
            words_have(embeds ? "dimensions normalize" : "logit_mean logit_sigma activation",
                       slice_of(name));
        if (!is_known && !json_is_null(value) && !json_is_false(value)) {
            return error_set(error, STATUS_UNSUPPORTED, "%.64s is not supported in a model that %s",
                             name, embeds ? "embeds" : "classifies");
        }
    }
    TRY(field_only(overrides, "task", embeds ? "embed" : "classify", error));
    TRY(override_type(overrides, pooler, error));
    const char *key =
        field_either(overrides, "use_activation", embeds ? "normalize" : "activation");
    TRY(field_boolean(overrides, key, &pooler->uses_activation, error));
    TRY(field_integer(overrides, "dimensions", 1, pooler->width, &pooler->dimensions, error));
    return override_calibration(overrides, pooler, error);
}

static Status fit_context(const Settings *settings, const SentenceModel *model,
                          Architecture *architecture, Error *error) {
    ModelShape *shape = &architecture->shape;
    if (architecture->family->is_encoder && settings->max_model_len > shape->context) {
        return error_set(error, STATUS_INVALID,
                         "--max-model-len is %d, but the encoder has %d positions",
                         settings->max_model_len, shape->context);
    }
    if (settings->max_model_len == 0 && model->longest > 0) {
        shape->context = MIN(shape->context, model->longest);
    }
    return STATUS_OK;
}

static Status read_pooler(const char *path, const Checkpoint *checkpoint, const Settings *settings,
                          SentenceModel *model, Architecture *architecture, Error *error) {
    Pooler *pooler = &architecture->pooler;
    pooler->type = architecture->family->is_encoder ? POOLING_CLS : POOLING_LAST;
    pooler->width = architecture->shape.hidden;
    if (checkpoint->metadata != NULL) {
        read_gguf(checkpoint->metadata, pooler, model);
    } else {
        TRY(sentence_transformers_read(path, architecture, model, error));
    }
    TRY(choose_task(checkpoint->config, settings, model, architecture, error));
    if (pooler->task == POOLER_NONE) {
        return STATUS_OK;
    }
    TRY(field_count(NULL, "a pooling model's hidden_size", 1, POOLING_MAX_WIDTH,
                    &architecture->shape.hidden, error));
    if (pooler->task == POOLER_EMBED && pooler->pairs_by_template &&
        settings->convert == CONVERT_AUTO) {
        return error_set(error, STATUS_UNSUPPORTED,
                         "the model embeds a text inside its chat template, which is not "
                         "supported; with --convert embed, clients may send the text so");
    }
    TRY(pooler->task == POOLER_EMBED
            ? read_embedder(checkpoint->config, model, pooler, error)
            : read_classifier(path, checkpoint->config, model, architecture, error));
    TRY(error_wrap(error, override(settings->pooler_config, pooler, error), "--pooler-config"));
    return fit_context(settings, model, architecture, error);
}

Status pooling_read(const char *path, const Checkpoint *checkpoint, const Settings *settings,
                    Architecture *architecture, Error *error) {
    bool generates = settings->runner == RUNNER_GENERATE;
    if (generates && architecture->family->is_encoder) {
        return error_set(error, STATUS_UNSUPPORTED,
                         "a %s model only pools: it cannot generate, nor be written as GGUF",
                         architecture->shape.family);
    }
    if (generates && settings->convert != CONVERT_AUTO) {
        return error_set(error, STATUS_INVALID, "--convert needs --runner pooling");
    }
    SentenceModel model = {0};
    Status status = generates
                        ? STATUS_OK
                        : read_pooler(path, checkpoint, settings, &model, architecture, error);
    json_decref(model.whole);
    if (status == STATUS_OK && architecture->pooler.task == POOLER_NONE &&
        json_object_size(settings->pooler_config) > 0) {
        return error_set(error, STATUS_INVALID,
                         "--pooler-config: the model generates, unless it has --runner pooling");
    }
    return status;
}

void pooling_free(Architecture *architecture) {
    for (int32_t i = 0; i < architecture->head.module_count; i++) {
        DenseModule *module = &architecture->head.modules[i];
        free(module->weights);
        free(module->bias);
        free(module->norm_weight);
        free(module->norm_bias);
    }
    json_decref(architecture->pooler.labels);
    json_decref(architecture->pooler.matryoshka_dimensions);
    json_decref(architecture->pooler.prompts);
}

void pooling_describe(const Pooler *pooler, Bytes *text) {
    static const char *const activations[] = {[POOLER_IDENTITY] = "",
                                              [POOLER_NORMALIZE] = ", normalised",
                                              [POOLER_SIGMOID] = ", through a sigmoid",
                                              [POOLER_SOFTMAX] = ", through a softmax"};
    bytes_format(text, "%s, to ", TYPE_NAMES[pooler->type]);
    if (pooler->task == POOLER_EMBED) {
        bytes_format(text, "an embedding of %d dimensions",
                     pooler->dimensions > 0 ? pooler->dimensions : pooler->width);
    } else if (pooler->width == 1) {
        bytes_format(text, "a score");
    } else {
        bytes_format(text, "%d labels", pooler->width);
    }
    bytes_format(text, "%s", pooler->uses_activation ? activations[pooler->activation] : "");
}
