// Multi-token prediction (MTP, arXiv 2412.19437): a layer like the model's last that has KV, which
// shares the model's embedding and output matrix. Of several such layers, the first drafts every
// token.
#include <string.h>

#include "engine/spec_decode/heads.h"

static bool is_apart(const DraftModel *draft) {
    return draft->target->architecture.family->mtp->prefix != NULL &&
           draft->target->checkpoint.metadata == NULL;
}

Status mtp_describe(DraftModel *draft, Error *error) {
    const Architecture *target = &draft->target->architecture;
    if (target->family->mtp == NULL || target->shape.layers == ARCHITECTURE_MAX_LAYERS) {
        return error_set(error, STATUS_UNSUPPORTED, "no MTP head is known for a %s model",
                         target->shape.family);
    }
    int32_t like = target->shape.layers - 1;
    while (!layer_has_kv(&target->layers[like])) {
        like--;
    }
    draft->model = memory_allocate(1, sizeof *draft->model);
    draft->model->architecture = *target;
    draft->first_layer = is_apart(draft) ? 0 : target->shape.layers;
    draft->layer_count = 1;
    draft->model->architecture.layers[draft->first_layer] = target->layers[like];
    draft->vocabulary = target->shape.vocabulary;
    draft->head.passes_normed = true;
    return STATUS_OK;
}

Status mtp_pass(DraftModel *draft, WeightLoader *loader, Weights *weights) {
    const Family *family = loader->architecture->family;
    TensorTables tables = {family->mtp->tensors};
    memcpy(tables + 1, family->tensors, sizeof tables - sizeof(TensorSpec *));
    loader->tables = tables;
    loader->prefix = is_apart(draft) ? family->mtp->prefix : loader->prefix;
    loader_enter(loader, is_apart(draft) ? LOADER_NO_LAYER : draft->first_layer);
    if (loader->architecture->dummy_recipe == NULL && !loader_has(loader, ROLE_DRAFT_PROJECTION)) {
        return error_set(loader->error, STATUS_UNSUPPORTED, "the model's files have no MTP head");
    }
    DraftHead *head = &draft->head;
    TRY(loader_norm(loader, ROLE_DRAFT_EMBEDDING_NORM, &head->embedding_norm));
    TRY(loader_norm(loader, ROLE_DRAFT_HIDDEN_NORM, &head->hidden_norm));
    TRY(loader_linear(loader, ROLE_DRAFT_PROJECTION, &head->projection));
    TRY(loader_norm(loader, ROLE_DRAFT_FINAL_NORM, &weights->final_norm));
    return layer_load(loader, draft->first_layer, weights->layers);
}
