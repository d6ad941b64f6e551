// What transformers calls a processor: how an image is resized and cut into tiles, and how the
// prompt spells it. Each tile goes through the encoder by itself.
#pragma once

#include "engine/image/bitmap/bitmap.h"
#include "engine/image/image.h"

// An image's tiles are those of the grid, row by row, and then the overview.
typedef struct {
    Size scaled;   // What both are resized from.
    Size grid;     // In tiles. Zero if the image is not split.
    Size overview; // In pixels. Zero if there is none.
} ImageTiling;

struct Processor {
    // Works in doubles, in the order that transformers uses, since another rounding would now and
    // then give another number of tokens.
    ImageTiling (*plan)(const Processor *processor, Size size);
    // Appends what takes the place of the template's marker.
    void (*spell)(const Processor *processor, const ImageTiling *tiling, Bytes *text);
    Filter filter;
    const char *token;  // In a prompt, it stands once for each row.
    const char *marker; // A template writes this once for each image. If NULL, it writes `token`.
    float levels[BITMAP_CHANNELS][256]; // What the encoder takes for each byte.
    int32_t patch;                      // Pixels on the side of a patch.
    int32_t merge;                      // Patches on the side of the square that becomes a row.
    int32_t tile;                       // Pixels on the side of a tile.
    int32_t row_width;                  // The text model's hidden size.
    int32_t
        inner_rows; // That follow each row, to be added after as many of the text model's layers.
    bool splits;
    bool is_whole;   // An image is one tile, whose rows see one another in the text model.
    bool has_places; // An image is one tile, whose rows and columns the text model's RoPE follows.
    bool has_only_squares;  // Even the overview is a whole tile, of the encoder's image_size.
    bool resizes_as_pillow; // And in stages: to `scaled`, from that to the grid, and so on.

    int32_t longest_side; // SmolVLM first scales every image to this.

    // LFM2-VL's settings.
    int32_t least_tiles;
    int32_t most_tiles;
    int32_t least_rows; // Of an overview.
    int32_t most_rows;
    double tolerance; // An image is split if it has over this many times `most_rows`.
    bool adds_overview;

    // Qwen's settings.
    double least_pixels;
    double most_pixels;
};

// A part of a bitmap.
typedef struct {
    const uint8_t *pixels;
    size_t stride; // Bytes from one row to the next.
    Size size;
} ImageTile;

// The floats of a row, with the inner ones that follow it.
static inline size_t processor_row_floats(const Processor *processor) {
    return (size_t)(1 + processor->inner_rows) * processor->row_width;
}

// The rows that a tile of this size becomes, and the most that any does.
int32_t processor_tile_rows(const Processor *processor, Size size);
int32_t processor_most_tile_rows(const Processor *processor);

// The nearest size of whole rows, with ties to even.
Size processor_round(const Processor *processor, Size size, int32_t least_side);
// That size, or if it lacks from `least` to `most` pixels, one that has as far as the shape allows.
Size processor_fit(const Processor *processor, Size size, int32_t least_side, double least,
                   double most);

// Refuses an image that is too narrow for the encoder.
Status processor_plan(const Processor *processor, Size size, ImageTiling *tiling, Error *error);
// Makes the two bitmaps that a tiling calls for. One that it lacks is left zeroed.
void processor_resize(const Processor *processor, const ImageTiling *tiling, const Bitmap *bitmap,
                      Bitmap *grid, Bitmap *overview);
// Appends its token for each row of a tile of this size.
void processor_spell_tile(const Processor *processor, Size size, Bytes *text);

// image.c: the encoder's side of a decoded image, which turns its tiles into rows, in order.

// The first tile that has no rows yet.
ImageTile image_next_tile(const Image *image);
// Returns room for the next tile's rows, and moves on. After the last, the pixels are freed.
float *image_finish_tile(Image *image);
// Whether the caller holds the only reference.
bool image_is_abandoned(const Image *image);
