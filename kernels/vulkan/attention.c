// RoPE, the KV cache and attention: under GQA, under MLA and in a text encoder.
#include "kernels/vulkan/vulkan.h"

enum {
    ATTENTION_THREADS = 128,
    MOST_QUERIES = 8,          // Of a workgroup of paged_attention.comp.
    MOST_QUERY_NUMBERS = 4096, // Of them all, which it keeps in shared memory.
    MOST_FLASH_HEAD = 256,
    WANTED_WORKGROUPS = 2048,
    ENCODER_BLOCK = 16,
};

// One layer's attention, as the shaders take it.
typedef struct {
    Kernel kernel; // The format of the KV, and the sizes of its blocks and heads.
    ShaderCache cache;
    ShaderRope rope;
    int32_t query_heads;
} AttentionLayer;

static ShaderRope shader_rope(const Vulkan *vulkan, const RotaryEmbedding *rope) {
    return (ShaderRope){address_of_view(vulkan, rope->frequencies), rope->row_pairs,
                        rope->column_pairs, rope->scale, rope->pairs};
}

static AttentionLayer paged_layer(const Vulkan *vulkan, int32_t layer) {
    const StepLimits *limits = &vulkan->base.limits;
    const AttentionSpec *spec = &limits->attention[layer];
    return (AttentionLayer){
        {.threads = spec->head_size / 4,
         .kv_format = limits->kv_format,
         .block_size = limits->block_size,
         .head_size = spec->head_size,
         .value_size = spec->latent_size > 0 ? spec->latent_size : spec->head_size},
        {pool_of(vulkan, vulkan->base.kv_pool), vulkan->batch.tables,
         spec->row * vulkan->base.kv_blocks, spec->group, spec->offset, spec->kv_heads},
        shader_rope(vulkan, &spec->rope),
        spec->query_heads,
    };
}

// It depends only on how many decodes there are, so that a recording suits any contexts.
static int32_t decode_splits(int32_t decodes, int32_t kv_heads) {
    return MIN(DIVIDE_UP(WANTED_WORKGROUPS, decodes * kv_heads), MOST_SPLITS);
}

size_t vulkan_partial_bytes(const StepLimits *limits) {
    size_t most = 0;
    for (int32_t i = 0; i < limits->attention_count; i++) {
        const AttentionSpec *spec = &limits->attention[i];
        size_t partials = MIN((size_t)limits->sequences * MOST_SPLITS,
                              (size_t)WANTED_WORKGROUPS / spec->kv_heads + limits->sequences);
        most = MAX(most, partials * spec->query_heads * (spec->head_size + 4) * sizeof(float));
    }
    return most;
}

// An encoder keeps its queries, and its keys and values. MLA keeps its queries before and after
// their maps, and then the latents' means in place of the first.
VulkanNeeds vulkan_attention_needs(const StepLimits *limits) {
    AttentionSpec mla = step_largest_mla(limits);
    size_t rows = ROUND_UP(limits->rows, ENCODER_BLOCK);
    size_t numbers = MAX(limits->encoder_head_size > 0 ? limits->width : 0,
                         mla.query_heads * (mla.latent_size + LAYER_MAX_SHARED_KEY_SIZE));
    size_t bytes = rows * numbers * sizeof(uint16_t);
    return (VulkanNeeds){0, {bytes, bytes}};
}

static void rope_heads(Vulkan *vulkan, AttentionLayer layer, const Attention *attention) {
    RopeArguments arguments = {
        vulkan->product,
        layer.cache,
        layer.rope,
        shader_norm(vulkan, &attention->query_norm),
        shader_norm(vulkan, &attention->key_norm),
        shader_norm(vulkan, &attention->value_norm),
        vulkan->batch.rows,
        address_of_view(vulkan, attention->queries),
        address_of_view(vulkan, attention->gates),
        layer.query_heads,
        attention->kv_source == KV_KEYS_AS_VALUES,
        attention->query_growth,
        attention->growth_period,
    };
    int32_t stored = attention->kv_source == KV_SHARED ? 0 : 2 * layer.cache.kv_heads;
    layer.kernel.shader = SHADER_rope;
    DISPATCH(vulkan, layer.kernel, arguments, vulkan->batch.row_count, layer.query_heads + stored);
}

void vulkan_rope_and_store(Instance *instance, const Attention *attention) {
    Vulkan *vulkan = (Vulkan *)instance;
    rope_heads(vulkan, paged_layer(vulkan, attention->layer), attention);
}

// The greatest divisor of `count` that is at most `most`.
static int32_t divisor_up_to(int32_t count, int32_t most) {
    while (count % most != 0) {
        most--;
    }
    return most;
}

static Kernel paged_kernel(const Vulkan *vulkan, Kernel kernel) {
    kernel.shader = SHADER_paged_attention;
    kernel.threads = ATTENTION_THREADS;
    kernel.unroll = vulkan->device->unrolls ? divisor_up_to(kernel.head_size / 8, 8) : 1;
    bool is_large = kernel.head_size * MOST_QUERIES > MOST_QUERY_NUMBERS;
    kernel.tile_rows = !vulkan->device->unrolls ? 2 : is_large ? MOST_QUERIES / 2 : MOST_QUERIES;
    kernel.tile_heads = 1;
    return kernel;
}

static void attend_decodes(Vulkan *vulkan, Kernel kernel, AttentionArguments arguments,
                           int32_t count) {
    int32_t heads = arguments.query_heads;
    Kernel paged = paged_kernel(vulkan, kernel);
    paged.tile_heads = divisor_up_to(heads / arguments.cache.kv_heads, paged.tile_rows);
    paged.tile_rows = 1;
    arguments.splits = kernel.is_encoder ? 1 : decode_splits(count, heads / paged.tile_heads);
    arguments.partials = address_of(vulkan, vulkan->partials);
    DISPATCH(vulkan, paged, arguments, count, heads / paged.tile_heads, arguments.splits);
    if (arguments.splits > 1) {
        kernel.shader = SHADER_merge_splits;
        kernel.threads = MAX(MOST_SPLITS, kernel.value_size / 4);
        DISPATCH(vulkan, kernel, arguments, count, heads);
    }
}

static bool takes_flash(const Vulkan *vulkan, const AttentionArguments *arguments,
                        int32_t head_size) {
    const VulkanDriver *driver = &vulkan->device->driver;
    int32_t rows = mma_shape(vulkan).m;
    // A row's staged numbers, scores and weights, each with its padding, and its factor.
    uint32_t bytes = PROMPT_TILE * (2 * ROUND_UP(head_size, 16) + 6 * FLASH_KEYS + 3 * 16 + 4);
    return rows > 0 && driver->subgroup_size >= rows && driver->subgroup_size <= 4 * rows &&
           !arguments->is_latent && head_size <= MOST_FLASH_HEAD &&
           bytes <= driver->properties.limits.maxComputeSharedMemorySize;
}

static void attend_prompts(Vulkan *vulkan, Kernel kernel, AttentionArguments arguments,
                           int32_t count, bool is_beside) {
    arguments.splits = 1;
    if (takes_flash(vulkan, &arguments, kernel.head_size)) {
        MmaShape mma = mma_shape(vulkan);
        kernel.shader = vulkan->base.activation_format == FORMAT_F16 ? SHADER_flash_attention_f16
                                                                     : SHADER_flash_attention_bf16;
        kernel.threads = PROMPT_TILE / mma.m * vulkan->device->driver.subgroup_size;
        kernel.mma_m = mma.m;
        kernel.mma_n = mma.n;
        kernel.mma_k = mma.k;
        DISPATCH(vulkan, kernel, arguments, arguments.query_heads, count, 1, is_beside);
    } else {
        kernel = paged_kernel(vulkan, kernel);
        DISPATCH(vulkan, kernel, arguments, count, arguments.query_heads,
                 PROMPT_TILE / kernel.tile_rows, is_beside);
    }
}

// In deterministic mode a decode is a prompt of one row.
static void attend_tiles(Vulkan *vulkan, const AttentionLayer *layer,
                         AttentionArguments arguments) {
    const VulkanBatch *batch = &vulkan->batch;
    int32_t decodes = is_deterministic(vulkan) ? 0 : batch->decode_count;
    arguments.cache = layer->cache;
    arguments.tiles = batch->tiles;
    arguments.rows = batch->rows;
    arguments.query_heads = layer->query_heads;
    if (decodes > 0) {
        attend_decodes(vulkan, layer->kernel, arguments, decodes);
    }
    if (batch->tile_count > decodes) {
        arguments.tiles += decodes * sizeof(ShaderTile);
        attend_prompts(vulkan, layer->kernel, arguments, batch->tile_count - decodes, decodes > 0);
    }
}

void vulkan_attend(Instance *instance, const Attention *attention, View output) {
    Vulkan *vulkan = (Vulkan *)instance;
    AttentionLayer layer = paged_layer(vulkan, attention->layer);
    attend_tiles(vulkan, &layer,
                 (AttentionArguments){
                     .queries = address_of_view(vulkan, attention->queries),
                     .gates = address_of_view(vulkan, attention->gates),
                     .sinks = address_of_view(vulkan, attention->sinks),
                     .target = address_of_view(vulkan, output),
                     .window = instance->limits.attention[attention->layer].window,
                     .sight = attention->is_bidirectional ? SEES_ALL
                              : attention->sees_ahead     ? SEES_AHEAD
                                                          : SEES_BEHIND,
                     .scale = attention->scale,
                 });
}

// Its keys and values pass through pages in the scratch memory.
void vulkan_attend_encoder(Instance *instance, const EncoderAttention *attention, View output) {
    Vulkan *vulkan = (Vulkan *)instance;
    uint32_t page_bytes =
        sizeof(uint16_t) * 2 * ENCODER_BLOCK * attention->heads * attention->head_size;
    AttentionLayer layer = {
        {.threads = attention->head_size / 4,
         .kv_format = instance->activation_format,
         .block_size = ENCODER_BLOCK,
         .head_size = attention->head_size,
         .value_size = attention->head_size,
         .is_encoder = true},
        {{address_of(vulkan, vulkan->work[1]), page_bytes, 0}, .kv_heads = attention->heads},
        shader_rope(vulkan, &attention->rope),
        attention->heads,
    };
    rope_heads(vulkan, layer, &(Attention){.queries.buffer = (Buffer *)vulkan->work[0]});
    attend_tiles(vulkan, &layer,
                 (AttentionArguments){
                     .queries = address_of(vulkan, vulkan->work[0]),
                     .target = address_of_view(vulkan, output),
                     .window = attention->window,
                     .sight = attention->window > 0 ? SEES_AROUND : SEES_ALL,
                     .scale = attention->scale,
                 });
}

static void part_latents(Vulkan *vulkan, const Mla *attention, int32_t kind) {
    AttentionLayer layer = paged_layer(vulkan, attention->layer);
    LatentArguments arguments = {
        vulkan->product,
        layer.cache,
        layer.rope,
        shader_norm(vulkan, &attention->latent_norm),
        vulkan->batch.rows,
        address_of(vulkan, vulkan->work[0]),
        address_of(vulkan, vulkan->work[1]),
        layer.query_heads,
        attention->key_maps->member.inputs,
    };
    layer.kernel.shader = SHADER_latents;
    layer.kernel.kind = kind;
    DISPATCH(vulkan, layer.kernel, arguments, vulkan->batch.row_count,
             kind == LATENTS_KEY ? 1 : layer.query_heads);
}

void vulkan_store_latents(Instance *instance, const Matrix *matrix, const Mla *attention) {
    Vulkan *vulkan = (Vulkan *)instance;
    (void)matrix;
    part_latents(vulkan, attention, LATENTS_KEY);
    vulkan_norm(vulkan, NORM_OF_PRODUCT,
                (NormArguments){vulkan->product,
                                .norm = shader_norm(vulkan, &attention->query_norm),
                                .normed = address_of_view(vulkan, attention->query_latents),
                                .width = attention->query_map->inputs});
}

// Each head's part of the first work memory, by its own map.
static void map_heads(Vulkan *vulkan, const MatrixGroup *maps, Address target,
                      int32_t head_stride) {
    GemmArguments arguments = {
        .source = address_of(vulkan, vulkan->work[0]),
        .target = target,
        .row_count = vulkan->batch.row_count,
        .target_stride = maps->count * head_stride,
        .target_head_stride = head_stride,
    };
    vulkan_multiply(
        vulkan, &maps->member,
        (VulkanGemm){{.kind = FINISH_ACTIVATION, .routing = ROUTING_HEADS}, arguments, 0});
}

void vulkan_attend_mla(Instance *instance, const Matrix *matrix, const Mla *attention,
                       View output) {
    Vulkan *vulkan = (Vulkan *)instance;
    (void)matrix;
    AttentionLayer layer = paged_layer(vulkan, attention->layer);
    Address queries = address_of(vulkan, vulkan->work[1]);
    if (attention->query_map == NULL) {
        part_latents(vulkan, attention, LATENTS_KEY);
    }
    part_latents(vulkan, attention, LATENTS_QUERIES);
    map_heads(vulkan, attention->key_maps, queries, layer.kernel.head_size);
    attend_tiles(vulkan, &layer,
                 (AttentionArguments){.queries = queries,
                                      .target = address_of(vulkan, vulkan->work[0]),
                                      .window = instance->limits.attention[attention->layer].window,
                                      .is_latent = true,
                                      .scale = attention->scale});
    map_heads(vulkan, attention->value_maps, address_of_view(vulkan, output),
              attention->value_maps->member.outputs);
}

static void turn_keys(Vulkan *vulkan, const BlockMove *moves, int32_t count) {
    const StepLimits *limits = &vulkan->base.limits;
    stream_copy(vulkan->stream, vulkan->moves, moves, count * sizeof *moves);
    bool is_beside = false;
    for (int32_t i = 0; i < limits->attention_count; i++) {
        AttentionLayer layer = paged_layer(vulkan, i);
        MoveArguments arguments = {layer.cache,
                                   {layer.rope.frequencies, .scale = 1, layer.rope.pairs},
                                   address_of(vulkan, vulkan->moves)};
        layer.kernel.shader = SHADER_turn_keys;
        layer.kernel.kind = limits->attention[i].latent_size > 0;
        if (layer.rope.frequencies != 0) {
            DISPATCH(vulkan, layer.kernel, arguments, count, layer.cache.kv_heads,
                     limits->block_size, is_beside);
            is_beside = true;
        }
    }
}

void vulkan_move_blocks(Instance *instance, const BlockMove *moves, int32_t count) {
    Vulkan *vulkan = (Vulkan *)instance;
    size_t bytes = instance->page_bytes;
    bool is_beside = false;
    bool turns = false;
    for (const BlockMove *move = moves; move < moves + count; move++) {
        for (int32_t row = 0; row < instance->kv_rows && move->to != move->from; row++) {
            const char *pages = instance->kv_pool + (size_t)row * instance->kv_blocks * bytes;
            stream_move(vulkan->stream, pages + move->to * bytes, pages + move->from * bytes, bytes,
                        is_beside);
            is_beside = true;
        }
        turns |= move->distance != 0;
    }
    for (int32_t first = 0; turns && first < count; first += VULKAN_MOST_MOVES) {
        turn_keys(vulkan, moves + first, MIN(count - first, VULKAN_MOST_MOVES));
    }
}
