// Gemma 3's pictures: SigLIP over one square, the mean of each 4 x 4 patches, a norm and a matrix.
#include <math.h>

#include "config/base/field.h"
#include "engine/image/description.h"

#define MARKER "<start_of_image>"

// clang-format off
static const TensorSpec PROJECTOR[] = {
    {ROLE_POOLED_NORM, "multi_modal_projector.mm_soft_emb_norm.", "mm.soft_emb_norm.",
     {DIM_HIDDEN}, DIM_NONE, TENSOR_AT_TOP | TENSOR_OFFSET},
    {ROLE_PROJECTOR, "multi_modal_projector.mm_input_projection_weight",
     "mm.input_projection.weight", {DIM_HIDDEN, DIM_TEXT}, DIM_NONE,
     TENSOR_AT_TOP | TENSOR_TRANSPOSED},
    {0},
};
// clang-format on

static Status complete(const json_t *config, EncoderDescription *description, Error *error) {
    Processor *processor = &description->processor;
    if (config == NULL) { // Most GGUF files' vocabularies end just before the usual token.
        processor->token = "<pad>";
        return STATUS_OK;
    }
    int32_t rows = 256;
    TRY(field_integer(config, "mm_tokens_per_image", 1, ENCODER_MAX_PATCHES, &rows, error));
    int32_t side = processor->tile / processor->patch;
    int32_t rows_a_side = (int32_t)sqrt(rows);
    processor->merge = side / rows_a_side;
    if (rows_a_side * rows_a_side != rows || side < rows_a_side || side % rows_a_side != 0) {
        return error_set(error, STATUS_INVALID,
                         "mm_tokens_per_image must be a square whose side divides %d", side);
    }
    return STATUS_OK;
}

static Status read_settings(const json_t *settings, Processor *processor, Error *error) {
    const json_t *size = field_get(settings, "size");
    TRY(error_wrap(error, description_expect(size, "width", processor->tile, error), "size"));
    return error_wrap(error, description_expect(size, "height", processor->tile, error), "size");
}

static ImageTiling plan(const Processor *processor, Size size) {
    return (ImageTiling){size, .overview = {processor->tile, processor->tile}};
}

static void spell(const Processor *processor, const ImageTiling *tiling, Bytes *text) {
    bytes_format(text, "\n\n" MARKER);
    processor_spell_tile(processor, tiling->overview, text);
    bytes_format(text, "<end_of_image>\n\n");
}

static const VisionFamily VISION = {
    .title = "Gemma 3",
    .projector_type = "gemma3",
    // Since version 5, transformers may write the shorter.
    .prefixes = {"vision_tower.vision_model.", "vision_tower."},
    .layer_prefix = "encoder.layers",
    .tensors = {PROJECTOR, SIGLIP_TENSORS},
    .has_patch_convolution = true,
    .pools = true,
    .defaults = {{plan, spell, FILTER_BILINEAR, .token = "<image_soft_token>", .marker = MARKER,
                  .patch = 16, .merge = 4, .tile = 224, .has_only_squares = true},
                 .layers = 12,
                 .hidden = 768,
                 .feed_forward = 3072,
                 .heads = 12,
                 .norm_epsilon = 1e-6,
                 .activation = ACTIVATION_GELU_TANH},
    .complete = complete,
    .read_settings = read_settings,
};

const Family gemma3_family = {"gemma3", .is_tied = true, .text_type = "gemma3_text",
                              .vision = &VISION};
