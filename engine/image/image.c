#include <gnutls/crypto.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "engine/image/processor.h"

struct Image {
    atomic_int references;
    const Processor *processor;
    uint8_t digest[IMAGE_DIGEST_BYTES];
    Size size;
    ImageTiling tiling;

    Bytes file;      // Until it is decoded.
    Bitmap grid;     // From decoding until it is encoded.
    Bitmap overview; // From decoding until it is encoded.
    float *rows;
    int32_t finished_tiles;
    int32_t finished_rows;
};

static Status read_header(Image *image, Error *error) {
    TRY(bitmap_measure(bytes_slice(&image->file), &image->size, error));
    return processor_plan(image->processor, image->size, &image->tiling, error);
}

Status image_open(const Processor *processor, Bytes file, Image **image, Error *error) {
    Image *opened = memory_allocate(1, sizeof *opened);
    atomic_init(&opened->references, 1);
    opened->processor = processor;
    opened->file = file;
    Status status = read_header(opened, error);
    if (status != STATUS_OK) {
        image_release(opened);
        return status;
    }
    INVARIANT(gnutls_hash_fast(GNUTLS_DIG_SHA256, file.data, file.length, opened->digest) == 0);
    *image = opened;
    return STATUS_OK;
}

Status image_decode(Image *image, Error *error) {
    Bitmap bitmap;
    TRY(bitmap_decode(bytes_slice(&image->file), &bitmap, error));
    bytes_free(&image->file);
    processor_resize(image->processor, &image->tiling, &bitmap, &image->grid, &image->overview);
    free(bitmap.pixels);
    return STATUS_OK;
}

static void free_pixels(Image *image) {
    free(image->grid.pixels);
    free(image->overview.pixels);
    image->grid = image->overview = (Bitmap){0};
}

Image *image_retain(Image *image) {
    image->references++;
    return image;
}

void image_release(Image *image) {
    if (image != NULL && --image->references == 0) {
        bytes_free(&image->file);
        free_pixels(image);
        free(image->rows);
        free(image);
    }
}

bool image_is_abandoned(const Image *image) {
    return image->references == 1;
}

const uint8_t *image_digest(const Image *image) {
    return image->digest;
}

int64_t image_pixel_count(const Image *image) {
    return size_area(image->size);
}

static Size square_tile(const Image *image) {
    return (Size){image->processor->tile, image->processor->tile};
}

int32_t image_row_count(const Image *image) {
    const Processor *processor = image->processor;
    int32_t squares = (int32_t)size_area(image->tiling.grid);
    return squares * processor_tile_rows(processor, square_tile(image)) +
           processor_tile_rows(processor, image->tiling.overview);
}

int32_t image_column_count(const Image *image) {
    const Processor *processor = image->processor;
    int32_t unit = processor->patch * processor->merge;
    return processor->has_places ? image->tiling.overview.width / unit : 0;
}

bool image_is_whole(const Image *image) {
    return image->processor->is_whole;
}

size_t image_row_floats(const Image *image) {
    return processor_row_floats(image->processor);
}

int64_t image_bytes(const Image *image) {
    int64_t pixels = size_area(image->tiling.grid) * size_area(square_tile(image)) +
                     size_area(image->tiling.overview);
    int64_t numbers =
        (int64_t)image_row_count(image) * (int64_t)processor_row_floats(image->processor);
    return MAX(pixels * BITMAP_CHANNELS, numbers * (int64_t)sizeof(float));
}

void image_spell(const Image *image, Bytes *text) {
    image->processor->spell(image->processor, &image->tiling, text);
}

const float *image_rows(const Image *image) {
    return image->finished_rows == image_row_count(image) ? image->rows : NULL;
}

ImageTile image_next_tile(const Image *image) {
    Size grid = image->tiling.grid;
    if (image->finished_tiles == size_area(grid)) {
        const Bitmap *overview = &image->overview;
        return (ImageTile){overview->pixels, (size_t)overview->size.width * BITMAP_CHANNELS,
                           overview->size};
    }
    size_t stride = (size_t)image->grid.size.width * BITMAP_CHANNELS;
    size_t top = (size_t)(image->finished_tiles / grid.width) * image->processor->tile;
    size_t left = (size_t)(image->finished_tiles % grid.width) * image->processor->tile;
    return (ImageTile){image->grid.pixels + top * stride + left * BITMAP_CHANNELS, stride,
                       square_tile(image)};
}

float *image_finish_tile(Image *image) {
    size_t width = processor_row_floats(image->processor);
    if (image->rows == NULL) {
        image->rows = memory_allocate(image_row_count(image) * width, sizeof(float));
    }
    float *room = image->rows + image->finished_rows * width;
    image->finished_rows += processor_tile_rows(image->processor, image_next_tile(image).size);
    image->finished_tiles++;
    if (image_rows(image) != NULL) {
        free_pixels(image);
    }
    return room;
}
