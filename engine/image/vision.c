#include "engine/image/vision.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "config/base/memory.h"
#include "engine/image/encoder.h"

struct Vision {
    StoredEncoder stored; // Once loaded, its checkpoint is closed.
    char description[128];
    double row_cost; // Multiplications.
    Instance *instance;
    Encoder *encoder;
    Image *begun; // Whose tile is in the encoder, or NULL.
};

Status vision_open(const VisionReader *reader, const Log *log, Vision **vision, Error *error) {
    Vision *opened = memory_allocate(1, sizeof *opened);
    const StoredEncoder *stored = &opened->stored;
    Status status = stored_encoder_open(reader, log, &opened->stored, error);
    if (status != STATUS_OK || stored->checkpoint.tensor_count == 0) {
        vision_close(opened);
        *vision = NULL;
        return status;
    }
    const EncoderDescription *description = &stored->description;
    snprintf(opened->description, sizeof opened->description,
             "%s, %d layers of %d, %.1f M parameters in %s", description->family->title,
             description->layers, description->hidden, (double)stored->sizes.parameters / 1e6,
             format_name(stored->sizes.format));
    opened->stored.description.processor.is_whole = reader->sees_ahead;
    opened->row_cost = fmax((double)reader->parameters, 1);
    *vision = opened;
    return STATUS_OK;
}

// Encodes a black tile, so that no request waits for a device to load its kernels.
static Status warm_up(Vision *vision, Error *error) {
    const Processor *processor = vision_processor(vision);
    int32_t unit = processor->patch * processor->merge;
    int32_t row_count = processor_most_tile_rows(processor);
    Size size = {unit, unit * row_count};
    AUTO_FREE uint8_t *pixels = memory_allocate(unit, BITMAP_CHANNELS);
    AUTO_FREE float *rows =
        memory_allocate(row_count * processor_row_floats(processor), sizeof *rows);
    encoder_begin(vision->encoder, (ImageTile){pixels, .stride = 0, .size = size});
    TRY(encoder_run(vision->encoder, encoder_layers_left(vision->encoder), error));
    return encoder_finish(vision->encoder, rows, error);
}

Status vision_load(Vision *vision, Device *device, Format format, Error *error) {
    StoredEncoder *stored = &vision->stored;
    // A quantised model's encoder is a file apart, in a format of its own.
    vision->instance =
        instance_open(device, format_is_quantized(format) ? stored->sizes.format : format);
    Status status = encoder_create(&stored->checkpoint, &stored->description, vision->instance,
                                   &vision->encoder, error);
    status = checkpoint_confirm(&stored->checkpoint, status, error);
    checkpoint_close(&stored->checkpoint);
    if (status == STATUS_OK && vision->instance->device->is_accelerator) {
        status = warm_up(vision, error);
    }
    return error_wrap(error, status, "the picture encoder");
}

void vision_close(Vision *vision) {
    if (vision == NULL) {
        return;
    }
    image_release(vision->begun);
    encoder_free(vision->encoder);
    if (vision->instance != NULL) {
        instance_close(vision->instance);
    }
    checkpoint_close(&vision->stored.checkpoint);
    free(vision);
}

const Processor *vision_processor(const Vision *vision) {
    return &vision->stored.description.processor;
}

const char *vision_description(const Vision *vision) {
    return vision->description;
}

static void let_go(Vision *vision) {
    image_release(vision->begun);
    vision->begun = NULL;
}

// Runs as many layers of the tile as `*left` rows pay for, and at least one.
static Status advance_tile(Vision *vision, double *left, Error *error) {
    Encoder *encoder = vision->encoder;
    double cost = encoder_layer_cost(encoder) / vision->row_cost;
    int32_t count = (int32_t)fmin(fmax(*left / cost, 1), encoder_layers_left(encoder));
    *left -= count * cost;
    TRY(encoder_run(encoder, count, error));
    if (encoder_layers_left(encoder) > 0) {
        return STATUS_OK;
    }
    Status status = encoder_finish(encoder, image_finish_tile(vision->begun), error);
    let_go(vision);
    return status;
}

Status vision_advance(Vision *vision, Image *image, int32_t budget, int32_t *spent, Error *error) {
    if (vision->begun != NULL && vision->begun != image && image_is_abandoned(vision->begun)) {
        let_go(vision);
    }
    double left = budget;
    do {
        if (vision->begun == NULL) {
            vision->begun = image_retain(image);
            encoder_begin(vision->encoder, image_next_tile(image));
        }
        TRY(advance_tile(vision, &left, error));
    } while (image_rows(image) == NULL &&
             left >= encoder_layer_cost(vision->encoder) / vision->row_cost);
    *spent = (int32_t)fmin(fmax(ceil(budget - left), 1), INT32_MAX);
    return STATUS_OK;
}
