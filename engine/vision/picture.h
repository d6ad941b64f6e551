// A picture in a prompt: first a file, then tiles of pixels, and lastly the rows that stand for it.
// It is counted, so that the choices of one request share it and it is encoded once.
#pragma once

#include <stdint.h>

typedef struct Picture Picture;
typedef struct Processor Processor; // How a model wants its pictures.

enum {
    PICTURE_DIGEST_BYTES = 32
};

// These four are for any thread. Retaining returns `picture`, and the last release frees it.
Picture *picture_retain(Picture *picture);
void picture_release(Picture *picture);
// The SHA-256 of its file.
const uint8_t *picture_digest(const Picture *picture);
// How many of the prompt's tokens it fills. They need not be next to one another.
int32_t picture_row_count(const Picture *picture);

// [picture_row_count][the text model's hidden size], or NULL until vision_advance has finished it.
// For the thread that advances it.
const float *picture_rows(const Picture *picture);
