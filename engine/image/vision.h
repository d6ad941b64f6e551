// A model's image encoder: a vision transformer and its projector, on a backend of their own.
// One thread at a time may use it.
#pragma once

#include "engine/architecture/family.h"
#include "engine/image/image.h"

typedef struct Vision Vision;

// The model that reads the encoder's rows.
typedef struct {
    const char *path;   // A folder or a GGUF file.
    const char *mmproj; // A GGUF file that holds the encoder. If NULL, it is looked for.
    int32_t hidden;
    int64_t parameters; // That one row of a prompt is multiplied by: the unit of a budget.
    bool sees_ahead;    // In some layer, as in Attention.
    const Family *const *families; // All that there are, and then NULL.
} VisionReader;

// Reads the encoder's description, and checks its tensors. Touches no device. A model that has no
// encoder gives STATUS_OK and NULL.
Status vision_open(const VisionReader *reader, const Log *log, Vision **vision, Error *error);
// Opens an instance on the device, and takes all the memory that the encoder will ever need there.
// So call it before the KV pool is sized.
Status vision_load(Vision *vision, Device *device, Format format, Error *error);
// Does nothing for NULL.
void vision_close(Vision *vision);

// Any thread may use it, until the encoder is closed.
const Processor *vision_processor(const Vision *vision);
// For people, as in "SmolVLM, 12 layers of 768, 93.5 M parameters in bfloat16".
const char *vision_description(const Vision *vision);

// Works on an image that has no rows yet, and waits for that work. It stops when the image is
// finished, or has had as much arithmetic as `budget` rows of a prompt, but always runs at least
// one layer. `*spent`, at least 1, is in the same unit. Calls may name images in any order: a
// tile that was begun for another is finished first, unless nobody else holds that image.
// A failure is the device's.
Status vision_advance(Vision *vision, Image *image, int32_t budget, int32_t *spent, Error *error);
