// Per-layer embeddings (PLE), as in Gemma 3n. A token has a short embedding for each layer:
//
//   (sqrt(size) * table[token] + norm(projection * its own embedding / sqrt(hidden))) / sqrt(2)
//
// The layer ends with a third part, which adds norm(output * (gelu(gate * residual) * that)).
#include <math.h>

#include "config/base/numbers.h"
#include "engine/layers/layer.h"

// Beside this number's square no mean of squares counts. So a norm with that as its epsilon, and
// this as its weights, only rounds the residual to activations.
#define VAST 0x1p40f

Status per_layer_load(WeightLoader *loader, PerLayerEmbeddings *shared) {
    int32_t hidden = loader->sizes[DIM_HIDDEN];
    Norm *norm = &shared->embedding.norm;
    TRY(loader_linear(loader, ROLE_PLE_TABLE, &shared->table));
    TRY(loader_linear(loader, ROLE_PLE_PROJECTION, &shared->projection));
    TRY(loader_scaled_norm(loader, ROLE_PLE_NORM, (float)M_SQRT1_2, norm));
    norm->epsilon *= (float)hidden; // As if its input were divided by the root.
    shared->embedding.layers = loader->architecture->shape.layers;
    TRY(loader_even_norm(loader, hidden, VAST, &shared->identity));
    shared->identity.epsilon = VAST * VAST;
    return STATUS_OK;
}

Status per_layer_load_own(WeightLoader *loader, Layer *layer) {
    loader->needs.gated = MAX(loader->needs.gated, loader->sizes[DIM_PLE]);
    TRY(loader_linear(loader, ROLE_PLE_GATE, &layer->ple_gate));
    TRY(loader_linear(loader, ROLE_PLE_OUTPUT, &layer->ple_output));
    return loader_norm(loader, ROLE_PLE_OUTPUT_NORM, &layer->ple_output_norm);
}

void per_layer_embed(Instance *instance, const PerLayerEmbeddings *shared,
                     const Activations *activations) {
    int32_t size = shared->table->inputs / shared->embedding.layers;
    op_project(instance, activations->normed, shared->projection, ACTIVATION_NONE,
               activations->mapped);
    op_embed(instance, shared->table,
             &(ResidualUpdate){activations->embedded, .scale = sqrtf((float)size / 2),
                               .pads_given = true});
}

void per_layer_run(Instance *instance, const PerLayerEmbeddings *shared, const Layer *layer,
                   int32_t index, const Activations *activations, const ResidualUpdate *update) {
    LayerEmbedding embedding = shared->embedding;
    embedding.embedded = activations->embedded;
    embedding.projected = activations->mapped;
    embedding.layer = index;
    op_project_modulated(instance, activations->normed, layer->ple_gate, &embedding,
                         activations->gated);
    op_project_residual(instance, activations->gated, layer->ple_output, update);
}
