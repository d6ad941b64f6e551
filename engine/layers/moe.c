// A mixture of experts (MoE): many small MLPs, of which a router gives each row a few. Shared ones
// take every row.
#include <math.h>

#include "engine/layers/experts.h"
#include "engine/layers/layer.h"

// In Activations.other_normed.
enum {
    ROUTER_INPUT,
    EXPERTS_INPUT,
};

static Status load_norms(WeightLoader *loader, Layer *layer) {
    Moe *experts = &layer->experts;
    Norm norm = {0};
    loader->needs.has_other_norms = true;
    float scale = 1 / sqrtf((float)loader->sizes[DIM_HIDDEN]);
    TRY(loader_scaled_norm(loader, ROLE_ROUTER_NORM, scale, &norm));
    layer->other_norms[ROUTER_INPUT] = norm.weight;
    TRY(loader_vector(loader, ROLE_EXPERTS_NORM, &layer->other_norms[EXPERTS_INPUT]));
    TRY(loader_norm(loader, ROLE_EXPERTS_OUTPUT_NORM, &experts->norm));
    TRY(loader_norm(loader, ROLE_SHARED_OUTPUT_NORM, &experts->shared.norm));
    return loader_vector(loader, ROLE_EXPERT_SCALES, &experts->expert_scales);
}

static Status load_latent_maps(WeightLoader *loader, LowRank *maps) {
    loader->needs.has_other_norms = true; // For their rows.
    TRY(loader_linear(loader, ROLE_TO_LATENT, &maps->in));
    return loader_linear(loader, ROLE_FROM_LATENT, &maps->out);
}

static Status load_moe(WeightLoader *loader, Layer *layer) {
    const RouterShape *router = &loader->architecture->shape.router;
    const LayerShape *shape = loader_layer(loader);
    Moe *experts = &layer->experts;
    *experts = (Moe){
        .scoring = router->scoring,
        .renormalizes = router->renormalizes,
        .epsilon = (float)router->epsilon,
        .scale = (float)router->scale,
        .groups = router->groups,
        .chosen_groups = router->chosen_groups,
        .glu = shape->glu,
        .activation = shape->activation,
        .shared.is_gated = shape->gates_shared,
    };
    loader->needs.has_experts = true;
    TRY(loader_matrix(loader, MATRIX_STACKED, ROLE_ROUTER, 1 + shape->gates_shared,
                      &experts->router));
    TRY(router->has_bias ? loader_vector(loader, ROLE_ROUTER_BIAS, &experts->bias) : STATUS_OK);
    TRY(experts_load(loader, experts));
    bool is_apart = shape->mlp_width > 0 && !experts->shared.is_member;
    TRY(is_apart ? mlp_load(loader, ROLE_SHARED_GATE, &layer->mlp) : STATUS_OK);
    if (loader->architecture->shape.expert_latent > 0) {
        return load_latent_maps(loader, &layer->latent_maps);
    }
    experts->shared.down = layer->mlp.down;
    return shape->norms_experts ? load_norms(loader, layer) : STATUS_OK;
}

// The router and the shared experts take the row itself, and the chosen ones its latent.
static void run_latent_moe(Instance *instance, const Layer *layer, const Activations *activations,
                           const ResidualUpdate *update) {
    Moe experts = layer->experts;
    View latents = activations->other_normed[0];
    View sums = activations->other_normed[1];
    experts.router_input = activations->normed;
    op_project(instance, activations->normed, layer->latent_maps.in, ACTIVATION_NONE, latents);
    op_sum_experts(instance, latents, &experts, sums);
    op_project_residual(instance, sums, layer->latent_maps.out,
                        &(ResidualUpdate){update->residual, .scale = update->scale});
    mlp_feed_forward.run(instance, layer, activations, update);
}

static void run_moe(Instance *instance, const Layer *layer, const Activations *activations,
                    const ResidualUpdate *update) {
    if (layer->latent_maps.in != NULL) {
        run_latent_moe(instance, layer, activations, update);
        return;
    }
    Moe experts = layer->experts;
    View input = activations->normed;
    if (experts.shared.down != NULL) {
        experts.shared.input = activations->gated;
        mlp_run_up(instance, &layer->mlp, input, activations->gated);
    }
    if (layer->other_norms[EXPERTS_INPUT].buffer != NULL) {
        experts.router_input = activations->other_normed[ROUTER_INPUT];
        input = activations->other_normed[EXPERTS_INPUT];
    }
    op_run_moe(instance, input, &experts, update);
}

const FeedForward moe_feed_forward = {load_moe, run_moe};
