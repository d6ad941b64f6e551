#include "engine/executor/stage.h"

#include "config/base/memory.h"
#include "config/base/numbers.h"

int32_t stage_layer_count(const Stage *stage) {
    return stage->weights.layer_count +
           (stage->guest != NULL ? stage->guest->weights.layer_count : 0);
}

const LayerShape *stage_layer(const Stage *stage, int32_t index) {
    int32_t own = stage->weights.layer_count;
    return index < own ? &stage->architecture->layers[stage->weights.first_layer + index]
                       : stage_layer(stage->guest, index - own);
}

// But for where its KV lies.
static AttentionSpec attention_spec(const Stage *stage, const LayerShape *layer) {
    const Weights *weights = &stage->weights;
    bool has_own_rope = layer->window > 0 && weights->window_rope.pairs > 0;
    RotaryEmbedding rope = has_own_rope ? weights->window_rope : weights->rope;
    return (AttentionSpec){
        .query_heads = layer->query_heads,
        .kv_heads = layer->kv_heads,
        .head_size = layer->head_size,
        .latent_size = layer->latent_size,
        .window = layer->window,
        .rope = layer->has_rope ? rope : (RotaryEmbedding){.scale = 0},
    };
}

size_t stage_layer_token_bytes(const Stage *stage, const LayerShape *layer) {
    AttentionSpec spec = attention_spec(stage, layer);
    return layer_has_kv(layer) ? format_bytes(stage->limits.kv_format, spec_token_numbers(&spec))
                               : 0;
}

size_t stage_token_bytes(const Stage *stage) {
    size_t bytes = 0;
    for (int32_t i = 0; i < stage_layer_count(stage); i++) {
        bytes = MAX(bytes, stage_layer_token_bytes(stage, stage_layer(stage, i)));
    }
    return bytes * stage->kv_rows * stage->kv_groups;
}

double stage_weight_growth(const Stage *stage) {
    const ModelShape *shape = &stage->architecture->shape;
    double bytes = 0;
    for (int32_t format = 0; format < FORMAT_COUNT; format++) {
        double growth = stage->instance->growth[format];
        bytes += (double)shape->bytes_by_format[format] * (growth > 0 ? growth : 1);
    }
    return bytes / (double)shape->weight_bytes;
}

size_t stage_weight_bytes(const Stage *stage) {
    const Architecture *architecture = stage->architecture;
    bool begins = stage->weights.first_layer == 0;
    bool ends =
        stage->weights.first_layer + stage->weights.layer_count == architecture->shape.layers;
    size_t bytes = begins ? architecture->embedding_bytes : 0;
    bytes += ends && !(begins && architecture->tied_embeddings) ? architecture->head_bytes : 0;
    for (int32_t i = 0; i < stage->weights.layer_count; i++) {
        bytes += stage_layer(stage, i)->weight_bytes;
    }
    return (size_t)((double)bytes * stage_weight_growth(stage)) + stage->guest_bytes;
}

size_t stage_state_bytes(const Stage *stage) {
    size_t size = 0;
    for (int32_t i = 0; i < stage->weights.layer_count; i++) {
        size += stage_layer(stage, i)->state_size;
    }
    return format_bytes(FORMAT_F32, size);
}

static void list_attention(Stage *stage) {
    int32_t count = 0;
    stage->specs = memory_allocate(stage_layer_count(stage), sizeof *stage->specs);
    for (int32_t i = 0; i < stage_layer_count(stage); i++) {
        if (layer_has_kv(stage_layer(stage, i))) {
            const Stage *owner = i < stage->weights.layer_count ? stage : stage->guest;
            stage->specs[count] = attention_spec(owner, stage_layer(stage, i));
            stage->specs[count].group = stage->kv_places[i].group;
            stage->specs[count].offset = stage->kv_places[i].offset;
            stage->specs[count++].row = stage->kv_places[i].row;
        }
    }
    stage->limits.attention = stage->specs;
    stage->limits.attention_count = count;
}

static void complete_limits(Stage *stage) {
    const ModelShape *shape = &stage->architecture->shape;
    const LayerNeeds *needs = &stage->weights.needs;
    StepLimits *limits = &stage->limits;
    const Pooler *pooler = &stage->architecture->pooler;
    bool ends = stage->weights.first_layer + stage->weights.layer_count == shape->layers;
    // A model that pools samples nothing.
    limits->vocabulary = pooler->task == POOLER_NONE ? shape->vocabulary : BACKEND_WIDTH_UNIT;
    limits->pooled_width = pooler->task != POOLER_NONE && ends ? pooler->width : 0;
    limits->encoder_head_size = needs->encoder_head_size;
    limits->hidden = shape->hidden;
    limits->logit_cap = (float)stage->architecture->logit_cap;
    limits->width = ROUND_UP(needs->width, BACKEND_WIDTH_UNIT);
    list_attention(stage);
    limits->state_size = (int32_t)needs->state_size;
    limits->linear = needs->linear;
    limits->linear_rule = needs->linear_rule;
    if (needs->has_experts) {
        limits->experts = shape->experts;
        limits->experts_per_token = shape->experts_per_token;
        limits->shared_members = needs->has_shared_member;
        limits->expert_width = shape->expert_width;
    }
}

// Of a token's embeddings for all the layers.
static size_t per_layer_width(const Stage *stage) {
    const Matrix *table = stage->weights.per_layer.table;
    return table != NULL ? table->inputs : 0;
}

static Status allocate_activations(Stage *stage, Error *error) {
    const StepLimits *limits = &stage->limits;
    const LayerNeeds *needs = &stage->weights.needs;
    Activations *activations = &stage->activations;
    Instance *instance = stage->instance;
    Format format = instance->activation_format;
    LinearShape kda = limits->linear_rule == LINEAR_KDA ? limits->linear : (LinearShape){0};
    size_t kda_width = (size_t)kda.heads * kda.key_size;
    size_t other_width = needs->has_other_norms ? limits->hidden : 0;
    const struct {
        View *view;
        Format format;
        size_t rows;
        size_t width;
    } buffers[] = {
        {&activations->residual, FORMAT_F32, limits->rows, limits->hidden},
        {&activations->normed, format, limits->rows, limits->hidden},
        {&activations->projected, format, limits->rows, needs->projected},
        {&activations->mixed, format, limits->rows, needs->mixed},
        {&activations->head_gates, format, limits->rows, needs->has_gates ? needs->projected : 0},
        {&activations->other_normed[0], format, limits->rows, other_width},
        {&activations->other_normed[1], format, limits->rows, other_width},
        {&activations->embedded, FORMAT_F32, limits->rows, per_layer_width(stage)},
        {&activations->mapped, format, limits->rows, per_layer_width(stage)},
        {&activations->gated, format, limits->rows, needs->gated},
        {&activations->narrow, format, limits->rows, kda.key_size},
        {&activations->decays, format, limits->rows, kda_width},
        {&activations->gates, format, limits->rows, kda_width},
        {&activations->betas, format, limits->rows, kda.heads},
        {&stage->logits, FORMAT_F32, stage->weights.head != NULL ? limits->sequences : 0,
         limits->vocabulary},
        {&stage->weights.pooling.earlier, FORMAT_F32,
         limits->pooled_width > 0 ? limits->sequences : 0, limits->hidden},
    };
    for (size_t i = 0; i < COUNT_OF(buffers); i++) {
        size_t bytes = format_bytes(buffers[i].format, buffers[i].rows * buffers[i].width);
        if (bytes > 0) {
            TRY(instance_allocate(instance, bytes, buffers[i].view, error));
        }
    }
    return STATUS_OK;
}

Status stage_prepare(Stage *stage, Error *error) {
    complete_limits(stage);
    Stage *guest = stage->guest;
    if (guest != NULL) {
        StepLimits *limits = &stage->limits;
        limits->width =
            MAX(limits->width, ROUND_UP(guest->weights.needs.width, BACKEND_WIDTH_UNIT));
        limits->shared_members |= guest->weights.needs.has_shared_member;
        guest->limits =
            (StepLimits){.rows = limits->rows, .hidden = guest->architecture->shape.hidden};
    }
    TRY(instance_prepare(stage->instance, &stage->limits, error));
    TRY(guest != NULL ? allocate_activations(guest, error) : STATUS_OK);
    return allocate_activations(stage, error);
}

// Each half of a layer ends by applying the norm that begins the next, so a backend can fuse the
// two.
static ResidualUpdate update_then(const Stage *stage, double scale, Norm next_norm) {
    return (ResidualUpdate){
        .residual = stage->activations.residual,
        .scale = (float)scale,
        .norm = next_norm,
        .normed = stage->activations.normed,
    };
}

static Norm norm_before_layer(const Weights *weights, int32_t index) {
    if (index == weights->layer_count) {
        return weights->final_norm;
    }
    const Layer *layer = &weights->layers[index];
    return layer->output != NULL ? layer->mixer_norm : layer->feed_forward_norm;
}

static bool is_last_mixer(const Stage *stage, int32_t index) {
    int32_t next = index + 1;
    while (next < stage->weights.layer_count && stage_layer(stage, next)->mixer == MIXER_NONE) {
        next++;
    }
    return stage->weights.head != NULL && !stage->keeps_rows && next == stage->weights.layer_count;
}

// Most of a prompt's rows are there for their KV and state, so the last layer need not finish them.
static void keep_sampled_rows(const Stage *stage, const Layer *layer) {
    Instance *instance = stage->instance;
    const Activations *activations = &stage->activations;
    Format format = instance->activation_format;
    const ViewRows views[] = {
        {activations->residual, format_bytes(FORMAT_F32, stage->limits.hidden)},
        {activations->mixed, format_bytes(format, layer->mixed_width)},
        {activations->embedded, format_bytes(FORMAT_F32, per_layer_width(stage))},
        {activations->mapped, format_bytes(format, per_layer_width(stage))},
    };
    op_keep_sampled_rows(instance, views, per_layer_width(stage) > 0 ? 4 : 2);
}

static void run_mixer(const Stage *stage, int32_t index, const Activations *activations) {
    const Weights *weights = &stage->weights;
    const Layer *layer = &weights->layers[index];
    mixer_of(stage_layer(stage, index)->mixer)->run(stage->instance, layer, activations);
    if (is_last_mixer(stage, index)) {
        keep_sampled_rows(stage, layer);
    }
    bool is_alone = stage_layer(stage, index)->feed_forward == FEED_FORWARD_NONE;
    ResidualUpdate update =
        update_then(stage, stage->architecture->residual_scale,
                    is_alone ? norm_before_layer(weights, index + 1) : layer->feed_forward_norm);
    update.output_norm = layer->mixer_output_norm;
    for (int32_t i = 0; i < LAYER_MAX_OTHER_NORMS; i++) {
        update.others[i] = (OtherNorm){layer->other_norms[i], activations->other_normed[i]};
    }
    op_project_residual(stage->instance, activations->mixed, layer->output, &update);
}

static void run_feed_forward(const Stage *stage, int32_t index) {
    const Weights *weights = &stage->weights;
    const Activations *activations = &stage->activations;
    const Layer *layer = &weights->layers[index];
    double scale = stage->architecture->residual_scale;
    ResidualUpdate last = update_then(stage, scale, norm_before_layer(weights, index + 1));
    last.gain = layer->gain;
    bool is_last = layer->ple_gate == NULL;
    ResidualUpdate update = is_last ? last : update_then(stage, scale, weights->per_layer.identity);
    update.output_norm = layer->feed_forward_output_norm;
    feed_forward_of(stage_layer(stage, index))->run(stage->instance, layer, activations, &update);
    if (!is_last) {
        last.output_norm = layer->ple_output_norm;
        per_layer_run(stage->instance, &weights->per_layer, layer, index, activations, &last);
    }
}

static void embed(const Stage *stage, Norm norm) {
    ResidualUpdate update = update_then(stage, stage->architecture->embedding_scale, norm);
    const Weights *weights = &stage->weights;
    if (weights->positions.buffer != NULL) {
        op_embed_placed(stage->instance, weights->embedding, weights->positions, &update);
    } else {
        op_embed(stage->instance, weights->embedding, &update);
    }
}

static void run_taps(const Stage *stage, int32_t layer) {
    for (int32_t i = 0; i < stage->tap_count; i++) {
        if (stage->taps[i].layer == layer) {
            op_copy_rows(stage->instance, &stage->taps[i].copy);
        }
    }
}

static void store_kv(const Stage *stage, int32_t index, const Activations *activations) {
    MixerKind kind = stage_layer(stage, index)->mixer;
    (kind == MIXER_ATTENTION ? attention_store : mixer_of(kind)->run)(
        stage->instance, &stage->weights.layers[index], activations);
}

static void run_layers(void *context) {
    const Stage *stage = context;
    const Weights *weights = &stage->weights;
    if (weights->per_layer.table != NULL) {
        embed(stage, weights->per_layer.identity);
        per_layer_embed(stage->instance, &weights->per_layer, &stage->activations);
    }
    embed(stage, norm_before_layer(weights, 0));
    stage_run_layers(stage, stage->activations.normed, false);
}

void stage_run_layers(const Stage *stage, View input, bool only_kv) {
    int32_t count = stage->weights.layer_count;
    for (int32_t i = 0; i < count; i++) {
        Activations activations = stage->activations;
        activations.normed = i == 0 ? input : activations.normed;
        run_taps(stage, i);
        if (only_kv && i + 1 == count) {
            store_kv(stage, i, &activations);
            return;
        }
        if (stage_layer(stage, i)->mixer != MIXER_NONE) {
            run_mixer(stage, i, &activations);
        }
        // The feed-forward has its input, so this is as if added after it, yet before its norm.
        if (i < stage->inner_rows) {
            op_add_given(stage->instance, 1 + i, stage->activations.residual);
        }
        if (stage_layer(stage, i)->feed_forward != FEED_FORWARD_NONE) {
            run_feed_forward(stage, i);
        }
    }
    run_taps(stage, count);
}

void stage_forward(Stage *stage) {
    instance_run(stage->instance, run_layers, stage);
}

void stage_sample(Stage *stage, int32_t sample_count) {
    Instance *instance = stage->instance;
    if (stage->limits.pooled_width > 0) {
        op_pool(instance, stage->activations.normed, &stage->weights.pooling);
        return;
    }
    float scale = (float)(1 / stage->architecture->logits_divisor);
    for (int32_t first = 0; first < sample_count; first += stage->limits.sequences) {
        int32_t count = MIN(stage->limits.sequences, sample_count - first);
        op_project_logits(instance, stage->activations.normed, stage->weights.head, scale, first,
                          count, stage->logits);
        op_sample(instance, first, count, stage->logits);
    }
}
