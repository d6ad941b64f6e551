#include "engine/layers/pooling_head.h"

// torch.nn.LayerNorm's, which sentence-transformers keeps.
#define MODULE_NORM_EPSILON 1e-5f

static Status load_classifier(WeightLoader *loader, PoolingHead *head) {
    loader->sizes[DIM_LABELS] = loader->architecture->pooler.width;
    if (tensors_find(loader->tables, ROLE_CLASSIFIER_DENSE) != NULL) {
        DenseLayer *dense = &head->layers[head->layer_count++];
        dense->outputs = loader->sizes[DIM_HIDDEN];
        dense->activation = loader->architecture->head.classifier_activation;
        TRY(loader_vectors(loader, ROLE_CLASSIFIER_DENSE, &dense->weights, &dense->bias));
        if (tensors_find(loader->tables, ROLE_CLASSIFIER_NORM) != NULL) {
            TRY(loader_norm(loader, ROLE_CLASSIFIER_NORM, &dense->norm));
        }
    }
    DenseLayer *last = &head->layers[head->layer_count++];
    last->outputs = loader->sizes[DIM_LABELS];
    return loader_vectors(loader, ROLE_CLASSIFIER, &last->weights, &last->bias);
}

// Of a decoder's head, only the rows of the labels' tokens are kept. Dummy weights leave them 0.
static Status load_label_tokens(WeightLoader *loader, DenseLayer *layer) {
    const Architecture *architecture = loader->architecture;
    const HeadShape *shape = &architecture->head;
    size_t hidden = architecture->shape.hidden;
    float *rows = loader_allocate(loader, shape->label_token_count * hidden, sizeof *rows);
    if (architecture->dummy_recipe == NULL) {
        HostTensor head;
        TRY(loader_peek(loader, architecture->tied_embeddings ? ROLE_EMBEDDING : ROLE_HEAD, &head));
        if (head.data == NULL || head.format == FORMAT_FP8) {
            return error_set(loader->error, STATUS_UNSUPPORTED,
                             "tensor %s cannot be quantised in a model that scores by its tokens",
                             head.name);
        }
        for (int32_t i = 0; i < shape->label_token_count; i++) {
            format_unpack(head.format, tensor_address(&head, shape->label_tokens[i] * hidden),
                          hidden, rows + i * hidden);
        }
    }
    layer->outputs = architecture->pooler.width;
    for (size_t i = 0; i < layer->outputs * hidden; i++) {
        rows[i] = (shape->subtracts ? rows[hidden + i] - rows[i] : rows[i]) /
                  (float)architecture->logits_divisor;
    }
    return loader_upload(loader, rows, layer->outputs * hidden, &layer->weights);
}

static Status load_module(WeightLoader *loader, const DenseModule *module, DenseLayer *layer) {
    size_t outputs = module->outputs;
    *layer = (DenseLayer){.outputs = module->outputs, .activation = module->activation};
    TRY(loader_upload(loader, module->weights, outputs * module->inputs, &layer->weights));
    if (module->bias != NULL) {
        TRY(loader_upload(loader, module->bias, outputs, &layer->bias));
    }
    if (module->norm_weight == NULL) {
        return STATUS_OK;
    }
    layer->norm.epsilon = MODULE_NORM_EPSILON;
    TRY(loader_upload(loader, module->norm_weight, outputs, &layer->norm.weight));
    return loader_upload(loader, module->norm_bias, outputs, &layer->norm.bias);
}

Status pooling_head_load(WeightLoader *loader, PoolingHead *head) {
    const HeadShape *shape = &loader->architecture->head;
    head->takes_max = loader->architecture->pooler.type == POOLING_MAX;
    if (shape->has_classifier) {
        return load_classifier(loader, head);
    }
    if (shape->label_token_count > 0) {
        return load_label_tokens(loader, &head->layers[head->layer_count++]);
    }
    for (; head->layer_count < shape->module_count; head->layer_count++) {
        TRY(load_module(loader, &shape->modules[head->layer_count],
                        &head->layers[head->layer_count]));
    }
    return STATUS_OK;
}
