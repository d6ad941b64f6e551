#include "engine/spec_decode/draft.h"

#include <stdlib.h>

#include "engine/architecture/quant_recipe.h"
#include "engine/load/hub/cache.h"
#include "engine/load/hub/hub.h"
#include "engine/load/safetensors.h"
#include "engine/models/registry.h"
#include "engine/spec_decode/heads.h"

static const Checkpoint *files_of(const DraftModel *draft) {
    return &(draft->method == SPECULATION_MTP ? draft->target : draft->model)->checkpoint;
}

// With no instance, it lists the tensors in `used`.
static Status run_head_pass(DraftModel *draft, Instance *instance, UsedTensors *used,
                            Weights *weights, Error *error) {
    const Architecture *architecture = &draft->model->architecture;
    WeightLoader loader = weights_loader(files_of(draft), architecture, error);
    loader.instance = instance;
    loader.used = used;
    loader.sizes[DIM_PAIR] = 2 * architecture->shape.hidden;
    weights->layers = memory_allocate(draft->layer_count, sizeof *weights->layers);
    Status status = loader_rope(&loader, &architecture->rope, &weights->rope);
    if (status == STATUS_OK) {
        status =
            (draft->method == SPECULATION_MTP ? mtp_pass : eagle3_pass)(draft, &loader, weights);
    }
    weights->needs = loader.needs;
    loader_free(&loader);
    return checkpoint_confirm(files_of(draft), status, error);
}

static Status check_head(DraftModel *draft, Error *error) {
    UsedTensors used = {0};
    Weights weights = {0};
    Status status = run_head_pass(draft, NULL, &used, &weights, error);
    const ModelShape *shape = model_shape(draft->model);
    draft->active_bytes =
        draft->method == SPECULATION_MTP ? draft->target->architecture.head_bytes : 0;
    for (const UsedTensor *item = used.items; item < used.items + used.count; item++) {
        size_t bytes =
            format_bytes(item->host.format, (size_t)item->host.rows * item->host.columns);
        draft->weight_bytes += bytes;
        draft->active_bytes += item->spec->role == ROLE_EMBEDDING ? 0
                               : role_is_expert(item->spec->role)
                                   ? bytes * shape->experts_per_token / shape->experts
                                   : bytes;
    }
    free(used.items);
    free(weights.layers);
    return status;
}

// Its layers run in the target's instance, whose limits have one geometry of state and of experts.
static Status check_layers(const ModelShape *shape, Error *error) {
    int32_t attending = shape->mixer_layers[MIXER_ATTENTION] + shape->mixer_layers[MIXER_MLA];
    const char *part = attending < shape->layers  ? "layers without attention"
                       : shape->expert_layers > 0 ? "experts"
                       : shape->shared_kv_layers + shape->layer_embedding_size > 0
                           ? "layers that share KV or have embeddings"
                           : NULL;
    return part == NULL ? STATUS_OK
                        : error_set(error, STATUS_UNSUPPORTED, "a drafter cannot have %s", part);
}

static Status open_draft_model(DraftModel *draft, const char *path, Error *error) {
    const QuantRecipe *dummy = draft->target->architecture.dummy_recipe;
    model_free(draft->model);
    draft->model = NULL;
    TRY(model_open_with(path, dummy != NULL ? dummy->name : NULL, &(Settings){0}, &draft->model,
                        error));
    const ModelShape *shape = model_shape(draft->model);
    if (draft->model->architecture.pooler.task != POOLER_NONE) {
        return error_set(error, STATUS_INVALID, "it does not generate text");
    }
    if (shape->vocabulary != model_shape(draft->target)->vocabulary) {
        return error_set(error, STATUS_INVALID,
                         "its vocabulary has %d tokens, and the model's has %d", shape->vocabulary,
                         model_shape(draft->target)->vocabulary);
    }
    draft->layer_count = shape->layers;
    draft->vocabulary = shape->vocabulary;
    draft->weight_bytes = shape->weight_bytes;
    draft->active_bytes = shape->active_bytes;
    return check_layers(shape, error);
}

static Status open_files(DraftModel *draft, const char *path, Error *error) {
    draft->model = memory_allocate(1, sizeof *draft->model);
    Checkpoint *checkpoint = &draft->model->checkpoint;
    TRY(gguf_is_file(path) ? STATUS_OK : safetensors_open_configuration(path, checkpoint, error));
    if (draft->method != SPECULATION_EAGLE3 && !eagle3_is_config(checkpoint->config)) {
        return open_draft_model(draft, path, error);
    }
    draft->method = SPECULATION_EAGLE3;
    if (checkpoint->config == NULL) {
        return error_set(error, STATUS_UNSUPPORTED,
                         "an EAGLE-3 head must be a folder of safetensors");
    }
    if (draft->target->architecture.dummy_recipe == NULL) {
        checkpoint_close(checkpoint);
        TRY(safetensors_open(path, checkpoint, error));
    }
    TRY(eagle3_describe(draft, error));
    TRY(check_layers(model_shape(draft->model), error));
    return check_head(draft, error);
}

// A drafter is small, so it is judged once it has come whole.
static Status admit_folder(const char *folder, const Settings *settings, Error *error) {
    (void)folder;
    (void)settings;
    (void)error;
    return STATUS_OK;
}

Status draft_fetch(const Settings *settings, char **path, Error *error) {
    static const HubCheck check = {admit_folder, family_check_gguf};
    if (settings->draft_model == NULL) {
        return error_set(error, STATUS_INVALID, "this method needs --spec-model");
    }
    Settings own = *settings;
    own.model = settings->draft_model;
    own.mmproj = NULL;
    own.language_model_only = true;
    own.hub.revision = settings->draft_revision != NULL ? settings->draft_revision : "main";
    if (!hub_is_revision(own.hub.revision)) {
        return error_set(error, STATUS_INVALID, "revision must be a branch, a tag or a commit");
    }
    return hub_resolve(&own, settings->load_format, &check, path, error);
}

static Status open_named(DraftModel *draft, const Settings *settings, Error *error) {
    AUTO_FREE char *path = NULL;
    TRY(draft_fetch(settings, &path, error));
    TRY(error_wrap(error, open_files(draft, path, error), "%s", settings->draft_model));
    rope_fit(&draft->model->architecture.rope, settings->max_model_len > 0
                                                   ? settings->max_model_len
                                                   : model_shape(draft->target)->context);
    return STATUS_OK;
}

Status draft_open(DraftModel *draft, Model *target, const Settings *settings, Error *error) {
    *draft = (DraftModel){settings->speculation, .target = target};
    if (draft->method != SPECULATION_MTP) {
        return open_named(draft, settings, error);
    }
    TRY(mtp_describe(draft, error));
    TRY(check_head(draft, error));
    target->keeps_files = true;
    return STATUS_OK;
}

void draft_close(DraftModel *draft) {
    model_free(draft->model);
}

Status draft_load(DraftModel *draft, Instance *instance, const Weights *shared, Weights *weights,
                  Error *error) {
    weights->first_layer = draft->first_layer;
    weights->layer_count = draft->layer_count;
    TRY(draft_is_head(draft) ? run_head_pass(draft, instance, NULL, weights, error)
                             : model_load(draft->model, instance, weights, error));
    model_close_files(draft->model);
    model_close_files(draft->target);
    weights->embedding = weights->embedding != NULL ? weights->embedding : shared->embedding;
    weights->head = weights->head != NULL ? weights->head : shared->head;
    for (int32_t i = 0; i < weights->layer_count; i++) {
        Layer *layer = &weights->layers[i];
        bool is_mla = draft->model->architecture.layers[draft->first_layer + i].mixer == MIXER_MLA;
        *(is_mla ? &layer->latent.layer : &layer->attention.layer) += shared->needs.kv_layers;
    }
    return STATUS_OK;
}
