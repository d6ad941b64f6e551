#include "engine/models/sentence_transformers.h"

#include <fnmatch.h>
#include <math.h>
#include <string.h>

#include "config/base/memory.h"
#include "engine/architecture/fields.h"
#include "engine/load/model_json.h"
#include "engine/load/modules.h"
#include "engine/load/safetensors.h"

typedef enum {
    MODULE_TRANSFORMER,
    MODULE_POOLING,
    MODULE_LOGIT_SCORE,
    MODULE_DENSE,
    MODULE_LAYER_NORM,
    MODULE_NORMALIZE,
    MODULE_DROPOUT,
    MODULE_UNKNOWN,
} ModuleKind;

const char *python_class_name(const char *path) {
    const char *dot = strrchr(path, '.');
    return dot != NULL ? dot + 1 : path;
}

// Leaves `*object` NULL if there is no such file.
static Status read_optional(const char *folder, const char *name, json_t **object, Error *error) {
    Status status = model_json_read_in(folder, name, SAFETENSORS_MAX_JSON_BYTES, object, error);
    return status == STATUS_NOT_FOUND ? STATUS_OK : status;
}

// Older files have a switch for each mode.
static const char *find_mode(const json_t *config) {
    static const char *const switches[][2] = {
        {"pooling_mode_cls_token", "cls"},
        {"pooling_mode_mean_tokens", "mean"},
        {"pooling_mode_max_tokens", "max"},
        {"pooling_mode_lasttoken", "lasttoken"},
        {"pooling_mode_mean_sqrt_len_tokens", "mean_sqrt_len_tokens"},
        {"pooling_mode_weightedmean_tokens", "weightedmean"},
    };
    const json_t *named = field_get(config, "pooling_mode");
    if (named != NULL) {
        return json_string_value(json_array_size(named) == 1 ? json_array_get(named, 0) : named);
    }
    const char *mode = "mean";
    int32_t count = 0;
    for (size_t i = 0; i < COUNT_OF(switches); i++) {
        if (json_is_true(field_get(config, switches[i][0]))) {
            mode = switches[i][1];
            count++;
        }
    }
    return count <= 1 ? mode : NULL;
}

static Status read_pooling(const json_t *config, Pooler *pooler, Error *error) {
    static const char *const modes[] = {[POOLING_CLS] = "cls",
                                        [POOLING_MEAN] = "mean",
                                        [POOLING_MAX] = "max",
                                        [POOLING_LAST] = "lasttoken"};
    bool includes_prompt = true;
    TRY(field_boolean(config, "include_prompt", &includes_prompt, error));
    pooler->excludes_prompt = !includes_prompt;
    const char *mode = find_mode(config);
    for (size_t i = 0; i < COUNT_OF(modes) && mode != NULL; i++) {
        if (strcmp(mode, modes[i]) == 0) {
            pooler->type = (PoolingType)i;
            return STATUS_OK;
        }
    }
    return error_set(error, STATUS_UNSUPPORTED,
                     "the pooling mode must be one of cls, mean, max and lasttoken, not %.64s",
                     mode != NULL ? mode : "several");
}

static Status read_activation(const json_t *config, DenseActivation *activation, Error *error) {
    static const char *const names[] = {[DENSE_IDENTITY] = "Identity",
                                        [DENSE_TANH] = "Tanh",
                                        [DENSE_GELU] = "GELU",
                                        [DENSE_RELU] = "ReLU",
                                        [DENSE_SILU] = "SiLU"};
    const char *path = "Tanh";
    TRY(field_string(config, "activation_function", &path, error));
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        if (strcmp(python_class_name(path), names[i]) == 0) {
            *activation = (DenseActivation)i;
            return STATUS_OK;
        }
    }
    return error_set(error, STATUS_UNSUPPORTED,
                     "activation_function must be Identity, Tanh, GELU, ReLU or SiLU, not %.64s",
                     path);
}

// A dummy's numbers are all alike.
static Status read_numbers(const Checkpoint *files, const char *name, int32_t rows, int32_t columns,
                           float **numbers, Error *error) {
    size_t count = (size_t)rows * columns;
    HostTensor tensor = {0};
    if (files->file_count > 0) {
        TRY(checkpoint_tensor(files, name, rows, columns, &tensor, error));
    }
    *numbers = memory_allocate(count, sizeof **numbers);
    if (tensor.data != NULL) {
        format_unpack(tensor.format, tensor.data, count, *numbers);
    }
    for (size_t i = 0; i < count && tensor.data == NULL; i++) {
        (*numbers)[i] = 1 / (float)columns;
    }
    return STATUS_OK;
}

static Status read_dense(const Checkpoint *files, Architecture *architecture, Error *error) {
    HeadShape *head = &architecture->head;
    if (head->module_count == POOLING_MAX_LAYERS) {
        return error_set(error, STATUS_UNSUPPORTED, "a model may have %d Dense modules",
                         POOLING_MAX_LAYERS);
    }
    DenseModule *dense = &head->modules[head->module_count++];
    bool has_bias = true;
    dense->inputs = dense->outputs = architecture->pooler.width;
    TRY(field_count(files->config, "out_features", 1, POOLING_MAX_WIDTH, &dense->outputs, error));
    TRY(field_boolean(files->config, "bias", &has_bias, error));
    TRY(field_off(files->config, "use_residual", error));
    TRY(field_only(files->config, "module_input_name", "sentence_embedding", error));
    TRY(read_activation(files->config, &dense->activation, error));
    architecture->pooler.width = dense->outputs;
    TRY(has_bias ? read_numbers(files, "linear.bias", 1, dense->outputs, &dense->bias, error)
                 : STATUS_OK);
    return read_numbers(files, "linear.weight", dense->outputs, dense->inputs, &dense->weights,
                        error);
}

static Status read_layer_norm(const Checkpoint *files, HeadShape *head, Error *error) {
    if (head->module_count == 0 || head->modules[head->module_count - 1].norm_weight != NULL) {
        return error_set(error, STATUS_UNSUPPORTED, "it must follow a Dense module");
    }
    DenseModule *dense = &head->modules[head->module_count - 1];
    TRY(read_numbers(files, "norm.weight", 1, dense->outputs, &dense->norm_weight, error));
    return read_numbers(files, "norm.bias", 1, dense->outputs, &dense->norm_bias, error);
}

static Status read_logit_score(const json_t *config, Architecture *architecture, Error *error) {
    HeadShape *head = &architecture->head;
    int32_t last = architecture->shape.vocabulary - 1;
    if (field_get(config, "true_token_id") == NULL) {
        return error_set(error, STATUS_INVALID, "true_token_id is missing");
    }
    head->subtracts = field_get(config, "false_token_id") != NULL;
    head->label_token_count = 1 + head->subtracts;
    TRY(field_integer(config, "false_token_id", 0, last, &head->label_tokens[0], error));
    return field_integer(config, "true_token_id", 0, last, &head->label_tokens[head->subtracts],
                         error);
}

static ModuleKind kind_of(const char *type) {
    static const char *const names[] = {
        [MODULE_TRANSFORMER] = "Transformer", [MODULE_POOLING] = "Pooling",
        [MODULE_LOGIT_SCORE] = "LogitScore",  [MODULE_DENSE] = "Dense",
        [MODULE_LAYER_NORM] = "LayerNorm",    [MODULE_NORMALIZE] = "Normalize",
        [MODULE_DROPOUT] = "Dropout",
    };
    bool is_its_own = fnmatch("sentence_transformers.*", type, 0) == 0;
    ModuleKind kind = is_its_own ? MODULE_TRANSFORMER : MODULE_UNKNOWN;
    while (kind < MODULE_UNKNOWN && strcmp(python_class_name(type), names[kind]) != 0) {
        kind++;
    }
    return kind;
}

// The Transformer comes first, then one that makes a vector of its rows, and then those that take
// the vector.
static bool is_in_place(ModuleKind kind, size_t index, const char *path,
                        const SentenceModel *model) {
    if (index == 0 || kind == MODULE_TRANSFORMER) {
        return index == 0 && kind == MODULE_TRANSFORMER && path[0] == '\0';
    }
    bool has_ended = model->normalizes || model->scores;
    bool makes_vector = kind == MODULE_POOLING || kind == MODULE_LOGIT_SCORE;
    return kind == MODULE_DROPOUT || (!has_ended && makes_vector != model->pools);
}

static Status read_files(const Checkpoint *files, ModuleKind kind, Architecture *architecture,
                         SentenceModel *model, Error *error) {
    switch (kind) {
    case MODULE_POOLING:
        model->pools = true;
        return read_pooling(files->config, &architecture->pooler, error);
    case MODULE_LOGIT_SCORE:
        model->scores = true;
        return read_logit_score(files->config, architecture, error);
    case MODULE_DENSE:
        model->scores = field_is_text(field_get(files->config, "module_output_name"), "scores");
        return read_dense(files, architecture, error);
    default:
        return read_layer_norm(files, &architecture->head, error);
    }
}

static Status read_module(const char *folder, const json_t *modules, size_t index,
                          Architecture *architecture, SentenceModel *model, Error *error) {
    const json_t *module = json_array_get(modules, index);
    const char *path = field_slice(field_get(module, "path")).data;
    ModuleKind kind = kind_of(field_slice(field_get(module, "type")).data);
    if (kind == MODULE_UNKNOWN) {
        return error_set(error, STATUS_UNSUPPORTED, "this kind of module is not supported");
    }
    if (!is_in_place(kind, index, path, model)) {
        return error_set(error, STATUS_UNSUPPORTED, "it is not supported in this place%s",
                         index == 0 ? ": the first must be a Transformer with an empty path" : "");
    }
    model->normalizes |= kind == MODULE_NORMALIZE;
    if (kind == MODULE_TRANSFORMER || kind == MODULE_NORMALIZE || kind == MODULE_DROPOUT) {
        return STATUS_OK;
    }
    AUTO_FREE char *own = memory_format("%s/%s", folder, path);
    AUTO(checkpoint_close) Checkpoint files = {0};
    bool has_weights = kind == MODULE_DENSE || kind == MODULE_LAYER_NORM;
    TRY(has_weights && architecture->dummy_recipe == NULL
            ? safetensors_open(own, &files, error)
            : safetensors_open_configuration(own, &files, error));
    return checkpoint_confirm(&files, read_files(&files, kind, architecture, model, error), error);
}

// Newer files leave the longest input to the tokenizer's, where a huge one means "none".
static Status read_transformer(const char *folder, Pooler *pooler, SentenceModel *model,
                               Error *error) {
    json_auto_t *config = NULL;
    json_auto_t *tokenizer = NULL;
    TRY(read_optional(folder, MODULES_TRANSFORMER_FILE, &config, error));
    TRY(read_optional(folder, "tokenizer_config.json", &tokenizer, error));
    double longest = json_number_value(field_get(tokenizer, "model_max_length"));
    model->longest = (int32_t)fmin(fmax(longest, 0), MODEL_MAX_CONTEXT);
    pooler->pairs_by_template = field_get(field_get(config, "modality_config"), "message") != NULL;
    Status status = field_integer(config, "max_seq_length", 1, INT32_MAX, &model->longest, error);
    if (status == STATUS_OK) {
        status = field_boolean(config, "do_lower_case", &pooler->lowers_case, error);
    }
    return error_wrap(error, status, MODULES_TRANSFORMER_FILE);
}

static Status read_prompts(const json_t *whole, Pooler *pooler, Error *error) {
    pooler->prompts = json_object();
    FOR_EACH_MEMBER(name, prompt, field_get(whole, "prompts")) {
        if (!json_is_string(prompt) && !json_is_null(prompt)) {
            return error_set(error, STATUS_INVALID, "prompts: %.64s must be a string", name);
        }
        json_object_set_new(pooler->prompts, name, json_string(field_slice(prompt).data));
    }
    const char *name = NULL;
    TRY(field_string(whole, "default_prompt_name", &name, error));
    pooler->default_prompt =
        name != NULL ? json_string_value(field_get(pooler->prompts, name)) : NULL;
    if (name != NULL && pooler->default_prompt == NULL) {
        return error_set(error, STATUS_INVALID, "default_prompt_name is not among the prompts");
    }
    return field_integer(whole, "truncate_dim", 1, INT32_MAX, &pooler->dimensions, error);
}

Status sentence_transformers_read(const char *folder, Architecture *architecture,
                                  SentenceModel *model, Error *error) {
    json_auto_t *modules = NULL;
    TRY(modules_read(folder, &modules, error));
    if (modules == NULL) {
        return STATUS_OK;
    }
    for (size_t i = 0; i < json_array_size(modules); i++) {
        const char *type = field_slice(field_get(json_array_get(modules, i), "type")).data;
        TRY(error_wrap(error, read_module(folder, modules, i, architecture, model, error),
                       MODULES_FILE ": %.96s", type));
    }
    TRY(read_transformer(folder, &architecture->pooler, model, error));
    TRY(read_optional(folder, MODULES_WHOLE_FILE, &model->whole, error));
    return error_wrap(error, read_prompts(model->whole, &architecture->pooler, error),
                      MODULES_WHOLE_FILE);
}
