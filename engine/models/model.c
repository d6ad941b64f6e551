#include "engine/models/model.h"

#include <stdlib.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "engine/models/stored_model.h"

struct Model {
    StoredModel stored; // Once loaded, only its architecture is left.
    json_t *generation_config;
    Backend *backend;
    Weights weights;

    View residual; // [rows][hidden] float32
    View normed;   // [rows][hidden]: the input of each sublayer, and lastly of the head.
    View queries;  // [rows][query_heads][head_size]
    View attended; // [rows][query_heads][head_size]
    View gated;    // [rows][feed_forward]
    View logits;   // [logit_rows][vocabulary] float32
    int32_t logit_rows;
};

Status model_open(const char *path, Model **model, Error *error) {
    Model *opened = memory_allocate(1, sizeof *opened);
    Status status = stored_model_open(path, &opened->stored, error);
    if (status != STATUS_OK) {
        model_free(opened);
        return status;
    }
    opened->generation_config = json_incref(opened->stored.checkpoint.generation_config);
    *model = opened;
    return STATUS_OK;
}

void model_free(Model *model) {
    if (model != NULL) {
        stored_model_close(&model->stored);
        json_decref(model->generation_config);
        free(model);
    }
}

const ModelShape *model_shape(const Model *model) {
    return &model->stored.architecture.shape;
}

const json_t *model_generation_config(const Model *model) {
    return model->generation_config;
}

Status model_choose_fp8(Model *model, Error *error) {
    return weights_choose_fp8(&model->stored.tensors, &model->stored.architecture, error);
}

Status model_load(Model *model, Backend *backend, Error *error) {
    model->backend = backend;
    Status status = weights_load(&model->stored.checkpoint, &model->stored.architecture, backend,
                                 &model->weights, error);
    stored_model_close(&model->stored);
    return status;
}

static int32_t widest_window(const Architecture *architecture) {
    int32_t widest = 0;
    for (int32_t layer = 0; layer < architecture->shape.layers; layer++) {
        if (architecture->windows[layer] == 0) {
            return 0;
        }
        widest = MAX(widest, architecture->windows[layer]);
    }
    return widest;
}

static Status allocate_activations(Model *model, int32_t rows, Error *error) {
    const ModelShape *shape = model_shape(model);
    Backend *backend = model->backend;
    Format format = backend->activation_format;
    int32_t query_width = shape->query_heads * shape->head_size;
    const struct {
        View *view;
        Format format;
        size_t rows;
        size_t width;
    } buffers[] = {
        {&model->residual, FORMAT_F32, rows, shape->hidden},
        {&model->normed, format, rows, shape->hidden},
        {&model->queries, format, rows, query_width},
        {&model->attended, format, rows, query_width},
        {&model->gated, format, rows, shape->feed_forward},
        {&model->logits, FORMAT_F32, model->logit_rows, shape->vocabulary},
    };
    for (size_t i = 0; i < COUNT_OF(buffers); i++) {
        size_t bytes = format_bytes(buffers[i].format, buffers[i].rows * buffers[i].width);
        TRY(backend->operations->allocate(backend, bytes, buffers[i].view, error));
    }
    return STATUS_OK;
}

Status model_prepare(Model *model, StepLimits *limits, Error *error) {
    const ModelShape *shape = model_shape(model);
    int32_t qkv_width = (shape->query_heads + 2 * shape->kv_heads) * shape->head_size;
    limits->vocabulary = shape->vocabulary;
    limits->width = MAX(shape->hidden, MAX(qkv_width, 2 * shape->feed_forward));
    limits->hidden = shape->hidden;
    limits->window = widest_window(&model->stored.architecture);
    limits->query_heads = shape->query_heads;
    limits->kv_heads = shape->kv_heads;
    limits->head_size = shape->head_size;
    TRY(model->backend->operations->prepare(model->backend, limits, error));
    model->logit_rows = limits->sequences;
    return allocate_activations(model, limits->rows, error);
}

// Each sublayer ends by applying the norm that begins the next, so a backend can fuse the two.
static ResidualUpdate update_then(const Model *model, double scale, Norm next_norm) {
    return (ResidualUpdate){
        .residual = model->residual,
        .scale = (float)scale,
        .norm = next_norm,
        .normed = model->normed,
    };
}

static Norm norm_before_layer(const Model *model, int32_t layer) {
    return layer < model_shape(model)->layers ? model->weights.layers[layer].attention_norm
                                              : model->weights.final_norm;
}

// Most of a prompt's rows are there for their keys and values, so the last layer need not finish
// them.
static void keep_sampled_rows(Model *model) {
    const ModelShape *shape = model_shape(model);
    Backend *backend = model->backend;
    size_t query_width = (size_t)shape->query_heads * shape->head_size;
    const ViewRows views[] = {
        {model->residual, format_bytes(FORMAT_F32, shape->hidden)},
        {model->attended, format_bytes(backend->activation_format, query_width)},
    };
    backend->operations->keep_sampled_rows(backend, views, COUNT_OF(views));
}

static void run_attention(Model *model, int32_t index) {
    Backend *backend = model->backend;
    const Architecture *architecture = &model->stored.architecture;
    const LayerWeights *layer = &model->weights.layers[index];
    Attention attention = {
        .layer = index,
        .query_norm = layer->query_norm,
        .key_norm = layer->key_norm,
        .rotation = model->weights.rotation,
        .queries = model->queries,
        .scale = (float)architecture->attention_scale,
        .window = architecture->windows[index],
    };
    ResidualUpdate update =
        update_then(model, architecture->residual_scale, layer->feed_forward_norm);
    backend->operations->project_qkv(backend, model->normed, layer->qkv, &attention);
    backend->operations->attend(backend, &attention, model->attended);
    if (index == architecture->shape.layers - 1) {
        keep_sampled_rows(model);
    }
    backend->operations->project_residual(backend, model->attended, layer->output, &update);
}

static void run_feed_forward(Model *model, int32_t index) {
    Backend *backend = model->backend;
    const LayerWeights *layer = &model->weights.layers[index];
    ResidualUpdate update = update_then(model, model->stored.architecture.residual_scale,
                                        norm_before_layer(model, index + 1));
    backend->operations->project_gated(backend, model->normed, layer->gate_up, model->gated);
    backend->operations->project_residual(backend, model->gated, layer->down, &update);
}

static void run_layers(void *context) {
    Model *model = context;
    ResidualUpdate update =
        update_then(model, model->stored.architecture.embedding_scale, norm_before_layer(model, 0));
    model->backend->operations->embed(model->backend, model->weights.embedding, &update);
    for (int32_t layer = 0; layer < model_shape(model)->layers; layer++) {
        run_attention(model, layer);
        run_feed_forward(model, layer);
    }
}

const Rotation *model_rotation(const Model *model) {
    return &model->weights.rotation;
}

void model_forward(Model *model) {
    model->backend->operations->run(model->backend, run_layers, model);
}

void model_sample(Model *model, int32_t sample_count) {
    Backend *backend = model->backend;
    float scale = (float)(1 / model->stored.architecture.logits_divisor);
    for (int32_t first = 0; first < sample_count; first += model->logit_rows) {
        int32_t count = MIN(model->logit_rows, sample_count - first);
        backend->operations->project_logits(backend, model->normed, model->weights.head, scale,
                                            first, count, model->logits);
        backend->operations->sample(backend, first, count, model->logits);
    }
}
