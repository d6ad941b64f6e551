// The reader of each kind of file.
#pragma once

#include "engine/image/bitmap/bitmap.h"

#define BITMAP_CUT_OFF "the file is cut off"

enum {
    STORED_CHANNELS = BITMAP_CHANNELS + 1, // The last is alpha.
};

typedef struct {
    Size size;       // As stored.
    int orientation; // EXIF's, from 1 to 8; 0 if the file has none.
} BitmapHeader;

// Fills the zeroed `header`. Then, unless `pixels` is NULL, decodes the image into them, as it is
// stored. They are zeroed too, so what a frame does not cover is clear.
typedef Status BitmapReader(Slice file, BitmapHeader *header, uint8_t *pixels, Error *error);

BitmapReader bitmap_read_png;
BitmapReader bitmap_read_jpeg;
BitmapReader bitmap_read_webp;
BitmapReader bitmap_read_gif;
BitmapReader bitmap_read_bmp;

// A little-endian number of up to four bytes. Past the end there are only zeros.
static inline uint32_t number_at(Slice file, size_t offset, size_t bytes) {
    uint32_t number = 0;
    for (size_t i = offset + bytes <= file.length ? bytes : 0; i-- > 0;) {
        number = number << 8 | (uint8_t)file.data[offset + i];
    }
    return number;
}

// `exif` may begin with JPEG's "Exif\0\0". Gives 0 if it has no orientation, or is damaged.
int exif_orientation(Slice exif);
