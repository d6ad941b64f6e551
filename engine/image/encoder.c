// A row is a patch, and a tile is a sequence. Attention pays no heed to the order of rows, so the
// patches that the projector merges are put next to one another from the start. Its pixel shuffle
// is then no work at all: the same numbers are read as fewer, wider rows.
#include "engine/image/encoder.h"

#include <stdlib.h>
#include <string.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"

struct Encoder {
    const EncoderDescription *description;
    Instance *instance;
    EncoderWeights weights;

    View patches; // [rows][patch_width]
    // For the projector, `normed` is [merged rows][merge * merge * hidden].
    Activations activations;
    View projected;                      // [merged rows][projector_width]
    View outputs[1 + ENCODER_MAX_INNER]; // [merged rows][row_width], from each projector.

    int32_t *tokens;       // Each row takes its position's embedding, as a given row.
    int32_t *blank_tokens; // Zeros, for the steps that embed nothing.
    int32_t *blocks;
    char *staged;                                          // Patches or output, on the host.
    char levels[BITMAP_CHANNELS * 256 * sizeof(uint32_t)]; // The processor's, as activations.

    Size shape;        // Of the tile, in patches.
    float *positions;  // [rows][hidden], for that shape.
    StepPlace *places; // [rows], likewise.
    int32_t next_layer;
};

static int32_t patches_a_row(const Encoder *encoder) {
    return encoder->description->processor.merge * encoder->description->processor.merge;
}

// With the gates, if it has any.
static int32_t up_width(const EncoderDescription *description) {
    return (description->activation == ACTIVATION_NONE ? 2 : 1) * description->feed_forward;
}

static Status prepare_backend(Encoder *encoder, int32_t rows, Error *error) {
    const EncoderDescription *description = encoder->description;
    const EncoderWeights *weights = &encoder->weights;
    Instance *instance = encoder->instance;
    int32_t layer_width = MAX(3 * description->hidden, up_width(description));
    int32_t merged_width = description_merged_width(description);
    int32_t outer_width = MAX(weights->patch_width, description->processor.row_width);
    AttentionSpec spec = {description->heads, description->heads,
                          .head_size = description->hidden / MAX(description->heads, 1),
                          .rope = weights->rope};
    StepLimits limits = {
        .rows = rows,
        .sequences = 1,
        .length = rows,
        .vocabulary = BACKEND_WIDTH_UNIT, // Nothing is sampled.
        .width = MAX(MAX(layer_width, merged_width), MAX(outer_width, weights->projector_width)),
        .attention = &spec,
        .attention_count = description->layers > 0,
        .block_size = instance->device->default_block_size,
        .hidden = description->hidden,
        .given_rows = rows,
        .kv_format = instance->default_kv_format,
    };
    TRY(instance_prepare(instance, &limits, error));
    if (description->layers == 0) {
        return STATUS_OK;
    }
    int32_t block_count = DIVIDE_UP(rows, limits.block_size);
    encoder->blocks = memory_allocate(block_count, sizeof *encoder->blocks);
    for (int32_t i = 0; i < block_count; i++) {
        encoder->blocks[i] = BACKEND_NULL_BLOCK + 1 + i;
    }
    // A layer's keys and values are of no use to the next, so all the layers share one.
    return instance_create_kv_pool(instance, 1, block_count + 1, &(View){0}, error);
}

static Status allocate_rows(Encoder *encoder, size_t rows, Error *error) {
    const EncoderDescription *description = encoder->description;
    Instance *instance = encoder->instance;
    Format format = instance->activation_format;
    size_t merged_rows = rows / patches_a_row(encoder);
    size_t patch_bytes = format_bytes(format, rows * encoder->weights.patch_width);
    size_t output_bytes = format_bytes(format, merged_rows * description->processor.row_width);
    const struct {
        View *view;
        size_t bytes;
    } buffers[] = {
        {&encoder->patches, patch_bytes},
        {&encoder->activations.residual, format_bytes(FORMAT_F32, rows * description->hidden)},
        {&encoder->activations.normed, format_bytes(format, rows * description->hidden)},
        {&encoder->activations.projected, format_bytes(format, rows * description->hidden)},
        {&encoder->activations.mixed, format_bytes(format, rows * description->hidden)},
        {&encoder->activations.gated, format_bytes(format, rows * description->feed_forward)},
        {&encoder->projected, format_bytes(format, merged_rows * encoder->weights.projector_width)},
    };
    for (size_t i = 0; i < COUNT_OF(buffers); i++) {
        if (buffers[i].bytes > 0) {
            TRY(instance_allocate(instance, buffers[i].bytes, buffers[i].view, error));
        }
    }
    for (int32_t i = 0; i <= description->processor.inner_rows; i++) {
        TRY(instance_allocate(instance, output_bytes, &encoder->outputs[i], error));
    }
    size_t pooled_bytes =
        description->family->pools ? format_bytes(FORMAT_F32, rows * description->hidden) : 0;
    encoder->staged = memory_allocate(MAX(MAX(patch_bytes, output_bytes), pooled_bytes), 1);
    encoder->positions = memory_allocate(rows * description->hidden, sizeof(float));
    encoder->places = memory_allocate(rows, sizeof *encoder->places);
    encoder->tokens = memory_allocate(rows, sizeof *encoder->tokens);
    encoder->blank_tokens = memory_allocate(rows, sizeof *encoder->blank_tokens);
    for (size_t row = 0; row < rows; row++) {
        encoder->tokens[row] = STEP_GIVEN_ROW((int32_t)row);
    }
    return STATUS_OK;
}

Status encoder_create(const Checkpoint *checkpoint, const EncoderDescription *description,
                      Instance *instance, Encoder **created, Error *error) {
    Encoder *encoder = *created = memory_allocate(1, sizeof *encoder);
    const Processor *processor = &description->processor;
    encoder->description = description;
    encoder->instance = instance;
    format_pack(instance->activation_format, (const float *)processor->levels,
                sizeof processor->levels / sizeof(float), encoder->levels);
    TRY(encoder_weights_load(checkpoint, description, instance, &encoder->weights, error));
    // A backend may pad the projector's step too.
    int32_t rows =
        ROUND_UP(processor_most_tile_rows(processor), BACKEND_WIDTH_UNIT) * patches_a_row(encoder);
    TRY(prepare_backend(encoder, rows, error));
    return allocate_rows(encoder, rows, error);
}

void encoder_free(Encoder *encoder) {
    if (encoder != NULL) {
        free(encoder->weights.positions);
        free(encoder->weights.standards);
        free(encoder->places);
        free(encoder->tokens);
        free(encoder->blank_tokens);
        free(encoder->blocks);
        free(encoder->staged);
        free(encoder->positions);
        free(encoder);
    }
}

// Beginning a tile.

static size_t row_of_patch(const Encoder *encoder, int32_t x, int32_t y) {
    int32_t merge = encoder->description->processor.merge;
    size_t merged_row = (size_t)(y / merge) * (encoder->shape.width / merge) + x / merge;
    return (merged_row * merge + y % merge) * merge + x % merge;
}

static void arrange_positions(Encoder *encoder) {
    int32_t hidden = encoder->description->hidden;
    Size shape = encoder->shape;
    AUTO_FREE float *resized = memory_allocate(size_area(shape) * hidden, sizeof *resized);
    encoder_find_positions(encoder->description, &encoder->weights, shape, resized);
    const float *next = resized;
    for (int32_t y = 0; y < shape.height; y++) {
        for (int32_t x = 0; x < shape.width; x++, next += hidden) {
            size_t row = row_of_patch(encoder, x, y);
            memcpy(encoder->positions + row * hidden, next, hidden * sizeof *next);
            encoder->places[row] = (StepPlace){.row = y, .column = x};
        }
    }
}

// `bytes` is an activation's size. Inlined for each, since this is most of the host's work.
static inline __attribute__((always_inline)) void
copy_patch(const Encoder *encoder, ImageTile patch, size_t bytes, char *row) {
    size_t side = (size_t)patch.size.width;
    size_t channel_stride = encoder->weights.has_channel_first ? side * side : 1;
    size_t pixel_stride = encoder->weights.has_channel_first ? 1 : BITMAP_CHANNELS;
    for (size_t channel = 0; channel < BITMAP_CHANNELS; channel++) {
        const char *levels = encoder->levels + channel * 256 * bytes;
        char *next = row + channel * channel_stride * bytes;
        for (size_t y = 0; y < side; y++) {
            const uint8_t *pixels = patch.pixels + y * patch.stride + channel;
            for (size_t x = 0; x < side; x++, next += pixel_stride * bytes) {
                memcpy(next, levels + pixels[x * BITMAP_CHANNELS] * bytes, bytes);
            }
        }
    }
}

static void upload_patches(Encoder *encoder, ImageTile tile) {
    Instance *instance = encoder->instance;
    int32_t side = encoder->description->processor.patch;
    size_t row_bytes = format_bytes(instance->activation_format, encoder->weights.patch_width);
    size_t bytes = size_area(encoder->shape) * row_bytes;
    memset(encoder->staged, 0, bytes);
    for (int32_t y = 0; y < encoder->shape.height; y++) {
        for (int32_t x = 0; x < encoder->shape.width; x++) {
            size_t offset = (y * tile.stride + (size_t)x * BITMAP_CHANNELS) * side;
            ImageTile patch = {tile.pixels + offset, tile.stride, {side, side}};
            char *row = encoder->staged + row_of_patch(encoder, x, y) * row_bytes;
            if (instance->activation_format == FORMAT_F32) {
                copy_patch(encoder, patch, sizeof(float), row);
            } else {
                copy_patch(encoder, patch, sizeof(uint16_t), row);
            }
        }
    }
    instance_upload(instance, encoder->patches, encoder->staged, bytes);
}

void encoder_begin(Encoder *encoder, ImageTile tile) {
    int32_t side = encoder->description->processor.patch;
    Size shape = {tile.size.width / side, tile.size.height / side};
    if (shape.width != encoder->shape.width || shape.height != encoder->shape.height) {
        encoder->shape = shape;
        arrange_positions(encoder);
    }
    upload_patches(encoder, tile);
    encoder->next_layer = 0;
}

int32_t encoder_layers_left(const Encoder *encoder) {
    return encoder->description->layers - encoder->next_layer;
}

double encoder_layer_cost(const Encoder *encoder) {
    double rows = (double)size_area(encoder->shape);
    double hidden = encoder->description->hidden;
    double widths = up_width(encoder->description) + encoder->description->feed_forward;
    return rows * hidden * (4 * hidden + widths + 2 * rows);
}

// Steps.

static void plan_step(Encoder *encoder, int32_t rows, bool embeds) {
    StepSequence sequence = {.row_count = rows, .length = rows, .blocks = {encoder->blocks}};
    StepBatch batch = {
        .tokens = embeds ? encoder->tokens : encoder->blank_tokens,
        .places = encoder->places,
        .sequences = &sequence,
        .given = encoder->positions,
        .row_count = rows,
        .sequence_count = 1,
        .given_count = embeds ? rows : 0,
    };
    instance_plan(encoder->instance, &batch);
}

static Status end_step(Encoder *encoder, Error *error) {
    const StepResult *results;
    instance_fence(encoder->instance);
    return instance_wait(encoder->instance, &results, error);
}

// The first layer begins with the embedding.
static void run_layer(Encoder *encoder, int32_t index) {
    const Layer *layer = &encoder->weights.layers[index];
    const Activations *activations = &encoder->activations;
    Instance *instance = encoder->instance;
    ResidualUpdate update = {activations->residual, .scale = 1, .normed = activations->normed};
    if (index == 0) {
        op_embed(instance, NULL, &update);
        update.norm = layer->mixer_norm;
        op_project_residual(instance, encoder->patches, encoder->weights.patches, &update);
    }
    attention_mixer.run(instance, layer, activations);
    update.norm = layer->feed_forward_norm;
    update.output_norm = layer->mixer_output_norm;
    op_project_residual(instance, activations->mixed, layer->output, &update);
    bool is_last = index + 1 == encoder->description->layers;
    update.norm = is_last ? encoder->weights.final_norm : layer[1].mixer_norm;
    update.output_norm = layer->feed_forward_output_norm;
    mlp_feed_forward.run(instance, layer, activations, &update);
}

static int32_t output_rows(const Encoder *encoder) {
    return (int32_t)size_area(encoder->shape) / patches_a_row(encoder);
}

// A step of its own, since it has fewer rows. Between layers nothing needs `mixed`.
static Status project(Encoder *encoder, int32_t index, View input, Format format, Error *error) {
    const EncoderDescription *description = encoder->description;
    const Projector *projector = &encoder->weights.projectors[index];
    Instance *instance = encoder->instance;
    plan_step(encoder, output_rows(encoder), false);
    const Norm *norms[] = {&projector->norm, &projector->pooled_norm};
    for (size_t i = 0; i < COUNT_OF(norms); i++) {
        if (norms[i]->weight.buffer != NULL) {
            op_normalize(instance, input, format, description_merged_width(description), norms[i],
                         encoder->activations.mixed);
            input = encoder->activations.mixed;
            format = instance->activation_format;
        }
    }
    if (projector->up != NULL) {
        op_project(instance, input, projector->up, description->projector_activation,
                   encoder->projected);
        input = encoder->projected;
    }
    op_project(instance, input, projector->down, ACTIVATION_NONE, encoder->outputs[index]);
    return end_step(encoder, error);
}

// Of the layer last run, or 0 if it is not an inner layer that has one.
static int32_t inner_projector(const Encoder *encoder) {
    int32_t index = encoder->description->processor.inner_rows;
    while (index > 0 && encoder->description->inner_layers[index - 1] != encoder->next_layer - 1) {
        index--;
    }
    return index;
}

Status encoder_run(Encoder *encoder, int32_t layer_count, Error *error) {
    for (int32_t end = encoder->next_layer + layer_count; encoder->next_layer < end;) {
        plan_step(encoder, (int32_t)size_area(encoder->shape), encoder->next_layer == 0);
        do {
            run_layer(encoder, encoder->next_layer++);
        } while (encoder->next_layer < end && inner_projector(encoder) == 0);
        TRY(end_step(encoder, error));
        if (inner_projector(encoder) > 0) {
            TRY(project(encoder, inner_projector(encoder), encoder->activations.residual,
                        FORMAT_F32, error));
        }
    }
    return STATUS_OK;
}

// What an encoder with no layers has in their place.
static Status embed_patches(Encoder *encoder, Error *error) {
    const EncoderWeights *weights = &encoder->weights;
    Instance *instance = encoder->instance;
    Format format = instance->activation_format;
    View normed = encoder->activations.normed;
    plan_step(encoder, (int32_t)size_area(encoder->shape), false);
    op_normalize(instance, encoder->patches, format, weights->patch_width, &weights->patch_norm,
                 encoder->patches);
    op_project(instance, encoder->patches, weights->patches, ACTIVATION_NONE, normed);
    op_normalize(instance, normed, format, encoder->description->hidden, &weights->final_norm,
                 normed);
    return end_step(encoder, error);
}

// Leaves each row's mean of patches in the residual, with their positions if no layer has had
// those. It is too little work to be worth a kernel in each backend.
static void pool(Encoder *encoder) {
    Instance *instance = encoder->instance;
    const Activations *activations = &encoder->activations;
    const float *standards = encoder->weights.standards;
    bool is_normed = encoder->weights.final_norm.weight.buffer != NULL;
    Format format = is_normed ? instance->activation_format : FORMAT_F32;
    size_t hidden = encoder->description->hidden;
    size_t count = output_rows(encoder) * hidden;
    int32_t square = patches_a_row(encoder);
    instance_download(instance, is_normed ? activations->normed : activations->residual,
                      encoder->staged, format_bytes(format, count * square));
    AUTO_FREE float *means = encoder->description->layers > 0
                                 ? memory_allocate(count, sizeof *means)
                                 : memory_copy(encoder->positions, count, sizeof *means);
    AUTO_FREE float *patch = memory_allocate(hidden, sizeof *patch);
    const char *next = encoder->staged;
    for (float *mean = means; mean < means + count; mean += hidden) {
        for (int32_t i = 0; i < square; i++, next += format_bytes(format, hidden)) {
            format_unpack(format, next, hidden, patch);
            for (size_t j = 0; j < hidden; j++) {
                mean[j] += patch[j] * (1 / (float)square);
            }
        }
        for (size_t j = 0; j < hidden && standards != NULL; j++) {
            mean[j] = (mean[j] - standards[j]) * standards[hidden + j];
        }
    }
    instance_upload(instance, activations->residual, means, count * sizeof *means);
}

static Status project_last(Encoder *encoder, Error *error) {
    const Activations *activations = &encoder->activations;
    TRY(encoder->description->layers == 0 ? embed_patches(encoder, error) : STATUS_OK);
    if (!encoder->description->family->pools) {
        return project(encoder, 0, activations->normed, encoder->instance->activation_format,
                       error);
    }
    pool(encoder);
    return project(encoder, 0, activations->residual, FORMAT_F32, error);
}

Status encoder_finish(Encoder *encoder, float *rows, Error *error) {
    const Processor *processor = &encoder->description->processor;
    Format format = encoder->instance->activation_format;
    size_t row_bytes = format_bytes(format, processor->row_width);
    TRY(project_last(encoder, error));
    for (int32_t i = 0; i <= processor->inner_rows; i++, rows += processor->row_width) {
        instance_download(encoder->instance, encoder->outputs[i], encoder->staged,
                          output_rows(encoder) * row_bytes);
        for (int32_t row = 0; row < output_rows(encoder); row++) {
            format_unpack(format, encoder->staged + row * row_bytes, processor->row_width,
                          rows + row * processor_row_floats(processor));
        }
    }
    return STATUS_OK;
}
