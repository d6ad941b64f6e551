// An image in a prompt: first a file, then tiles of pixels, and lastly the rows that stand for it.
// It is counted, so that the choices of one request share it and it is encoded once.
#pragma once

#include <stdint.h>

#include "config/base/bytes.h"
#include "config/base/status.h"

typedef struct Image Image;
typedef struct Processor Processor; // How a model wants its images.

enum {
    IMAGE_DIGEST_BYTES = 32
};

// Takes over `file`, and reads no more than its header, so that limits can be checked before it
// costs anything. `processor` must outlive the image.
Status image_open(const Processor *processor, Bytes file, Image **image, Error *error);
// Decodes and resizes it. Once, and before it is submitted.
Status image_decode(Image *image, Error *error);

// Any thread may retain, release or measure an image. Retaining returns `image`, and the last
// release frees it.
Image *image_retain(Image *image);
void image_release(Image *image);
// The SHA-256 of its file.
const uint8_t *image_digest(const Image *image);
// Of its file.
int64_t image_pixel_count(const Image *image);
// How many of the prompt's tokens it fills. They need not be next to one another.
int32_t image_row_count(const Image *image);
// How many of those lie side by side for RoPE, or 0 if they follow one another as text does.
int32_t image_column_count(const Image *image);
// Whether they must be computed in one step.
bool image_is_whole(const Image *image);
// The floats in each of those.
size_t image_row_floats(const Image *image);
// What it holds once decoded: its tiles or the rows that replace them, whichever is larger.
int64_t image_bytes(const Image *image);
// Appends the text that stands for it in a prompt, with the processor's token for each row.
void image_spell(const Image *image, Bytes *text);

// [image_row_count][a row, and any inner rows][the text model's hidden size], or NULL until
// vision_advance has finished it. For the thread that advances it.
const float *image_rows(const Image *image);
