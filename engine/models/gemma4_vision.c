// Gemma 4's pictures. Each is scaled to fill a budget of rows, in its own shape. The encoder's
// layers are like the text model's, with RoPE by rows and columns, and a row is the mean of 3 x 3
// patches. The unified model has no layers there: it maps such a square's pixels straight to a row.
#include <math.h>

#include "config/base/numbers.h"
#include "engine/architecture/fields.h"
#include "engine/image/description.h"
#include "engine/models/gemma3.h"

enum {
    MOST_ROWS = 1120,
    MOST_UNIFIED_PATCH = 128,
    LINEAR = TENSOR_CLIPPED | TENSOR_NEVER_FP8,
};

// clang-format off
#define PROJECTOR \
    {ROLE_PROJECTOR, "model.embed_vision.embedding_projection.", "mm.input_projection.", \
     {DIM_TEXT, DIM_HIDDEN}, DIM_NONE, TENSOR_AT_TOP}

static const TensorSpec TENSORS[] = {
    {ROLE_PATCHES, "patch_embedder.input_proj.", "patch_embd.",
     {DIM_HIDDEN, DIM_PATCH}, DIM_NONE, TENSOR_ANY_SHAPE},
    {ROLE_AXIS_POSITIONS, "patch_embedder.position_embedding_table", "position_embd.",
     {DIM_TWO, DIM_POSITIONS, DIM_HIDDEN}, DIM_NONE, 0},
    {ROLE_MIXER_NORM, "input_layernorm.", "ln1.", {DIM_HIDDEN}, DIM_NONE, 0},
    {ROLE_QUERY, "self_attn.q_proj.", "attn_q.",
     {DIM_MIXED, DIM_HIDDEN}, DIM_MIXED, LINEAR | TENSOR_AXIAL},
    {ROLE_KEY, "self_attn.k_proj.", "attn_k.",
     {DIM_MIXED, DIM_HIDDEN}, DIM_MIXED, LINEAR | TENSOR_AXIAL},
    {ROLE_VALUE, "self_attn.v_proj.", "attn_v.", {DIM_MIXED, DIM_HIDDEN}, DIM_MIXED, LINEAR},
    {ROLE_QUERY_NORM, "self_attn.q_norm.", "attn_q_norm.", {DIM_HEAD}, DIM_NONE, TENSOR_AXIAL},
    {ROLE_KEY_NORM, "self_attn.k_norm.", "attn_k_norm.", {DIM_HEAD}, DIM_NONE, TENSOR_AXIAL},
    {ROLE_OUTPUT, "self_attn.o_proj.", "attn_out.", {DIM_HIDDEN, DIM_MIXED}, DIM_MIXED, LINEAR},
    {ROLE_MIXER_OUTPUT_NORM, "post_attention_layernorm.", "attn_post_norm.",
     {DIM_HIDDEN}, DIM_NONE, 0},
    {ROLE_FEED_FORWARD_NORM, "pre_feedforward_layernorm.", "ln2.", {DIM_HIDDEN}, DIM_NONE, 0},
    {ROLE_GATE, "mlp.gate_proj.", "ffn_gate.", {DIM_MLP, DIM_HIDDEN}, DIM_MLP, LINEAR},
    {ROLE_UP, "mlp.up_proj.", "ffn_up.", {DIM_MLP, DIM_HIDDEN}, DIM_MLP, LINEAR},
    {ROLE_DOWN, "mlp.down_proj.", "ffn_down.", {DIM_HIDDEN, DIM_MLP}, DIM_MLP, LINEAR},
    {ROLE_FEED_FORWARD_OUTPUT_NORM, "post_feedforward_layernorm.", "ffn_post_norm.",
     {DIM_HIDDEN}, DIM_NONE, 0},
    {ROLE_POOLED_BIAS, "std_bias", "std_bias", {DIM_HIDDEN}, DIM_NONE, 0},
    {ROLE_POOLED_SCALE, "std_scale", "std_scale", {DIM_HIDDEN}, DIM_NONE, 0},
    PROJECTOR,
    {0},
};

static const TensorSpec UNIFIED_TENSORS[] = {
    {ROLE_PATCH_NORM, "patch_ln1.", "patch_norm.1.", {DIM_PATCH}, DIM_NONE, TENSOR_BIAS},
    {ROLE_PATCHES, "patch_dense.", "patch_embd.", {DIM_HIDDEN, DIM_PATCH}, DIM_NONE, TENSOR_BIAS},
    {ROLE_FINAL_NORM, "patch_ln2.", "patch_norm.2.", {DIM_HIDDEN}, DIM_NONE, TENSOR_BIAS},
    {ROLE_AXIS_POSITIONS, "pos_embedding", "position_embd.",
     {DIM_POSITIONS, DIM_TWO, DIM_HIDDEN}, DIM_NONE, 0},
    {ROLE_PROJECTOR_NORM, "pos_norm.", "patch_norm.3.", {DIM_HIDDEN}, DIM_NONE, TENSOR_BIAS},
    PROJECTOR,
    {0},
};

// A folder has a matrix's bounds under its name, and its weights one level down.
#define WRAPPED(name) {name, name "linear."}
static const TensorAlias ALIASES[] = {
    WRAPPED("self_attn.q_proj."), WRAPPED("self_attn.k_proj."), WRAPPED("self_attn.v_proj."),
    WRAPPED("self_attn.o_proj."), WRAPPED("mlp.gate_proj."), WRAPPED("mlp.up_proj."),
    WRAPPED("mlp.down_proj."),
    {0},
};
// clang-format on

static Status read_vision(const json_t *vision, EncoderDescription *description, Error *error) {
    TRY(field_only(vision, "hidden_activation", GEMMA_ACTIVATION, error));
    TRY(description_expect(vision, "num_key_value_heads", description->heads, error));
    TRY(description_expect(vision, "head_dim", description->hidden / description->heads, error));
    return field_positive(field_get(vision, "rope_parameters"), "rope_theta",
                          &description->rope_theta, error);
}

// A picture's rows take the per-layer embeddings of the padding token.
static Status complete(const json_t *config, EncoderDescription *description, Error *error) {
    description->activation = ACTIVATION_NONE; // Its MLPs are gated, whatever hidden_act says.
    TRY(error_wrap(error, read_vision(field_get(config, "vision_config"), description, error),
                   "vision_config"));
    return error_wrap(
        error, description_expect(field_get(config, "text_config"), "pad_token_id", 0, error),
        "text_config");
}

static Status complete_unified(const json_t *config, EncoderDescription *description,
                               Error *error) {
    Processor *processor = &description->processor;
    (void)config;
    processor->patch *= processor->merge;
    processor->merge = 1;
    if (processor->patch > MOST_UNIFIED_PATCH || processor->patch % 4 != 0 ||
        description->hidden % BACKEND_WIDTH_UNIT != 0) {
        return error_set(error, STATUS_UNSUPPORTED,
                         "model_patch_size must be a multiple of 4 up to %d, and mm_embed_dim one "
                         "of %d",
                         MOST_UNIFIED_PATCH, BACKEND_WIDTH_UNIT);
    }
    return STATUS_OK;
}

static Status read_settings(const json_t *settings, Processor *processor, Error *error) {
    int32_t patch = 16;
    int32_t merge = 3;
    TRY(field_integer(settings, "patch_size", 1, ENCODER_MAX_SIDE, &patch, error));
    TRY(field_integer(settings, "pooling_kernel_size", 1, ENCODER_MAX_SIDE, &merge, error));
    if (patch * merge != processor->patch * processor->merge) {
        return error_set(error, STATUS_INVALID,
                         "patch_size times pooling_kernel_size must be %d, to suit the model",
                         processor->patch * processor->merge);
    }
    return field_integer(settings, "max_soft_tokens", 1, MOST_ROWS, &processor->most_rows, error);
}

// A picture that would be less than a row thick is made one, and as long as its shape allows.
static ImageTiling plan(const Processor *processor, Size size) {
    int32_t unit = processor->patch * processor->merge;
    int32_t most = processor->most_rows;
    double factor = sqrt((double)most * unit * unit / (double)size_area(size));
    Size rows = {(int32_t)(factor * size.width / unit), (int32_t)(factor * size.height / unit)};
    if (size_area(rows) == 0) {
        rows.width = MAX(MIN(size.width / size.height, most), 1);
        rows.height = MAX(MIN(size.height / size.width, most), 1);
    }
    return (ImageTiling){size, .overview = {rows.width * unit, rows.height * unit}};
}

static void spell(const Processor *processor, const ImageTiling *tiling, Bytes *text) {
    bytes_format(text, "<|image>");
    processor_spell_tile(processor, tiling->overview, text);
    bytes_format(text, "<image|>");
}

// clang-format off
#define PROCESSOR \
    {plan, spell, FILTER_BICUBIC, .token = "<|image|>", .patch = 16, .merge = 3, .most_rows = 280}

static const VisionFamily VISION = {
    .title = "Gemma 4",
    .projector_type = "gemma4v",
    .merge_key = "pooling_kernel_size",
    .prefixes = {"model.vision_tower."},
    .layer_prefix = "encoder.layers",
    .tensors = {TENSORS},
    .aliases = ALIASES,
    .layer = {.scale = 1, .qk_norm = true, .norms_values = true, .glu = GLU_GEGLU,
              .norms_outputs = true},
    .pools = true,
    .keeps_levels = true,
    .centers_levels = true,
    .defaults = {PROCESSOR, .layers = 16, .hidden = 768, .feed_forward = 3072, .heads = 12,
                 .norm_epsilon = 1e-6, .rope_theta = 100},
    .complete = complete,
    .read_settings = read_settings,
};

static const VisionFamily UNIFIED_VISION = {
    .title = "Gemma 4 unified",
    .projector_type = "gemma4uv",
    .merge_key = "pooling_kernel_size",
    .prefixes = {"model.vision_embedder."},
    .tensors = {UNIFIED_TENSORS},
    .pools = true,
    .keeps_levels = true,
    .defaults = {PROCESSOR, .hidden = 3840, .norm_epsilon = 1e-6},
    .complete = complete_unified,
    .read_settings = read_settings,
};
// clang-format on

const Family gemma4_family = {"gemma4", .is_tied = true, .text_type = "gemma4_text",
                              .vision = &VISION};
const Family gemma4_unified_family = {"gemma4_unified", .is_tied = true,
                                      .text_type = "gemma4_unified_text",
                                      .vision = &UNIFIED_VISION};
