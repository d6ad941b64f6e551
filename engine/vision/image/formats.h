// The reader of each kind of file.
#pragma once

#include "engine/vision/image.h"

#define IMAGE_CUT_OFF "the file is cut off"

typedef struct {
    Size size;       // As stored.
    int orientation; // EXIF's, from 1 to 8; 0 if the file has none.
} ImageHeader;

// Fills the zeroed `header`. Then, unless `pixels` is NULL, decodes the picture into them, as it is
// stored.
typedef Status ImageReader(Slice file, ImageHeader *header, uint8_t *pixels, Error *error);

ImageReader image_read_png;
ImageReader image_read_jpeg;
ImageReader image_read_webp;

// `exif` may begin with JPEG's "Exif\0\0". Gives 0 if it has no orientation, or is damaged.
int exif_orientation(Slice exif);
