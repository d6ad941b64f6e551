// Idefics3 (arXiv 2408.12637) and SmolVLM (arXiv 2504.05299): SigLIP over square tiles, a pixel
// shuffle and one matrix, before a Llama.
#include "config/base/field.h"
#include "config/base/numbers.h"
#include "engine/image/description.h"

#define BORDER "<fake_token_around_image>"

// clang-format off
static const TensorSpec PROJECTOR[] = {
    {ROLE_PROJECTOR, "model.connector.modality_projection.proj.", "mm.model.fc.",
     {DIM_TEXT, DIM_MERGED}, DIM_NONE, TENSOR_AT_TOP},
    {0},
};
// clang-format on

static Status read_settings(const json_t *settings, Processor *processor, Error *error) {
    Status status = description_expect(field_get(settings, "max_image_size"), "longest_edge",
                                       processor->tile, error);
    TRY(error_wrap(error, status, "max_image_size"));
    status = field_integer(field_get(settings, "size"), "longest_edge", 1, ENCODER_MAX_SIDE,
                           &processor->longest_side, error);
    return error_wrap(error, status, "size");
}

// Gives the longer side this length, and the other the multiple of `unit` that keeps the shape.
static Size scale_to(Size size, int32_t longer, int32_t unit) {
    double ratio = (double)size.width / size.height;
    bool is_wide = size.width >= size.height;
    int32_t shorter = (int32_t)(is_wide ? longer / ratio : longer * ratio);
    shorter = MAX(ROUND_UP(shorter, unit), 1);
    return is_wide ? (Size){longer, shorter} : (Size){shorter, longer};
}

static ImageTiling plan(const Processor *processor, Size size) {
    int32_t tile = processor->tile;
    Size scaled = scale_to(size, processor->longest_side, 2);
    Size filled = scale_to(scaled, ROUND_UP(MAX(scaled.width, scaled.height), tile), tile);
    Size grid = {DIVIDE_UP(filled.width, tile), DIVIDE_UP(filled.height, tile)};
    bool splits = processor->splits && size_area(grid) > 1;
    return (ImageTiling){scaled, splits ? grid : (Size){0}, .overview = {tile, tile}};
}

static void spell(const Processor *processor, const ImageTiling *tiling, Bytes *text) {
    Size square = {processor->tile, processor->tile};
    for (int32_t row = 1; row <= tiling->grid.height; row++) {
        for (int32_t column = 1; column <= tiling->grid.width; column++) {
            bytes_format(text, BORDER "<row_%d_col_%d>", row, column);
            processor_spell_tile(processor, square, text);
        }
        bytes_format(text, row < tiling->grid.height ? "\n" : "\n\n");
    }
    bytes_format(text, BORDER "<global-img>");
    processor_spell_tile(processor, square, text);
    bytes_format(text, BORDER);
}

static const VisionFamily VISION = {
    .title = "SmolVLM",
    .projector_type = "idefics3",
    .merge_key = "scale_factor",
    .prefixes = {"model.vision_model."},
    .layer_prefix = "encoder.layers",
    .tensors = {PROJECTOR, SIGLIP_TENSORS},
    .has_patch_convolution = true,
    .defaults = {{plan, spell, FILTER_LANCZOS, .token = "<image>", .patch = 32, .merge = 2,
                  .tile = 224, .splits = true, .has_only_squares = true, .resizes_as_pillow = true},
                 .layers = 12,
                 .hidden = 1152,
                 .feed_forward = 3072,
                 .heads = 16,
                 .norm_epsilon = 1e-6,
                 .activation = ACTIVATION_GELU_TANH},
    .read_settings = read_settings,
};

const Family idefics3_family = {"idefics3", .text_type = "llama", .vision = &VISION};
const Family smolvlm_family = {"smolvlm", .text_type = "llama", .vision = &VISION};
