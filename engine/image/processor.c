#include "engine/image/processor.h"

#include <math.h>
#include <stdlib.h>

#include "config/base/numbers.h"

int32_t processor_tile_rows(const Processor *processor, Size size) {
    int32_t unit = processor->patch * processor->merge;
    return (size.width / unit) * (size.height / unit);
}

int32_t processor_most_tile_rows(const Processor *processor) {
    bool has_squares = processor->has_only_squares || processor->splits;
    Size square = {processor->tile, processor->tile};
    return MAX(has_squares ? processor_tile_rows(processor, square) : 0, processor->most_rows);
}

Size processor_round(const Processor *processor, Size size, int32_t least_side) {
    int32_t unit = processor->patch * processor->merge;
    return (Size){MAX((int32_t)nearbyint((double)size.width / unit) * unit, least_side),
                  MAX((int32_t)nearbyint((double)size.height / unit) * unit, least_side)};
}

Size processor_fit(const Processor *processor, Size size, int32_t least_side, double least,
                   double most) {
    int32_t unit = processor->patch * processor->merge;
    double area = (double)size_area(size);
    Size fitted = processor_round(processor, size, least_side);
    if ((double)size_area(fitted) > most) {
        double shrink = sqrt(area / most);
        return (Size){MAX((int32_t)(size.width / shrink / unit), 1) * unit,
                      MAX((int32_t)(size.height / shrink / unit), 1) * unit};
    }
    if ((double)size_area(fitted) < least) {
        double grow = sqrt(least / area);
        return (Size){(int32_t)ceil(size.width * grow / unit) * unit,
                      (int32_t)ceil(size.height * grow / unit) * unit};
    }
    return fitted;
}

Status processor_plan(const Processor *processor, Size size, ImageTiling *tiling, Error *error) {
    *tiling = processor->plan(processor, size);
    if (processor_tile_rows(processor, tiling->overview) > processor_most_tile_rows(processor)) {
        return error_set(error, STATUS_INVALID,
                         "at %d x %d pixels, it is too narrow for this model's encoder", size.width,
                         size.height);
    }
    return STATUS_OK;
}

// Pillow begins with the height if that shrinks most, and torchvision never does.
static Bitmap resize(const Processor *processor, const Bitmap *bitmap, Size size) {
    int32_t shorter = bitmap->size.height - size.height;
    int32_t narrower = bitmap->size.width - size.width;
    bool height_first = processor->resizes_as_pillow && shorter > MAX(2 * narrower, 0);
    return bitmap_resize(bitmap, size, processor->filter, height_first);
}

void processor_resize(const Processor *processor, const ImageTiling *tiling, const Bitmap *bitmap,
                      Bitmap *grid, Bitmap *overview) {
    bool in_stages = processor->resizes_as_pillow;
    Bitmap scaled = in_stages ? resize(processor, bitmap, tiling->scaled) : (Bitmap){0};
    const Bitmap *source = in_stages ? &scaled : bitmap;
    if (size_area(tiling->grid) > 0) {
        Size size = {tiling->grid.width * processor->tile, tiling->grid.height * processor->tile};
        *grid = resize(processor, source, size);
        source = in_stages ? grid : source;
    }
    if (size_area(tiling->overview) > 0) {
        *overview = resize(processor, source, tiling->overview);
    }
    free(scaled.pixels);
}

void processor_spell_tile(const Processor *processor, Size size, Bytes *text) {
    for (int32_t i = 0; i < processor_tile_rows(processor, size); i++) {
        bytes_format(text, "%s", processor->token);
    }
}
