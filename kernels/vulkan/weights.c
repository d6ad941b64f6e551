// Repacks weights of any format into the panels that shaders/weights.glsl describes. The host's
// threads write them straight into the staging memory, so it keeps no copy.
#include <stdlib.h>
#include <string.h>

#include "kernels/fp8.h"
#include "kernels/quant/block.h"
#include "kernels/vulkan/vulkan.h"

enum {
    // An output's scale leaves its weights below 2 ** 15, and so uses float16's whole range.
    LARGEST_WEIGHT_BITS = 15,
    LARGEST_LEVEL = 512,
    QUAD_BYTES = 16,
};

// All that the shaders need to know of a part's format follows from its BlockLayout.
static Kernel encoding_of(const MatrixPart *part) {
    if (fp8_is_used(part)) {
        return (Kernel){.levels = LEVELS_FP8, .low_bits = 8, .slice_groups = 1};
    }
    if (!format_is_quantized(part->weights.format)) {
        return (Kernel){.levels = LEVELS_PLAIN, .low_bits = 16};
    }
    const BlockLayout *layout = block_layout(part->weights.format);
    int32_t bits = bit_array_width(&layout->codes);
    int32_t low_bits = bits == 8 ? 8 : bits >= 4 ? 4 : 2;
    Kernel encoding = {
        .levels = layout->has_codebook ? LEVELS_CODEBOOK : LEVELS_LINEAR,
        .low_bits = low_bits,
        .high_bits = bits - low_bits,
        .slice_groups = DIVIDE_UP(SLICE, layout->group_size),
        .has_mins = layout->has_mins || layout->zero_point_offset > 0,
        .zero_code = layout->codes.zero,
        .is_reordered = part->input_order != NULL,
    };
    memcpy((char *)&encoding + offsetof(Kernel, codebook_0), layout->codebook,
           sizeof layout->codebook);
    return encoding;
}

static int32_t factor_count(const Kernel *encoding) {
    return encoding->slice_groups * (1 + encoding->has_mins);
}

static size_t slice_bytes(const Kernel *encoding) {
    return (size_t)PANEL *
           (4 * (encoding->low_bits + encoding->high_bits) + 2 * factor_count(encoding));
}

float vulkan_weight_growth(Format format) {
    Kernel encoding = encoding_of(&(MatrixPart){.weights.format = format});
    size_t slices = DIVIDE_UP(format_block_size(format), SLICE);
    return (float)(slices * slice_bytes(&encoding)) /
           (float)(PANEL * format_bytes(format, slices * SLICE));
}

// A segment's panels, on their way to the device.
typedef struct {
    Format activation_format;
    const VulkanSegment *segment;
    const MatrixPart *parts; // The first member's first in the segment.
    int32_t member_parts;
    const RandomStock *dummies; // As the parts.
    int32_t inputs;
    size_t panel_bytes;
    size_t first_panel; // Of those that are staged.
    char *staged;
} PanelJob;

// One output, on its way into a panel.
typedef struct {
    const PanelJob *job;
    char *panel;
    int32_t column;
    const MatrixPart *part;
    int32_t row;        // In the part.
    const char *source; // In the part's format.
    float *numbers;     // Room for a row, and for its slices' factors.
} PanelColumn;

static char *slice_at(const PanelColumn *output, int32_t slice) {
    return output->panel + PANEL_HEAD + slice * slice_bytes(&output->job->segment->encoding);
}

// `bits` of each of a slice's codes, from bit `from` on, into as many words.
static inline __attribute__((always_inline)) void pack_codes(const uint8_t *codes, int bits,
                                                             int from, uint32_t *words) {
    for (int word = 0; word < bits; word++, codes += SLICE / bits) {
        uint32_t packed = 0;
#pragma GCC unroll 16
        for (int pair = 0; pair < SLICE / 2 / bits; pair++) {
            uint32_t both = codes[2 * pair] | (uint32_t)codes[2 * pair + 1] << 16;
            packed |= (both >> from & ((1u << bits) - 1) * 0x10001u) << pair * bits;
        }
        words[word] = packed;
    }
}

static void write_codes(const PanelColumn *output, int32_t slice, const uint8_t *codes) {
    const Kernel *encoding = &output->job->segment->encoding;
    uint32_t *low = (uint32_t *)slice_at(output, slice);
    uint32_t *high = low + PANEL * encoding->low_bits + output->column * encoding->high_bits;
    if (encoding->low_bits == 8) {
        uint32_t words[8];
        pack_codes(codes, 8, 0, words);
        memcpy(low + 4 * output->column, words, QUAD_BYTES);
        memcpy(low + 4 * (PANEL + output->column), words + 4, QUAD_BYTES);
    } else if (encoding->low_bits == 4) {
        pack_codes(codes, 4, 0, low + 4 * output->column);
    } else {
        pack_codes(codes, 2, 0, low + 2 * output->column);
    }
    if (encoding->high_bits == 2) {
        pack_codes(codes, 2, encoding->low_bits, high);
    } else if (encoding->high_bits == 1) {
        pack_codes(codes, 1, encoding->low_bits, high);
    }
}

// From the output's numbers, [slice][factor]. Returns its scale, a power of two.
static float write_factors(const PanelColumn *output) {
    const Kernel *encoding = &output->job->segment->encoding;
    int32_t count = factor_count(encoding);
    int32_t slices = DIVIDE_UP(output->job->inputs, SLICE);
    float largest = 0;
    for (int32_t i = 0; i < slices * count; i++) {
        float level = i % count < encoding->slice_groups ? LARGEST_LEVEL : 2;
        largest = MAX(largest, level * fabsf(output->numbers[i]));
    }
    int exponent = 0;
    frexpf(largest, &exponent);
    float scale = ldexpf(1, MAX(exponent, -100) - LARGEST_WEIGHT_BITS);
    for (int32_t slice = 0; slice < slices; slice++) {
        float *factors = output->numbers + slice * count;
        for (int32_t i = 0; i < count; i++) {
            factors[i] /= scale;
        }
        size_t offset = PANEL * 4 * (encoding->low_bits + encoding->high_bits);
        format_pack(FORMAT_F16, factors, count,
                    slice_at(output, slice) + offset + output->column * count * sizeof(uint16_t));
    }
    return scale;
}

static float step_of(const BlockLayout *layout, const Block *block, int32_t group) {
    float sub_scale = block->sub_scales[group];
    if (layout->has_fp8_subs) {
        format_unpack(FORMAT_FP8, &block->sub_scales[group], 1, &sub_scale);
    }
    return block->scale * sub_scale;
}

static float write_blocks(const PanelColumn *output) {
    const Kernel *encoding = &output->job->segment->encoding;
    const BlockLayout *layout = block_layout(output->part->weights.format);
    const char *packed = output->source;
    float *factors = output->numbers;
    for (int32_t first = 0; first < output->job->inputs; first += layout->size) {
        Block block;
        block_decode(layout, packed, &block);
        packed += layout->bytes;
        for (int32_t at = 0; at < layout->size; at += SLICE, factors += factor_count(encoding)) {
            write_codes(output, (first + at) / SLICE, block.codes + at);
            for (int32_t i = 0; i < encoding->slice_groups; i++) {
                int32_t group = at / layout->group_size + i;
                factors[i] = step_of(layout, &block, group);
                if (encoding->has_mins) {
                    factors[encoding->slice_groups + i] =
                        block.min_scale * (float)block.sub_mins[group] +
                        factors[i] * (float)block.zero_point;
                }
            }
        }
    }
    return write_factors(output);
}

static float write_fp8(const PanelColumn *output) {
    const MatrixPart *part = output->part;
    int32_t inputs = output->job->inputs;
    float *values = output->numbers;
    float own_scale = 1;
    if (part->to_fp8) {
        format_unpack(part->weights.format, output->source, inputs, values);
        own_scale = fp8_choose_scale(values, inputs);
    }
    for (int32_t first = 0; first < inputs; first += SLICE) {
        uint8_t codes[SLICE] = {0};
        int32_t count = MIN(SLICE, inputs - first);
        for (int32_t i = first; part->to_fp8 && i < first + count; i++) {
            values[i] /= own_scale;
        }
        part->to_fp8 ? format_pack(FORMAT_FP8, values + first, count, codes)
                     : (void)memcpy(codes, output->source + first, count);
        write_codes(output, first / SLICE, codes);
        // This is behind the values that are still to be read.
        values[first / SLICE] = part->to_fp8 ? 1 : fp8_stored_scale(part, output->row, first);
    }
    return own_scale * write_factors(output);
}

static float write_plain(const PanelColumn *output) {
    const PanelJob *job = output->job;
    const char *source = output->source;
    if (output->part->weights.format != job->activation_format) {
        float *values = output->numbers;
        format_unpack(output->part->weights.format, source, job->inputs, values);
        format_pack(job->activation_format, values, job->inputs, values + job->inputs);
        source = (const char *)(values + job->inputs);
    }
    char *quad = output->panel + PANEL_HEAD + output->column * QUAD_BYTES;
    for (int32_t first = 0; first < job->inputs; first += 8, quad += PANEL * QUAD_BYTES) {
        memcpy(quad, source + first * sizeof(uint16_t), QUAD_BYTES);
    }
    return 1;
}

static void write_output(PanelColumn *output, const RandomStock *dummy, char *room) {
    const MatrixPart *part = output->part;
    size_t first = (size_t)output->row * output->job->inputs;
    if (part->random_deviation > 0) {
        random_stock_draw(dummy, first, output->job->inputs, room);
    }
    output->source = part->random_deviation > 0 ? room : tensor_address(&part->weights, first);
    int32_t levels = output->job->segment->encoding.levels;
    float *ends = (float *)output->panel + 2 * output->column;
    ends[0] = levels == LEVELS_PLAIN ? write_plain(output)
              : levels == LEVELS_FP8 ? write_fp8(output)
                                     : write_blocks(output);
    ends[1] = 0;
    if (part->bias.data != NULL) {
        format_unpack(part->bias.format, tensor_address(&part->bias, output->row), 1, &ends[1]);
    }
}

static void write_panel(void *context, int32_t index, int32_t thread) {
    const PanelJob *job = context;
    (void)thread;
    size_t member_panels = DIVIDE_UP(job->segment->outputs, PANEL);
    size_t panel = job->first_panel + index;
    int32_t first = (int32_t)(panel % member_panels) * PANEL;
    int32_t count = MIN(PANEL, job->segment->outputs - first);
    AUTO_FREE float *numbers = memory_allocate(3 * (size_t)job->inputs, sizeof *numbers);
    PanelColumn output = {job, job->staged + index * job->panel_bytes, .numbers = numbers};
    if (count < PANEL || job->inputs % SLICE != 0) {
        memset(output.panel, 0, job->panel_bytes);
    }
    for (; output.column < count; output.column++) {
        output.part = job->parts + panel / member_panels * job->member_parts;
        output.row = first + output.column;
        for (; output.row >= output.part->weights.rows; output.part++) {
            output.row -= output.part->weights.rows;
        }
        write_output(&output, job->dummies + (output.part - job->parts),
                     (char *)(numbers + 2 * (size_t)job->inputs));
    }
}

static Status load_segment(Vulkan *vulkan, VulkanSegment *segment, int32_t members, PanelJob job,
                           Error *error) {
    size_t panels = (size_t)members * DIVIDE_UP(segment->outputs, PANEL);
    job.segment = segment;
    job.panel_bytes = PANEL_HEAD + DIVIDE_UP(job.inputs, SLICE) * slice_bytes(&segment->encoding);
    TRY(instance_reserve_pool(&vulkan->base, job.panel_bytes, panels, &segment->panels, error));
    while (job.first_panel < panels) {
        VulkanSpan span = vulkan_heap_span(
            &vulkan->device->heap, (char *)segment->panels + job.first_panel * job.panel_bytes);
        size_t count = MIN(span.bytes, STREAM_STAGING_BYTES) / job.panel_bytes;
        span.bytes = count * job.panel_bytes;
        job.staged = stream_stage(vulkan->stream, span);
        thread_pool_run(vulkan->device->threads, (int32_t)count, write_panel, &job);
        job.first_panel += count;
    }
    if (segment->encoding.is_reordered) {
        size_t bytes = job.inputs * sizeof(int32_t);
        TRY(instance_reserve(&vulkan->base, members * bytes, &segment->order, error));
        for (size_t member = 0; member < (size_t)members; member++) {
            stream_copy(vulkan->stream, segment->order + member * job.inputs,
                        job.parts[member * job.member_parts].input_order, bytes);
        }
    }
    return driver_status(&vulkan->device->driver, error);
}

static Status check_shape(const Matrix *shape, Error *error) {
    int32_t most_inputs = STREAM_STAGING_BYTES / PANEL / 4;
    int32_t most_outputs = VULKAN_MOST_GROUPS * PANEL;
    if (shape->inputs > most_inputs || shape->outputs > most_outputs ||
        shape->inputs % BACKEND_WIDTH_UNIT != 0) {
        return error_set(error, STATUS_UNSUPPORTED,
                         "it is %d by %d, and Vulkan takes up to %d outputs, and a multiple of %d "
                         "inputs up to %d",
                         shape->outputs, shape->inputs, most_outputs, BACKEND_WIDTH_UNIT,
                         most_inputs);
    }
    return STATUS_OK;
}

// Neighbouring parts of one encoding are one segment.
static void list_segments(VulkanMatrix *matrix, const MatrixPart *parts, int32_t *first_parts) {
    VulkanSegment *last = NULL;
    for (int32_t i = 0, outputs = 0; i < matrix->shape.member.part_count; i++) {
        Kernel encoding = encoding_of(&parts[i]);
        if (last == NULL || memcmp(&last->encoding, &encoding, sizeof encoding) != 0) {
            first_parts[matrix->segment_count] = i;
            last = &matrix->segments[matrix->segment_count++];
            *last = (VulkanSegment){encoding, .first_output = outputs};
        }
        last->outputs += parts[i].weights.rows;
        outputs += parts[i].weights.rows;
    }
}

Status vulkan_load_matrix_group(Instance *instance, MatrixKind kind, const MatrixPart *parts,
                                int32_t part_count, int32_t count, MatrixGroup **group,
                                Error *error) {
    (void)kind; // Either way, the parts lie one after another.
    Vulkan *vulkan = (Vulkan *)instance;
    VulkanMatrix *matrix = memory_allocate(1, sizeof *matrix);
    matrix->shape = (MatrixGroup){matrix_of_parts(parts, part_count), count};
    matrix->older = vulkan->newest_matrix;
    vulkan->newest_matrix = matrix;
    *group = &matrix->shape;
    TRY(check_shape(&matrix->shape.member, error));
    AUTO_FREE RandomStock *dummies = memory_allocate((size_t)count * part_count, sizeof *dummies);
    for (int32_t i = 0; i < count * part_count; i++) {
        if (parts[i].random_deviation > 0) {
            dummies[i] = random_stock_for(&vulkan->stocks, &parts[i]);
        }
    }
    int32_t first_parts[MATRIX_MAX_PARTS] = {0};
    list_segments(matrix, parts, first_parts);
    for (int32_t i = 0; i < matrix->segment_count; i++) {
        PanelJob job = {instance->activation_format, .parts = parts + first_parts[i],
                        .member_parts = part_count, .dummies = dummies + first_parts[i],
                        .inputs = matrix->shape.member.inputs};
        TRY(load_segment(vulkan, &matrix->segments[i], count, job, error));
    }
    return STATUS_OK;
}

Status vulkan_load_matrix(Instance *instance, MatrixKind kind, const MatrixPart *parts,
                          int32_t part_count, Matrix **matrix, Error *error) {
    MatrixGroup *group = NULL;
    TRY(vulkan_load_matrix_group(instance, kind, parts, part_count, 1, &group, error));
    *matrix = &group->member;
    return STATUS_OK;
}

void vulkan_free_matrices(Vulkan *vulkan) {
    for (VulkanMatrix *matrix = vulkan->newest_matrix, *older; matrix != NULL; matrix = older) {
        older = matrix->older;
        free(matrix);
    }
    random_stocks_free(&vulkan->stocks);
}
