// Qwen3.5's pictures, as in Qwen3-VL (arXiv 2511.21631): a picture is one tile, of about its own
// size. The encoder turns half of each head by a patch's row and half by its column, and the text
// model turns a picture's tokens by theirs too (M-RoPE).
#include "config/base/field.h"
#include "config/base/numbers.h"
#include "engine/image/description.h"

enum {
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

const VisionFamily qwen3_5_vision = {
    .title = "Qwen3.5",
    .projector_type = "qwen3vl_merger",
    .merge_key = "spatial_merge_size",
    .prefixes = {"model.visual."},
    .layer_prefix = "blocks",
    .tensors = TENSORS,
    .has_patch_convolution = true,
    .aligns_corners = true,
    .rope_theta = 1e4,
    .defaults = {{plan, spell, FILTER_BICUBIC, .token = "<|image_pad|>", .patch = 16, .merge = 2,
                  .has_places = true, .most_rows = 4096, .least_pixels = 256 * 256,
                  .most_pixels = 2048 * 2048},
                 .layers = 27,
                 .hidden = 1152,
                 .feed_forward = 4304,
                 .heads = 16,
                 .norm_epsilon = 1e-6,
                 .activation = ACTIVATION_GELU_TANH,
                 .projector_activation = ACTIVATION_GELU},
    .read_settings = read_settings,
};
