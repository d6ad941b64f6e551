// Qwen3-VL (arXiv 2511.21631): a picture is one tile, of about its own size. The encoder turns half
// of each head by a patch's row and half by its column, and the text model, a Qwen3, turns a
// picture's tokens by theirs too (M-RoPE). Some of the encoder's inner layers have projectors,
// whose rows are added after the text model's first layers (DeepStack). Qwen3.5 has all but those.
#include "engine/models/qwen3_vl.h"

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "engine/architecture/fields.h"
#include "engine/image/description.h"
#include "engine/models/decoder.h"
#include "engine/models/gguf_config.h"

enum {
    MOST_SECTION = 64,
    IN_LAYER = TENSOR_BIAS | TENSOR_NEVER_FP8,
    AT_TOP = TENSOR_BIAS | TENSOR_AT_TOP,
};

// clang-format off
static const TensorSpec TENSORS[] = {
    {ROLE_PATCHES, "patch_embed.proj.", "patch_embd.",
     {DIM_HIDDEN, DIM_PATCH}, DIM_NONE, IN_LAYER | TENSOR_ANY_SHAPE},
    {ROLE_LATER_PATCHES, "", "patch_embd.weight.1",
     {DIM_HIDDEN, DIM_PATCH}, DIM_NONE, TENSOR_ANY_SHAPE},
    {ROLE_POSITIONS, "pos_embed.", "position_embd.", {DIM_POSITIONS, DIM_HIDDEN}, DIM_NONE, 0},
    {ROLE_MIXER_NORM, "norm1.", "ln1.", {DIM_HIDDEN}, DIM_NONE, IN_LAYER},
    {ROLE_QKV, "attn.qkv.", "attn_qkv.",
     {DIM_QKV_HEADS, DIM_HEAD, DIM_HIDDEN}, DIM_QKV_HEADS, IN_LAYER},
    {ROLE_OUTPUT, "attn.proj.", "attn_out.", {DIM_HIDDEN, DIM_MIXED}, DIM_MIXED, IN_LAYER},
    {ROLE_FEED_FORWARD_NORM, "norm2.", "ln2.", {DIM_HIDDEN}, DIM_NONE, IN_LAYER},
    {ROLE_UP, "mlp.linear_fc1.", "ffn_up.", {DIM_MLP, DIM_HIDDEN}, DIM_MLP, IN_LAYER},
    {ROLE_DOWN, "mlp.linear_fc2.", "ffn_down.", {DIM_HIDDEN, DIM_MLP}, DIM_MLP, IN_LAYER},
    {ROLE_FINAL_NORM, "merger.norm.", "post_ln.", {DIM_HIDDEN}, DIM_NONE, TENSOR_BIAS},
    {ROLE_PROJECTOR_UP, "model.visual.merger.linear_fc1.", "mm.0.",
     {DIM_PROJECTOR, DIM_MERGED}, DIM_PROJECTOR, AT_TOP},
    {ROLE_PROJECTOR, "model.visual.merger.linear_fc2.", "mm.2.",
     {DIM_TEXT, DIM_PROJECTOR}, DIM_PROJECTOR, AT_TOP},
    {0},
};

static const TensorSpec INNER_TENSORS[] = {
    {ROLE_PROJECTOR_NORM, "norm.", "norm.", {DIM_MERGED}, DIM_NONE, TENSOR_BIAS},
    {ROLE_PROJECTOR_UP, "linear_fc1.", "fc1.",
     {DIM_PROJECTOR, DIM_MERGED}, DIM_PROJECTOR, IN_LAYER},
    {ROLE_PROJECTOR, "linear_fc2.", "fc2.", {DIM_TEXT, DIM_PROJECTOR}, DIM_PROJECTOR, IN_LAYER},
    {0},
};
// clang-format on

// The published models allow more pixels than the encoder has room for.
static Status read_settings(const json_t *settings, Processor *processor, Error *error) {
    TRY(description_expect(settings, "patch_size", processor->patch, error));
    TRY(description_expect(settings, "merge_size", processor->merge, error));
    const json_t *size = field_get(settings, "size");
    TRY(field_positive(size, "shortest_edge", &processor->least_pixels, error));
    TRY(field_positive(size, "longest_edge", &processor->most_pixels, error));
    TRY(field_positive(settings, "min_pixels", &processor->least_pixels, error));
    TRY(field_positive(settings, "max_pixels", &processor->most_pixels, error));
    int32_t unit = processor->patch * processor->merge;
    double room = (double)ENCODER_MAX_PATCHES * processor->patch * processor->patch;
    processor->most_pixels = MIN(processor->most_pixels, room);
    processor->least_pixels = MIN(processor->least_pixels, processor->most_pixels);
    processor->most_rows = MAX((int32_t)(processor->most_pixels / unit / unit), 1);
    return STATUS_OK;
}

static ImageTiling plan(const Processor *processor, Size size) {
    return (ImageTiling){size,
                         .overview = processor_fit(processor, size, 0, processor->least_pixels,
                                                   processor->most_pixels)};
}

// The template writes the marks around it.
static void spell(const Processor *processor, const ImageTiling *tiling, Bytes *text) {
    processor_spell_tile(processor, tiling->overview, text);
}

const VisionFamily qwen3_vl_vision = {
    .title = "Qwen3-VL",
    .projector_type = "qwen3vl_merger",
    .merge_key = "spatial_merge_size",
    .prefixes = {"model.visual."},
    .layer_prefix = "blocks",
    .tensors = {TENSORS},
    .inner_tensors = INNER_TENSORS,
    .has_patch_convolution = true,
    .aligns_corners = true,
    .defaults = {{plan, spell, FILTER_BICUBIC, .token = "<|image_pad|>", .patch = 16, .merge = 2,
                  .has_places = true, .most_rows = 4096, .least_pixels = 256 * 256,
                  .most_pixels = 2048 * 2048},
                 .layers = 27,
                 .hidden = 1152,
                 .feed_forward = 4304,
                 .heads = 16,
                 .norm_epsilon = 1e-6,
                 .activation = ACTIVATION_GELU_TANH,
                 .projector_activation = ACTIVATION_GELU,
                 .rope_theta = 1e4},
    .read_settings = read_settings,
};

// The text model.

Status qwen3_vl_read_sections(const json_t *config, const int32_t usual[3], Rope *rope,
                              Error *error) {
    const json_t *fields =
        field_get(config, field_either(config, "rope_scaling", "rope_parameters"));
    const json_t *given = field_get(fields, "mrope_section");
    given = given != NULL ? given : field_get(config, "mrope_section");
    for (size_t i = 0; i < COUNT_OF(rope->sections); i++) {
        const json_t *item = json_array_get(given, i);
        json_int_t count = given != NULL ? json_integer_value(item) : usual[i];
        if ((given != NULL && !json_is_integer(item)) || count < 0 || count > MOST_SECTION) {
            return error_set(error, STATUS_INVALID,
                             "mrope_section must list three integers from 0 to %d", MOST_SECTION);
        }
        rope->sections[i] = (int32_t)count;
    }
    return STATUS_OK;
}

Status qwen3_vl_read_gguf(const Checkpoint *checkpoint, Error *error) {
    (void)error;
    const json_t *sections = gguf_config_get(checkpoint->metadata, "rope.dimension_sections");
    json_object_set_new(checkpoint->config, "mrope_section", json_deep_copy(sections));
    return STATUS_OK;
}

void qwen3_vl_describe_sections(const Architecture *architecture, json_t *entries) {
    const int32_t *sections = architecture->rope.sections;
    json_object_set_new(entries, "rope.dimension_sections",
                        json_pack("[iiii]", sections[0], sections[1], sections[2], 0));
}

// llama.cpp wants the count of the encoder's inner projectors here. Every published one has three.
static void describe(const Architecture *architecture, json_t *fields, json_t *entries) {
    (void)fields;
    qwen3_vl_describe_sections(architecture, entries);
    json_object_set_new(entries, "n_deepstack_layers", json_integer(3));
}

static Status list_layers(const json_t *config, Architecture *architecture, Error *error) {
    LayerShape layer = decoder_biases(&architecture->shape);
    layer.qk_norm = true;
    TRY(decoder_repeat_gqa(config, layer, architecture, error));
    return qwen3_vl_read_sections(config, (int32_t[]){24, 20, 20}, &architecture->rope, error);
}

static Status list_moe_layers(const json_t *config, Architecture *architecture, Error *error) {
    architecture->shape.router.renormalizes = true; // Whatever norm_topk_prob says.
    TRY(list_layers(config, architecture, error));
    return decoder_add_experts(config, architecture, error);
}

static const ConfigKey KEYS[] = {
    {"attention_bias", "attn_output.bias", TO_BOOLEAN(shape.attention_bias), KEY_IS_TENSOR},
    {0},
};

// clang-format off
static const TensorSpec STACKS[] = {
    {ROLE_STACKED_GATE_UP, "mlp.experts.gate_up_proj", "ffn_gate_up_exps.",
     {DIM_EXPERTS, DIM_TWO, DIM_EXPERT, DIM_HIDDEN}, DIM_EXPERT, TENSOR_MAY_BE_TRANSPOSED},
    {ROLE_STACKED_DOWN, "mlp.experts.down_proj", "ffn_down_exps.",
     {DIM_EXPERTS, DIM_HIDDEN, DIM_EXPERT}, DIM_EXPERT, TENSOR_MAY_BE_TRANSPOSED},
    {0},
};

const Family qwen3_vl_text_family = {
    .name = "qwen3_vl_text",
    .defaults = {
        .layers = 32, .hidden = 4096, .feed_forward = 22016, .query_heads = 32, .kv_heads = 32,
        .head_size = 128,
        .vocabulary = 151936, .context = 128000, .norm_epsilon = 1e-6, .rope_theta = 5e5,
    },
    .keys = {DECODER_KEYS, ROPE_KEYS, KEYS},
    .tensors = {DECODER_TENSORS},
    .list_layers = list_layers,
    .gguf = {"qwen3vl", .read = qwen3_vl_read_gguf, .describe = describe},
};

const Family qwen3_vl_moe_text_family = {
    .name = "qwen3_vl_moe_text",
    .defaults = {
        .layers = 24, .hidden = 2048, .feed_forward = 5632, .query_heads = 16, .kv_heads = 16,
        .vocabulary = 151936, .context = 128000, .norm_epsilon = 1e-6, .rope_theta = 5e5,
        .experts = 60, .experts_per_token = 4, .expert_width = 1408,
        .router = {.renormalizes = true, .scale = 1},
    },
    .keys = {DECODER_KEYS, ROPE_KEYS, EXPERT_KEYS, KEYS},
    .tensors = {STACKS, DECODER_TENSORS, EXPERT_TENSORS},
    .list_layers = list_moe_layers,
    .gguf = {"qwen3vlmoe", .read = qwen3_vl_read_gguf, .describe = describe},
};
// clang-format on

const Family qwen3_vl_family = {"qwen3_vl", .text_type = "qwen3_vl_text",
                                .vision = &qwen3_vl_vision};
const Family qwen3_vl_moe_family = {"qwen3_vl_moe", .text_type = "qwen3_vl_moe_text",
                                    .vision = &qwen3_vl_vision};
