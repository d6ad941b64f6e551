// LFM2-VL (arXiv 2511.23404): SigLIP 2 over square tiles and an overview that keeps the image's
// shape, a pixel shuffle and a small MLP, before an LFM2.
#include <math.h>

#include "config/base/field.h"
#include "config/base/numbers.h"
#include "engine/image/description.h"

enum {
    MAX_TILES = 256,
};

// clang-format off
static const TensorSpec PROJECTOR[] = {
    {ROLE_PROJECTOR_NORM, "model.multi_modal_projector.layer_norm.", "mm.input_norm.",
     {DIM_MERGED}, DIM_NONE, TENSOR_AT_TOP | TENSOR_BIAS},
    {ROLE_PROJECTOR_UP, "model.multi_modal_projector.linear_1.", "mm.1.",
     {DIM_PROJECTOR, DIM_MERGED}, DIM_PROJECTOR, TENSOR_AT_TOP | TENSOR_STORED_BIAS},
    {ROLE_PROJECTOR, "model.multi_modal_projector.linear_2.", "mm.2.",
     {DIM_TEXT, DIM_PROJECTOR}, DIM_PROJECTOR, TENSOR_AT_TOP | TENSOR_STORED_BIAS},
    {0},
};
// clang-format on

static Status read_settings(const json_t *settings, Processor *processor, Error *error) {
    TRY(description_expect(settings, "encoder_patch_size", processor->patch, error));
    TRY(description_expect(settings, "downsample_factor", processor->merge, error));
    TRY(field_integer(settings, "tile_size", 1, ENCODER_MAX_SIDE, &processor->tile, error));
    TRY(field_integer(settings, "min_tiles", 1, MAX_TILES, &processor->least_tiles, error));
    TRY(field_integer(settings, "max_tiles", 1, MAX_TILES, &processor->most_tiles, error));
    TRY(field_integer(settings, "min_image_tokens", 1, ENCODER_MAX_PATCHES, &processor->least_rows,
                      error));
    TRY(field_integer(settings, "max_image_tokens", 1, ENCODER_MAX_PATCHES, &processor->most_rows,
                      error));
    TRY(field_positive(settings, "max_pixels_tolerance", &processor->tolerance, error));
    return field_boolean(settings, "use_thumbnail", &processor->adds_overview, error);
}

// Of the grids that come nearest the image's shape, the largest that it half fills.
static Size choose_grid(const Processor *processor, Size size) {
    double ratio = (double)size.width / size.height;
    double least_error = INFINITY;
    Size best = {0};
    for (int32_t count = processor->least_tiles; count <= processor->most_tiles; count++) {
        bool half_fills = 2 * size_area(size) > (int64_t)count * processor->tile * processor->tile;
        for (int32_t columns = 1; columns <= count; columns++) {
            Size grid = {columns, count / columns};
            double error = fabs(ratio - (double)grid.width / grid.height);
            if (size_area(grid) == count &&
                (error < least_error || (error == least_error && half_fills))) {
                least_error = error;
                best = grid;
            }
        }
    }
    return best;
}

static Size fit_overview(const Processor *processor, Size size) {
    int32_t unit = processor->patch * processor->merge;
    return processor_fit(processor, size, unit, (double)processor->least_rows * unit * unit,
                         (double)processor->most_rows * unit * unit);
}

static ImageTiling plan(const Processor *processor, Size size) {
    int32_t unit = processor->patch * processor->merge;
    Size rounded = processor_round(processor, size, processor->patch);
    bool is_large = (double)size_area(rounded) >
                    (double)processor->most_rows * unit * unit * processor->tolerance;
    Size grid = is_large && processor->splits ? choose_grid(processor, size) : (Size){0};
    bool splits = size_area(grid) > 1;
    return (ImageTiling){
        .scaled = size,
        .grid = splits ? grid : (Size){0},
        .overview = !splits || processor->adds_overview ? fit_overview(processor, size) : (Size){0},
    };
}

static void spell(const Processor *processor, const ImageTiling *tiling, Bytes *text) {
    bytes_format(text, "<|image_start|>");
    for (int32_t row = 1; row <= tiling->grid.height; row++) {
        for (int32_t column = 1; column <= tiling->grid.width; column++) {
            bytes_format(text, "<|img_row_%d_col_%d|>", row, column);
            processor_spell_tile(processor, (Size){processor->tile, processor->tile}, text);
        }
    }
    if (size_area(tiling->grid) > 0 && size_area(tiling->overview) > 0) {
        bytes_format(text, "<|img_thumbnail|>");
    }
    processor_spell_tile(processor, tiling->overview, text);
    bytes_format(text, "<|image_end|>");
}

static const VisionFamily VISION = {
    .title = "LFM2-VL",
    .projector_type = "lfm2",
    .merge_key = "downsample_factor",
    // Since version 5, transformers may write the shorter.
    .prefixes = {"model.vision_tower.vision_model.", "model.vision_tower."},
    .layer_prefix = "encoder.layers",
    .tensors = {PROJECTOR, SIGLIP_TENSORS},
    .defaults = {{plan, spell, FILTER_BILINEAR, .token = "<image>", .patch = 16, .merge = 2,
                  .tile = 512, .splits = true, .least_tiles = 2, .most_tiles = 10, .least_rows = 64,
                  .most_rows = 256, .tolerance = 2, .adds_overview = true},
                 .layers = 12,
                 .hidden = 768,
                 .feed_forward = 3072,
                 .heads = 12,
                 .norm_epsilon = 1e-6,
                 .activation = ACTIVATION_GELU_TANH,
                 .projector_activation = ACTIVATION_GELU},
    .read_settings = read_settings,
};

const Family lfm2_vl_family = {"lfm2_vl", .is_tied = true, .text_type = "lfm2", .vision = &VISION};
