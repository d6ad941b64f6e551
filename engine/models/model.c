#include "engine/models/model.h"

#include <stdlib.h>
#include <string.h>

#include "config/base/memory.h"
#include "engine/architecture/quant_recipe.h"
#include "engine/load/gguf/gguf.h"
#include "engine/load/gguf/sampling.h"
#include "engine/load/safetensors.h"
#include "engine/models/config.h"
#include "engine/models/gguf_config.h"
#include "engine/models/overrides.h"
#include "engine/models/pooling.h"

// A layer that shares KV may have been saved with matrices and a norm for keys and values.
static void pass_over_shared_kv(const Architecture *architecture, json_t *used) {
    static const TensorRole roles[] = {ROLE_KEY, ROLE_VALUE, ROLE_KEY_NORM};
    int32_t layers = architecture->shape.layers;
    for (int32_t layer = layers - architecture->shape.shared_kv_layers; layer < layers; layer++) {
        for (size_t i = 0; i < COUNT_OF(roles); i++) {
            const TensorSpec *spec = tensors_find(architecture->family->tensors, roles[i]);
            json_object_set_new(used, loader_gguf_name(spec, layer, "weight").text, json_true());
        }
    }
}

static bool is_of_mtp_head(const Model *model, const char *name) {
    const json_t *count = gguf_config_get(model->checkpoint.metadata, "block_count");
    long layer = strncmp(name, "blk.", 4) == 0 ? strtol(name + 4, NULL, 10) : 0;
    return layer >= model->architecture.shape.layers && layer < json_integer_value(count);
}

// A GGUF file holds only what its model computes with, and its tensors are all that says which
// parts the model has. So one that is left over is a part that the forward pass would leave out.
static Status check_all_used(const Model *model, Error *error) {
    json_t *used = json_pack("{s:b}", GGUF_ROPE_DIVISORS, true);
    if (rope_has_type(&model->architecture.rope, "longrope")) {
        json_object_update_new(
            used, json_pack("{s:b, s:b}", GGUF_SHORT_DIVISORS, true, GGUF_LONG_DIVISORS, true));
    }
    if (model->architecture.pooler.task != POOLER_NONE) {
        json_object_set_new(used, "output.weight", json_true());
    }
    pass_over_shared_kv(&model->architecture, used);
    for (size_t i = 0; i < model->tensors.count; i++) {
        json_object_set_new(used, model->tensors.items[i].host.name, json_true());
    }
    Status status = STATUS_OK;
    for (size_t i = 0; i < model->checkpoint.tensor_count && status == STATUS_OK; i++) {
        const char *name = model->checkpoint.tensors[i].host.name;
        if (json_object_get(used, name) == NULL && !is_of_mtp_head(model, name)) {
            status = error_set(error, STATUS_UNSUPPORTED,
                               "tensor %s has no place in a %s model of %d layers", name,
                               model->architecture.shape.family, model->architecture.shape.layers);
        }
    }
    json_decref(used);
    return status;
}

static Status open_gguf(const char *path, Checkpoint *checkpoint, Error *error) {
    TRY(gguf_open(path, checkpoint, error));
    checkpoint->generation_config = gguf_sampling_read(checkpoint->metadata);
    return error_wrap(error, gguf_config_read(checkpoint, error), "%s", path);
}

static Status open_files(const char *path, const QuantRecipe *dummy_recipe,
                         const Settings *settings, Model *model, Error *error) {
    Checkpoint *checkpoint = &model->checkpoint;
    Architecture *architecture = &model->architecture;
    bool is_gguf = gguf_is_file(path);
    bool is_dummy = dummy_recipe != NULL;
    TRY(is_gguf    ? open_gguf(path, checkpoint, error)
        : is_dummy ? safetensors_open_configuration(path, checkpoint, error)
                   : safetensors_open(path, checkpoint, error));
    overrides_apply(checkpoint->config, settings->hf_overrides);
    model->generation_config = json_incref(checkpoint->generation_config);
    TRY(architecture_read(checkpoint, architecture, error));
    architecture->dummy_recipe = dummy_recipe;
    TRY(pooling_read(path, checkpoint, settings, architecture, error));
    TRY(weights_check(checkpoint, architecture, &model->tensors, error));
    return is_gguf && !is_dummy ? check_all_used(model, error) : STATUS_OK;
}

Status model_open_with(const char *path, const char *dummy_type, const Settings *settings,
                       Model **model, Error *error) {
    const QuantRecipe *dummy_recipe = NULL;
    if (dummy_type != NULL) {
        TRY(error_wrap(error, quant_recipe_find(dummy_type, &dummy_recipe, error),
                       "--quantization"));
    }
    Model *opened = memory_allocate(1, sizeof *opened);
    Status status = open_files(path, dummy_recipe, settings, opened, error);
    status = checkpoint_confirm(&opened->checkpoint, status, error);
    if (status != STATUS_OK) {
        model_free(opened);
        return status;
    }
    *model = opened;
    return STATUS_OK;
}

Status model_open(const char *path, Model **model, Error *error) {
    return model_open_with(path, NULL, &(Settings){0}, model, error);
}

void model_close_files(Model *model) {
    checkpoint_close(&model->checkpoint);
    free(model->tensors.items);
    model->tensors = (UsedTensors){0};
}

void model_free(Model *model) {
    if (model != NULL) {
        model_close_files(model);
        pooling_free(&model->architecture);
        json_decref(model->generation_config);
        free(model);
    }
}

Status model_choose_fp8(Model *model, Error *error) {
    return weights_choose_fp8(&model->tensors, &model->architecture, error);
}

Status model_load(Model *model, Instance *instance, Weights *weights, Error *error) {
    Status status =
        weights_load(&model->checkpoint, &model->architecture, instance, weights, error);
    TRY(checkpoint_confirm(&model->checkpoint, status, error));
    if (!model->keeps_files &&
        weights->first_layer + weights->layer_count == model->architecture.shape.layers) {
        model_close_files(model);
    }
    return STATUS_OK;
}
