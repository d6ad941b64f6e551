// Puts a coded matrix's numbers together into blocks. A task has a tile of outputs, which it takes
// a block at a time, so that what it reads stays in the cache whichever way the tensors lie.
#include <stdatomic.h>
#include <stdlib.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "engine/architecture/coded_matrix.h"
#include "kernels/quant/block.h"

enum {
    TASK_OUTPUTS = 32, // Few, so that an expert is work for many threads.
    SLICE = 32,     // Codes. Those of 4 bits are in the low halves of 16 bytes, and then the high.
    FP8_NAN = 0x7F, // Those above are negative.
    POWER_NAN = 0xFF,
};

typedef struct {
    const CodedMatrix *matrix;
    const BlockLayout *layout;
    size_t *column_bits; // Where each column's codes are, from an output's first.
    uint8_t *blocks;
    atomic_bool has_bad_scale;
} Transcoding;

// Where one output's numbers begin, in bits.
typedef struct {
    size_t codes;
    size_t scales;
    size_t zero_points;
} OutputBits;

static size_t output_bit(const CodeArray *array, int32_t output) {
    if (array->data == NULL) {
        return 0;
    }
    int32_t run = array->outputs.run;
    int32_t place = output % run;
    place = array->is_shuffled ? place / 2 + place % 2 * run / 2 : place;
    return output / run * array->outputs.stride + (size_t)place * array->bits;
}

static size_t input_bit(const CodeArray *array, int32_t input) {
    int32_t run = array->inputs.run;
    return input / run * array->inputs.stride + (size_t)(input % run) * array->bits;
}

static void read_slice(const Transcoding *job, size_t start, int32_t first,
                       uint8_t *restrict codes) {
    const CodeArray *array = &job->matrix->codes;
    const uint8_t *data = array->data;
    if (array->bits == 4 && array->inputs.stride == (size_t)4 * array->inputs.run &&
        job->matrix->input_order == NULL) {
        data += (start + job->column_bits[first]) / 8; // They follow one another.
        for (int i = 0; i < SLICE / 2; i++) {
            codes[2 * i] = data[i] & 15;
            codes[2 * i + 1] = data[i] >> 4;
        }
        return;
    }
    for (int i = 0; i < SLICE; i++) {
        size_t bit = start + job->column_bits[first + i];
        codes[i] = data[bit / 8] >> bit % 8 & ((1 << array->bits) - 1);
    }
}

static void write_codes(const Transcoding *job, size_t start, int32_t first, uint8_t *stored) {
    const CodeArray *array = &job->matrix->codes;
    uint8_t sign = array->is_signed ? 0 : 0x80; // A block has 8 bits in two's complement.
    for (int32_t done = 0; done < job->layout->size;
         done += SLICE, stored += SLICE * array->bits / 8) {
        uint8_t codes[SLICE];
        read_slice(job, start, first + done, codes);
        for (int i = 0; array->bits == 4 && i < SLICE / 2; i++) {
            stored[i] = (uint8_t)(codes[i] | codes[SLICE / 2 + i] << 4);
        }
        for (int i = 0; array->bits == 8 && i < SLICE; i++) {
            stored[i] = codes[i] ^ sign;
        }
    }
}

static int8_t read_zero_point(const CodedMatrix *matrix, size_t bit) {
    const CodeArray *array = &matrix->zero_points;
    if (array->is_signed) {
        return (int8_t)array->data[bit / 8];
    }
    uint32_t word = 0;
    memcpy(&word, array->data + bit / 32 * sizeof word, sizeof word);
    int32_t stored =
        (int32_t)((word + matrix->zero_word_bias) >> bit % 32 & ((1u << array->bits) - 1));
    return (int8_t)(stored - (1 << (array->bits - 1)));
}

// Returns whether they are numbers.
static bool write_scales(const Transcoding *job, OutputBits start, int32_t group, uint8_t *block) {
    const CodedMatrix *matrix = job->matrix;
    const BlockLayout *layout = job->layout;
    const uint8_t *stored =
        matrix->scales.data + (start.scales + group * matrix->scales.inputs.stride) / 8;
    if (layout->scale_kind == SCALE_POWER) {
        *block = *stored;
        return *stored != POWER_NAN;
    }
    float scale = matrix->global_scale / 2; // Its levels are twice FP4's.
    bool are_numbers = true;
    if (layout->has_fp8_subs) {
        for (int i = 0; i < block_groups(layout); i++) {
            block[layout->subs.low.offset + i] = stored[i];
            are_numbers = are_numbers && stored[i] < FP8_NAN;
        }
    } else {
        const CodeArray *zeros = &matrix->zero_points;
        format_unpack(matrix->scale_format, stored, 1, &scale);
        block[layout->zero_point_offset] =
            zeros->data != NULL
                ? read_zero_point(matrix, start.zero_points + group * zeros->inputs.stride)
                : 0;
    }
    memcpy(block, &scale, sizeof scale);
    return are_numbers && isfinite(scale);
}

static void transcode_tile(void *context, int32_t tile, int32_t thread) {
    (void)thread;
    Transcoding *job = context;
    const CodedMatrix *matrix = job->matrix;
    const BlockLayout *layout = job->layout;
    int32_t outputs = MIN(TASK_OUTPUTS, matrix->weights.rows - tile * TASK_OUTPUTS);
    OutputBits starts[TASK_OUTPUTS];
    for (int32_t i = 0; i < outputs; i++) {
        int32_t output = tile * TASK_OUTPUTS + i;
        starts[i] =
            (OutputBits){output_bit(&matrix->codes, output), output_bit(&matrix->scales, output),
                         output_bit(&matrix->zero_points, output)};
    }
    size_t row_bytes = format_bytes(matrix->weights.format, matrix->weights.columns);
    uint8_t *blocks = job->blocks + (size_t)tile * TASK_OUTPUTS * row_bytes;
    for (int32_t first = 0; first < matrix->weights.columns;
         first += layout->size, blocks += layout->bytes) {
        int32_t group = coded_matrix_group(matrix, first);
        for (int32_t i = 0; i < outputs; i++) {
            uint8_t *block = blocks + i * row_bytes;
            write_codes(job, starts[i].codes, first, block + layout->codes.low.offset);
            if (!write_scales(job, starts[i], group, block)) {
                job->has_bad_scale = true;
            }
        }
    }
}

Status coded_matrix_transcode(const CodedMatrix *matrix, ThreadPool *threads, void *blocks,
                              Error *error) {
    int32_t columns = matrix->weights.columns;
    Transcoding job = {matrix, block_layout(matrix->weights.format),
                       memory_allocate(columns, sizeof(size_t)), blocks, false};
    for (int32_t column = 0; column < columns; column++) {
        int32_t input = matrix->input_order != NULL ? matrix->input_order[column] : column;
        job.column_bits[column] = input_bit(&matrix->codes, input);
    }
    thread_pool_run(threads, DIVIDE_UP(matrix->weights.rows, TASK_OUTPUTS), transcode_tile, &job);
    free(job.column_bits);
    if (job.has_bad_scale) {
        return error_set(error, STATUS_INVALID, "tensor %s holds a number that is no scale",
                         matrix->scale_name);
    }
    return STATUS_OK;
}
