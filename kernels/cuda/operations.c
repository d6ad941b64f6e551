// Chooses the kernels for each operation of a step.
#include "kernels/cuda/operations.h"

#include "kernels/cuda/gemm/cublas.h"
#include "kernels/cuda/gemm/tiling.h"
#include "kernels/cuda/load/weights.h"
#include "kernels/cuda/runtime/lora.h"
#include "kernels/cuda/runtime/step.h"

// Returns the number of splits in the output.
static int32_t run_gemm(Gpu *gpu, Gemm gemm) {
    GemmTiling tiling =
        cublas_takes(gpu, &gemm) ? (GemmTiling){gemm.rows, 1} : tiling_choose(gpu, &gemm);
    gemm.has_one_row = gpu->step.has_one_row;
    launch_gemm(gpu, &gemm, tiling);
    return tiling.splits;
}

// The same, with each row's adapter.
static int32_t run_adapted(Gpu *gpu, LoraProduct product) {
    product.product_splits = run_gemm(gpu, product.gemm);
    if (gpu->base.adapts) {
        gpu_lora_add(gpu, &product);
    }
    return product.product_splits;
}

// Of the step's rows, into gpu->products.
static Gemm plain_gemm(const Gpu *gpu, View input, const Matrix *matrix) {
    return (Gemm){.kind = GEMM_PLAIN,
                  .matrix = gpu_matrix(matrix),
                  .input = view_address(input),
                  .output = gpu->products,
                  .rows = gpu->step.row_count,
                  .scale = 1};
}

// From one of gpu->grouped_rows to the other.
static Gemm grouped_gemm(const Gpu *gpu, const MatrixGroup *group, int32_t from, int32_t rows) {
    return (Gemm){.kind = GEMM_PLAIN,
                  .matrix = gpu_group(group),
                  .input = gpu->grouped_rows[from],
                  .output = gpu->grouped_rows[1 - from],
                  .rows = rows,
                  .scale = 1,
                  .tiles = gpu->grouped_tiles};
}

static void run_grouped(Gpu *gpu, Gemm gemm, int32_t tile_rows) {
    gemm.has_one_row = gpu->step.has_one_row;
    launch_gemm(gpu, &gemm, (GemmTiling){tile_rows, 1});
}

static void embed(Instance *instance, const Matrix *table, const ResidualUpdate *update) {
    launch_embed((Gpu *)instance, gpu_matrix(table), update);
}

// Only GEMM_LOGITS can write rows that are no multiple of 8 wide.
static void project(Instance *instance, View input, const Matrix *matrix) {
    Gpu *gpu = (Gpu *)instance;
    Gemm gemm = plain_gemm(gpu, input, matrix);
    gemm.kind = matrix->outputs % BACKEND_WIDTH_UNIT == 0 ? GEMM_PLAIN : GEMM_LOGITS;
    gpu->product_splits = run_adapted(gpu, (LoraProduct){matrix, .gemm = gemm});
}

static void clip_input(Instance *instance, View input, const Matrix *matrix) {
    launch_clip_input((Gpu *)instance, matrix, view_address(input));
}

static void clip_product(Instance *instance, const Matrix *matrix) {
    Gpu *gpu = (Gpu *)instance;
    launch_clip_product(gpu, matrix, gpu->product_splits);
    gpu->product_splits = 1;
}

// For a kernel that takes a product with one split.
static void join_splits(Gpu *gpu, int32_t width) {
    if (gpu->product_splits > 1) {
        launch_activation(gpu, width, gpu->product_splits, ACTIVATION_NONE, gpu->products);
        gpu->product_splits = 1;
    }
}

static void rope_and_store(Instance *instance, const Attention *attention) {
    Gpu *gpu = (Gpu *)instance;
    launch_rope_and_store_kv(gpu, gpu->product_splits, attention);
}

static void attend(Instance *instance, const Attention *attention, View output) {
    Gpu *gpu = (Gpu *)instance;
    const AttentionPlan *plan = &gpu->step.attention[gpu->layer_plans[attention->layer]];
    if (gpu_shares_prefixes(gpu, gpu_attention_shape(gpu, attention->layer))) {
        launch_shared_prefix_attention(gpu, attention);
    }
    if (plan->span_count > 0) {
        launch_paged_attention_decode(gpu, attention, view_address(output));
    }
    if (plan->tile_count == 0) {
        return;
    }
    Format format = instance->limits.kv_format;
    bool is_halved = attention_is_halved(&instance->limits.attention[attention->layer]);
    if (gpu->device->hopper && !gpu->device->deterministic && format != FORMAT_F32 &&
        !(is_halved && format == FORMAT_FP8)) {
        launch_flash_attention_prefill_hopper(gpu, attention, view_address(output));
    } else {
        launch_flash_attention_prefill(gpu, attention, view_address(output));
    }
}

static void attend_encoder(Instance *instance, const EncoderAttention *attention, View output) {
    Gpu *gpu = (Gpu *)instance;
    int32_t size = attention->head_size;
    join_splits(gpu, 3 * attention->heads * size);
    if (attention->rope.pairs > 0) {
        launch_encoder_rope(gpu, attention);
    }
    if (gpu->device->hopper && size <= ENCODER_HOPPER_HEAD_SIZE) {
        launch_encoder_attention_hopper(gpu, attention, view_address(output));
    } else {
        launch_encoder_attention(gpu, attention, view_address(output));
    }
}

static void store_latents(Instance *instance, const Matrix *matrix, const Mla *attention) {
    Gpu *gpu = (Gpu *)instance;
    launch_store_latents(gpu, &(MlaPass){.attention = attention,
                                         .splits = gpu->product_splits,
                                         .width = matrix->outputs});
}

// From one of gpu->grouped_rows to the other.
static void map_heads(Gpu *gpu, const MlaPass *pass, const MatrixGroup *maps, int32_t from) {
    Gemm gemm = grouped_gemm(gpu, maps, from, maps->count * pass->head_rows);
    run_grouped(gpu, gemm, pass->tile_rows);
    if (gpu->base.adapts) {
        gpu_lora_add(gpu, &(LoraProduct){&maps->member, gemm, .members = maps->count});
    }
}

static void attend_mla(Instance *instance, const Matrix *matrix, const Mla *attention,
                       View output) {
    Gpu *gpu = (Gpu *)instance;
    int32_t rows = gpu->step.row_count;
    MlaPass pass = {
        .attention = attention,
        .width = matrix->outputs,
        .tile_rows =
            tiling_grouped_rows(gpu, attention->key_maps, attention->value_maps, rows, rows),
    };
    pass.splits = gpu->product_splits;
    pass.head_rows = ROUND_UP(rows, pass.tile_rows);
    launch_split_heads(gpu, &pass);
    map_heads(gpu, &pass, attention->key_maps, 0);
    launch_mla_attention(gpu, &pass);
    map_heads(gpu, &pass, attention->value_maps, 1);
    launch_join_heads(gpu, &pass, view_address(output));
}

static void project_steps(Instance *instance, View input, const Matrix *matrix) {
    Gpu *gpu = (Gpu *)instance;
    Gemm gemm = plain_gemm(gpu, input, matrix);
    const GpuMatrix *own = gemm.matrix;
    bool is_plain = !own->is_packed && own->fp8_scales == NULL && own->bias == NULL;
    bool is_small = gemm.rows == BACKEND_WIDTH_UNIT && own->inputs <= LINEAR_MOST_STEP_INPUTS;
    bool is_left = is_plain && is_small && gpu->step.only_decodes && !gpu->device->deterministic &&
                   !instance->adapts;
    gpu->step_input = is_left ? gemm.input : NULL;
    gemm.output = gpu->steps;
    gpu->step_splits = is_left ? 0 : run_adapted(gpu, (LoraProduct){matrix, .gemm = gemm});
}

static void attend_linear(Instance *instance, const Matrix *matrix,
                          const LinearAttention *attention, View output) {
    Gpu *gpu = (Gpu *)instance;
    int32_t keys = attention->layout.shape.key_size;
    LinearPass pass = {attention, .width = matrix->outputs};
    bool has_chunks = gpu->step.delta.chunk_count > 0;
    bool finishes = !has_chunks && attention->rule != LINEAR_MAMBA2;
    if (has_chunks) {
        join_splits(gpu, pass.width);
    }
    // In Mamba-2 each key's part of the output is its own, so many keys take two passes.
    while (pass.first_key + pass.key_count < keys) {
        pass.first_key += pass.key_count;
        pass.key_count = MIN(keys - pass.first_key, LAYER_MAX_DELTA_SIZE);
        bool is_last = pass.first_key + pass.key_count == keys;
        pass.output = is_last ? view_address(output) : gpu->first_pass_rows;
        if (gpu->step.has_decodes || !has_chunks) {
            launch_linear_recurrent(gpu, &pass, finishes);
        }
        if (has_chunks) {
            launch_linear_chunked(gpu, &pass);
        }
    }
    if (!finishes) {
        launch_gated_norm(gpu, &pass);
    }
}

static void convolve(Instance *instance, const Convolution *convolution, View output) {
    Gpu *gpu = (Gpu *)instance;
    launch_causal_conv1d(gpu, gpu->product_splits, convolution, view_address(output));
}

static void activate(Instance *instance, const Matrix *matrix, Activation activation, View output) {
    Gpu *gpu = (Gpu *)instance;
    launch_activation(gpu, matrix->outputs, gpu->product_splits, activation, view_address(output));
}

static void add_given(Instance *instance, int32_t offset, View residual) {
    launch_add_given((Gpu *)instance, offset, view_address(residual));
}

static void add_positions(Instance *instance, View positions, View residual) {
    launch_add_positions((Gpu *)instance, view_address(positions), view_address(residual));
}

static void post_norm(Instance *instance, int32_t width, const ResidualUpdate *update) {
    launch_add_layer_norm((Gpu *)instance, width, 0, update);
}

static void normalize(Instance *instance, View input, Format format, int32_t width,
                      const Norm *norm, View output) {
    launch_normalize((Gpu *)instance, view_address(input), format, width, norm,
                     view_address(output));
}

static void apply_glu(Instance *instance, const Matrix *matrix, Glu glu, View output) {
    Gpu *gpu = (Gpu *)instance;
    Gemm product = plain_gemm(gpu, (View){0}, matrix);
    launch_glu(gpu, &product, gpu->product_splits, glu, view_address(output));
}

static void modulate(Instance *instance, const Matrix *matrix, const LayerEmbedding *embedding,
                     View output) {
    Gpu *gpu = (Gpu *)instance;
    launch_modulate(gpu, matrix->outputs, gpu->product_splits, embedding, view_address(output));
}

static void add_product(Instance *instance, const Matrix *matrix, const ResidualUpdate *update) {
    Gpu *gpu = (Gpu *)instance;
    if (update->norm.bias.buffer != NULL && update->output_norm.weight.buffer == NULL &&
        update->gain.buffer == NULL && matrix->outputs <= ENCODER_MAX_HIDDEN) {
        launch_add_layer_norm(gpu, matrix->outputs, gpu->product_splits, update);
    } else {
        launch_update_residual(gpu, matrix->outputs, gpu->product_splits, update);
    }
}

static void project_activated(Instance *instance, View input, const Matrix *matrix,
                              Activation activation, View output) {
    Gpu *gpu = (Gpu *)instance;
    Gemm gemm = plain_gemm(gpu, input, matrix);
    if (activation == ACTIVATION_GELU && gpu->device->hopper && !gemm.matrix->is_packed &&
        gemm.matrix->fp8_scales == NULL && matrix->outputs % BACKEND_WIDTH_UNIT == 0 &&
        !instance->adapts) {
        gemm.applies_gelu = true;
        gemm.output = view_address(output);
        run_gemm(gpu, gemm);
    } else {
        project(instance, input, matrix);
        activate(instance, matrix, activation, output);
    }
}

static void project_glu(Instance *instance, View input, const Matrix *matrix, Glu glu,
                        View output) {
    Gpu *gpu = (Gpu *)instance;
    Gemm gemm = plain_gemm(gpu, input, matrix);
    if (instance->adapts) {
        gemm.glu = glu;
        run_adapted(gpu, (LoraProduct){matrix, gemm, .gated = view_address(output)});
    } else if (gemm.matrix->is_interleaved && !cublas_takes(gpu, &gemm)) {
        gemm.kind = GEMM_GLU;
        gemm.glu = glu;
        gemm.output = view_address(output);
        run_gemm(gpu, gemm);
    } else {
        project(instance, input, matrix);
        apply_glu(instance, matrix, glu, output);
    }
}

// The kernel that adds the product also applies the norm.
static void project_residual(Instance *instance, View input, const Matrix *matrix,
                             const ResidualUpdate *update) {
    project(instance, input, matrix);
    add_product(instance, matrix, update);
}

// The kernel for a few rows sums in another order than a GEMM does, and takes rows of one width.
static void route(Gpu *gpu, View input, const Moe *experts, int32_t tile_rows) {
    Gemm routing = plain_gemm(gpu, moe_router_input(experts, input), experts->router);
    if (routing.rows == BACKEND_WIDTH_UNIT && !routing.matrix->is_packed &&
        !gpu->device->deterministic && !gpu->base.adapts &&
        routing.matrix->inputs == experts->gate_up->member.inputs) {
        launch_route_few_rows(gpu, experts, input, tile_rows);
        return;
    }
    routing.kind = GEMM_LOGITS;
    routing.output = gpu->router_logits;
    run_adapted(gpu, (LoraProduct){experts->router, .gemm = routing});
    launch_route(gpu, experts, view_address(input), tile_rows);
}

// Returns the chosen experts' outputs.
static const void *run_experts(Gpu *gpu, View input, const Moe *experts) {
    int32_t count = gpu->base.limits.experts;
    int32_t choices = gpu->step.row_count * gpu->base.limits.experts_per_token;
    int32_t tile_rows = tiling_grouped_rows(gpu, experts->gate_up, experts->down,
                                            (double)choices / count, gpu->step.row_count);
    Gemm unsorted = plain_gemm(gpu, input, &experts->gate_up->member);
    bool is_fp8 = unsorted.matrix->fp8_scales != NULL;
    if (is_fp8) { // Each row once, and not once for each of its experts.
        launch_quantize_fp8(gpu, &unsorted);
    }
    route(gpu, input, experts, tile_rows);

    // Each expert that is chosen may leave one tile part empty.
    int32_t rows = MIN(choices, count + choices / tile_rows) * tile_rows;
    rows += experts->shared.is_member ? ROUND_UP(gpu->step.row_count, tile_rows) : 0;
    Gemm gate_up = grouped_gemm(gpu, experts->gate_up, 0, rows);
    bool is_fused = gate_up.matrix->is_interleaved;
    gate_up.kind = is_fused ? GEMM_GLU : GEMM_PLAIN;
    gate_up.glu = experts->glu;
    gate_up.input_scales = is_fp8 ? gpu->sorted_scales : NULL;
    run_grouped(gpu, gate_up, tile_rows);
    if (experts->activation != ACTIVATION_NONE) {
        launch_grouped_activation(gpu, &gate_up, experts->activation, gpu->grouped_rows[0]);
    } else if (!is_fused) {
        launch_glu(gpu, &gate_up, 1, experts->glu, gpu->grouped_rows[0]);
    }
    Gemm down = grouped_gemm(gpu, experts->down, is_fused, rows);
    down.follows_grouped = true;
    run_grouped(gpu, down, tile_rows);
    return down.output;
}

static void run_moe(Instance *instance, View input, const Moe *experts,
                    const ResidualUpdate *update) {
    Gpu *gpu = (Gpu *)instance;
    const SharedExpert *shared = &experts->shared;
    LoraProduct apart = {shared->down, .gemm = plain_gemm(gpu, shared->input, shared->down)};
    int32_t shared_splits = shared->down != NULL ? run_adapted(gpu, apart) : 0;
    launch_combine_experts(gpu, experts, run_experts(gpu, input, experts), shared_splits, update);
}

static void sum_experts(Instance *instance, View input, const Moe *experts, View output) {
    Gpu *gpu = (Gpu *)instance;
    launch_sum_experts(gpu, experts->down->member.outputs, run_experts(gpu, input, experts),
                       view_address(output));
}

static void keep_sampled_rows(Instance *instance, const ViewRows *views, int32_t count) {
    Gpu *gpu = (Gpu *)instance;
    GpuStep *step = &gpu->step;
    if (!step->drops_rows) {
        return;
    }
    for (int32_t i = 0; i < count && step->sample_count > 0; i++) {
        void *rows = view_address(views[i].view);
        size_t bytes = step->sample_count * views[i].row_bytes;
        launch_gather_samples(gpu, rows, views[i].row_bytes, 0, step->sample_count);
        gpu_check(
            gpu->device,
            cudaMemcpyAsync(rows, gpu->products, bytes, cudaMemcpyDefault, gpu->device->stream),
            "move rows");
    }
    step->row_count = ROUND_UP(MAX(step->sample_count, 1), BACKEND_WIDTH_UNIT);
    step->live_rows++;
    step->has_dropped_rows = true;
}

static void project_logits(Instance *instance, View input, const Matrix *matrix, float scale,
                           int32_t first, int32_t count, View logits) {
    Gpu *gpu = (Gpu *)instance;
    size_t row_bytes = format_bytes(instance->activation_format, gpu_matrix(matrix)->inputs);
    launch_gather_samples(gpu, view_address(input), row_bytes, first, count);
    Gemm gemm = {GEMM_LOGITS, gpu_matrix(matrix), gpu->products, view_address(logits),
                 count,       .scale = scale};
    run_adapted(gpu, (LoraProduct){matrix, gemm, .has_samples = true, .first_sample = first});
    if (instance->limits.logit_cap != 0) {
        launch_cap_logits(gpu, view_address(logits), (size_t)count * matrix->outputs);
    }
}

static void sample(Instance *instance, int32_t first, int32_t count, View logits) {
    launch_sample((Gpu *)instance, first, count, view_address(logits));
}

static void pool(Instance *instance, View input, const PoolingHead *head) {
    Gpu *gpu = (Gpu *)instance;
    if (gpu->step.pool_count > 0) {
        launch_pool(gpu, view_address(input), head);
    }
}

static void copy_rows(Instance *instance, const RowCopy *copy) {
    launch_copy_rows((Gpu *)instance, copy);
}

static void draft(Instance *instance, View logits, int32_t width, View ids, int32_t index) {
    launch_draft((Gpu *)instance, view_address(logits), width, view_address(ids), index);
}

static void advance(Instance *instance) {
    launch_move_rows((Gpu *)instance, false);
}

static void accept_drafts(Instance *instance, const DraftFeatures *features) {
    launch_accept((Gpu *)instance, features);
}

static void set_history(Instance *instance, int32_t slot, const int32_t *tokens,
                        int32_t prompt_count, int32_t count) {
    launch_set_history((Gpu *)instance, slot, tokens, prompt_count, count);
}

static void read_clock(Instance *instance, uint64_t *nanoseconds) {
    launch_read_clock(gpu_enter(instance), nanoseconds);
}

static bool turn_alike(const AttentionSpec *one, const AttentionSpec *other) {
    return one->kv_heads == other->kv_heads && one->head_size == other->head_size &&
           one->latent_size == other->latent_size &&
           view_address(one->rope.frequencies) == view_address(other->rope.frequencies);
}

// One launch copies whole pages. A shift takes one for each run of rows that turn alike.
static void move_blocks(Instance *instance, const BlockMove *moves, int32_t count) {
    Gpu *gpu = gpu_enter(instance);
    const AttentionSpec *end = gpu->base.limits.attention + gpu->base.limits.attention_count;
    bool shifts = false;
    for (int32_t i = 0; i < count; i++) {
        shifts |= moves[i].distance != 0;
    }
    if (!shifts) {
        int32_t token_numbers =
            (int32_t)(step_page_numbers(&instance->limits) / instance->limits.block_size);
        AttentionSpec page = {
            .kv_heads = 1, .head_size = token_numbers, .latent_size = token_numbers};
        launch_move_blocks(gpu, &page, gpu->base.kv_rows, moves, count);
        return;
    }
    INVARIANT(gpu->base.group_count <= 1);
    for (const AttentionSpec *spec = gpu->base.limits.attention; spec < end;) {
        int32_t rows = 1;
        while (spec + rows < end && spec[rows].row == spec->row + rows &&
               turn_alike(spec, spec + rows)) {
            rows++;
        }
        launch_move_blocks(gpu, spec, rows, moves, count);
        spec += rows;
    }
}

const InstanceOperations gpu_operations = {
    .close = gpu_close,
    .load_matrix = gpu_load_matrix,
    .load_matrix_group = gpu_load_matrix_group,
    .prepare = gpu_prepare,
    .plan = gpu_plan,
    .run = gpu_run,
    .fence = gpu_fence,
    .wait = gpu_wait,
    .set_history = set_history,
    .set_masks = gpu_set_masks,
    .read_clock = read_clock,
    .gemm = project,
    .activate = activate,
    .glu = apply_glu,
    .modulate = modulate,
    .add_product = add_product,
    .rope_and_store = rope_and_store,
    .attend_encoder = attend_encoder,
    .store_latents = store_latents,
    .attend_mla = attend_mla,
    .convolve = convolve,
    .clip_input = clip_input,
    .clip_product = clip_product,
    .normalize = normalize,
    .add_given = add_given,
    .add_positions = add_positions,
    .post_norm = post_norm,
    .pool = pool,
    .embed = embed,
    .run_moe = run_moe,
    .sum_experts = sum_experts,
    .attend = attend,
    .attend_linear = attend_linear,
    .project_steps = project_steps,
    .project_logits = project_logits,
    .sample = sample,
    .move_blocks = move_blocks,
    .copy_rows = copy_rows,
    .draft = draft,
    .advance = advance,
    .drafts = gpu_drafts,
    .void_draft = gpu_void_draft,
    .accept = accept_drafts,
};

const Fusions gpu_fusions = {
    .embed = embed,
    .project = project_activated,
    .project_glu = project_glu,
    .project_residual = project_residual,
    .run_moe = run_moe,
    .keep_sampled_rows = keep_sampled_rows,
};
