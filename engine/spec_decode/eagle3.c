// EAGLE-3 (arXiv 2503.01840), in the two layouts that are published: that of its authors and
// SpecForge, whose configuration is its layer's, and that of Speculators, which has the layer's
// inside its own. It may have an embedding, and has an output matrix for the commonest tokens.
#include <stdlib.h>
#include <string.h>

#include "config/base/field.h"
#include "engine/models/config.h"
#include "engine/spec_decode/heads.h"

#define ONLY_LAYER "midlayer."
#define TAPS_KEY "eagle_aux_hidden_state_layer_ids"

// clang-format off
static const TensorSpec TENSORS[] = {
    {ROLE_HEAD, "lm_head.", "output.", {DIM_DRAFT_VOCABULARY, DIM_HIDDEN}, DIM_NONE, TENSOR_AT_TOP},
    {ROLE_DRAFT_PROJECTION, "fc.", "fc.", {DIM_HIDDEN, DIM_FEATURES}, DIM_NONE, 0},
    {ROLE_FEATURES_NORM, "input_norm.", "input_norm.", {DIM_FEATURES}, DIM_NONE, 0},
    {ROLE_FEATURE_NORM, "fc_norm.#.", "fc_norm.#.", {DIM_FEATURE}, DIM_NONE, 0},
    {0},
};

static const TensorSpec FIRST_LAYER_TENSORS[] = {
    {ROLE_DRAFT_HIDDEN_NORM, "hidden_norm.", "hidden_norm.", {DIM_HIDDEN}, DIM_NONE, 0},
    {ROLE_QUERY, "self_attn.q_proj.", "attn_q.",
     {DIM_HEADS, DIM_QUERY, DIM_PAIR}, DIM_HEADS, TENSOR_INPUT_BIAS},
    {ROLE_KEY, "self_attn.k_proj.", "attn_k.",
     {DIM_KV_HEADS, DIM_HEAD, DIM_PAIR}, DIM_KV_HEADS, TENSOR_INPUT_BIAS},
    {ROLE_VALUE, "self_attn.v_proj.", "attn_v.",
     {DIM_KV_HEADS, DIM_HEAD, DIM_PAIR}, DIM_KV_HEADS, TENSOR_INPUT_BIAS},
    {0},
};
// clang-format on

bool eagle3_is_config(const json_t *config) {
    const char *name = json_string_value(json_array_get(field_get(config, "architectures"), 0));
    return field_is_text(field_get(config, "speculators_model_type"), "eagle3") ||
           (name != NULL && strcasestr(name, "eagle3") != NULL) ||
           (field_get(config, "draft_vocab_size") != NULL &&
            field_get(config, "speculators_model_type") == NULL);
}

// The object that has the field: a head may keep it under eagle_config.
static const json_t *holder(const json_t *config, const char *name) {
    const json_t *inner = field_get(config, "eagle_config");
    return field_get(inner, name) != NULL ? inner : config;
}

static Status read_switch(const json_t *config, const char *name, bool *value, Error *error) {
    return field_boolean(holder(config, name), name, value, error);
}

// Under eagle_config, the layers are those whose outputs are taken, and not their inputs.
static Status read_taps(const json_t *config, int32_t layers, DraftHead *head, Error *error) {
    json_auto_t *usual = json_pack("[i, i, i]", 2, layers / 2, layers - 3);
    const json_t *list = field_get(holder(config, TAPS_KEY), TAPS_KEY);
    list = list == NULL || (json_is_array(list) && json_array_size(list) == 0) ? usual : list;
    bool are_outputs = list != usual && holder(config, TAPS_KEY) != config;
    size_t count = json_array_size(list);
    bool is_valid = count > 0 && count <= DRAFT_MAX_TAPS;
    for (size_t i = 0; is_valid && i < count; i++) {
        const json_t *item = json_array_get(list, i);
        json_int_t layer = json_is_integer(item) && json_integer_value(item) <= layers
                               ? json_integer_value(item) + are_outputs
                               : -1;
        is_valid = layer > (i > 0 ? head->taps[i - 1] : -1) && layer <= layers;
        head->taps[head->tap_count++] = (int32_t)layer;
    }
    return is_valid ? STATUS_OK
                    : error_set(error, STATUS_INVALID,
                                TAPS_KEY " must list 1 to %d of the model's %d layers, in order",
                                DRAFT_MAX_TAPS, layers);
}

static Status read_options(const json_t *config, DraftModel *draft, Error *error) {
    const ModelShape *target = model_shape(draft->target);
    DraftHead *head = &draft->head;
    bool has_taps = true;
    int32_t hidden = model_shape(draft->model)->hidden;
    head->norms_residual = field_get(config, "speculators_model_type") != NULL;
    TRY(read_switch(config, "use_aux_hidden_state", &has_taps, error));
    TRY(read_switch(config, "norm_before_residual", &head->norms_residual, error));
    TRY(read_switch(config, "norm_before_fc", &head->norms_features, error));
    TRY(read_switch(config, "fc_norm", &head->norms_taps, error));
    TRY(read_switch(config, "norm_output", &head->passes_normed, error));
    TRY(field_integer(config, "target_hidden_size", 1, INT32_MAX, &hidden, error));
    if (!has_taps || (head->norms_features && head->norms_taps)) {
        return error_set(
            error, STATUS_UNSUPPORTED,
            "a head must use_aux_hidden_state, and cannot have both norm_before_fc and fc_norm");
    }
    if (hidden != target->hidden) {
        return error_set(error, STATUS_INVALID,
                         "it is for a model with a hidden size of %d, not %d", hidden,
                         target->hidden);
    }
    draft->vocabulary = target->vocabulary;
    TRY(field_integer(config, "draft_vocab_size", 1, target->vocabulary, &draft->vocabulary,
                      error));
    return read_taps(config, target->layers, head, error);
}

static Status number_only_layer(Checkpoint *checkpoint, Error *error) {
    for (size_t i = 0; i < checkpoint->tensor_count; i++) {
        HostTensor *tensor = &checkpoint->tensors[i].host;
        if (strncmp(tensor->name, ONLY_LAYER, strlen(ONLY_LAYER)) == 0) {
            AUTO_FREE char *old = (char *)tensor->name;
            tensor->name = memory_format("layers.0.%s", old + strlen(ONLY_LAYER));
        }
    }
    return checkpoint->tensor_count > 0 ? checkpoint_sort(checkpoint, error) : STATUS_OK;
}

Status eagle3_describe(DraftModel *draft, Error *error) {
    Checkpoint *checkpoint = &draft->model->checkpoint;
    Architecture *architecture = &draft->model->architecture;
    json_t *inner = field_get(checkpoint->config, "transformer_layer_config");
    TRY(architecture_read(&(Checkpoint){.config = inner != NULL ? inner : checkpoint->config},
                          architecture, error));
    architecture->dummy_recipe = draft->target->architecture.dummy_recipe;
    architecture->tied_embeddings = false;
    draft->layer_count = architecture->shape.layers;
    if (architecture->shape.mixer_layers[MIXER_ATTENTION] != draft->layer_count) {
        return error_set(error, STATUS_UNSUPPORTED, "a head's layers must be of plain attention");
    }
    TRY(error_wrap(error, read_options(checkpoint->config, draft, error), "config.json"));
    return number_only_layer(checkpoint, error);
}

// d2t has, for each of the head's logits, how far its token lies beyond its place.
static Status load_ids(DraftModel *draft, WeightLoader *loader) {
    const CheckpointTensor *offsets = checkpoint_entry(loader->checkpoint, "d2t");
    int32_t count = draft->vocabulary;
    int32_t vocabulary = model_shape(draft->target)->vocabulary;
    if (offsets == NULL && (count == vocabulary || loader->architecture->dummy_recipe != NULL)) {
        return STATUS_OK;
    }
    size_t size =
        offsets != NULL && offsets->integers == INTEGERS_I32 ? sizeof(int32_t) : sizeof(int64_t);
    if (offsets == NULL || offsets->bytes != count * size) {
        return error_set(loader->error, STATUS_INVALID, "tensor d2t must have %d integers", count);
    }
    int32_t *ids = loader_allocate(loader, count, sizeof *ids);
    for (int32_t i = 0; i < count; i++) {
        uint64_t offset = 0;
        memcpy(&offset, (const char *)offsets->host.data + i * size, size);
        if (offset >= (uint64_t)(vocabulary - i)) {
            return error_set(loader->error, STATUS_INVALID,
                             "tensor d2t names a token outside the model's %d", vocabulary);
        }
        ids[i] = i + (int32_t)offset;
    }
    return loader_upload(loader, (const float *)ids, count, &draft->head.ids); // As wide.
}

static Status load_features(DraftHead *head, WeightLoader *loader) {
    for (loader->expert = 0; head->norms_taps && loader->expert < head->tap_count;
         loader->expert++) {
        TRY(loader_norm(loader, ROLE_FEATURE_NORM, &head->tap_norms[loader->expert]));
    }
    TRY(head->norms_features ? loader_norm(loader, ROLE_FEATURES_NORM, &head->features_norm)
                             : STATUS_OK);
    return loader_linear(loader, ROLE_DRAFT_PROJECTION, &head->projection);
}

static Status load_embedding(const DraftModel *draft, WeightLoader *loader, Weights *weights) {
    const ModelShape *target = model_shape(draft->target);
    loader->sizes[DIM_VOCABULARY] = target->vocabulary;
    bool is_shared =
        !loader_has(loader, ROLE_EMBEDDING) && loader->sizes[DIM_HIDDEN] == target->hidden;
    return is_shared ? STATUS_OK : loader_linear(loader, ROLE_EMBEDDING, &weights->embedding);
}

Status eagle3_pass(DraftModel *draft, WeightLoader *loader, Weights *weights) {
    DraftHead *head = &draft->head;
    TensorTables tables = {FIRST_LAYER_TENSORS, TENSORS};
    memcpy(tables + 2, loader->tables, sizeof tables - 2 * sizeof(TensorSpec *));
    loader->tables = tables;
    loader->sizes[DIM_FEATURE] = model_shape(draft->target)->hidden;
    loader->sizes[DIM_FEATURES] = head->tap_count * loader->sizes[DIM_FEATURE];
    loader->sizes[DIM_DRAFT_VOCABULARY] = draft->vocabulary;
    TRY(load_embedding(draft, loader, weights));
    TRY(load_features(head, loader));
    TRY(loader_norm(loader, ROLE_FINAL_NORM, &weights->final_norm));
    TRY(loader_linear(loader, ROLE_HEAD, &weights->head));
    TRY(load_ids(draft, loader));
    TRY(layer_load(loader, 0, weights->layers));
    TRY(loader_norm(loader, ROLE_DRAFT_HIDDEN_NORM, &head->hidden_norm));
    head->embedding_norm = weights->layers[0].mixer_norm;
    tables[0] = TENSORS;
    for (int32_t i = 1; i < draft->layer_count; i++) {
        TRY(layer_load(loader, i, &weights->layers[i]));
    }
    return STATUS_OK;
}
