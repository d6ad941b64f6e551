#include "engine/architecture/coded_matrix.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "engine/load/gguf_tensors.h"
#include "kernels/quant/block.h"

// How a method's tensors end, after a matrix's stem. NULL is one that it does not have.
typedef struct {
    QuantMethod method;
    const char *codes;
    const char *scales;
    const char *zero_points;
    const char *groups;
    const char *global_scale;
} Endings;

static const Endings ENDINGS[] = {
    {QUANT_METHOD_AWQ, ".qweight", ".scales", ".qzeros", NULL, NULL},
    {QUANT_METHOD_GPTQ, ".qweight", ".scales", ".qzeros", ".g_idx", NULL},
    {QUANT_METHOD_COMPRESSED_TENSORS, ".weight_packed", ".weight_scale", ".weight_zero_point",
     ".weight_g_idx", ".weight_global_scale"},
    {QUANT_METHOD_COMPRESSED_TENSORS, ".weight", ".weight_scale", ".weight_zero_point",
     ".weight_g_idx", NULL},
    {QUANT_METHOD_MODELOPT, ".weight", ".weight_scale", NULL, NULL, ".weight_scale_2"},
    {QUANT_METHOD_MXFP4, "_blocks", "_scales", NULL, NULL, NULL},
};

typedef struct {
    const Checkpoint *checkpoint;
    const Quantization *quantization;
    const char *name;
    const Endings *endings;
    CodedMatrix *matrix;
    int32_t group_count;
    Error *error;
} Finder;

size_t coded_stem_length(const char *name) {
    const char *dot = strrchr(name, '.');
    return dot != NULL && strcmp(dot, ".weight") == 0 ? (size_t)(dot - name) : strlen(name);
}

// Empty if there is no such ending.
static TensorName name_with(const Finder *finder, const char *ending) {
    TensorName name = {""};
    if (ending != NULL) {
        snprintf(name.text, sizeof name.text, "%.*s%s", (int)coded_stem_length(finder->name),
                 finder->name, ending);
    }
    return name;
}

static const CheckpointTensor *integers_with(const Finder *finder, const char *ending) {
    return checkpoint_integers(finder->checkpoint, name_with(finder, ending).text);
}

static const Endings *find_endings(const Finder *finder) {
    for (const Endings *each = ENDINGS; each < ENDINGS + COUNT_OF(ENDINGS); each++) {
        if (each->method == finder->quantization->method &&
            integers_with(finder, each->codes) != NULL) {
            return each;
        }
    }
    return NULL;
}

bool coded_matrix_exists(const Checkpoint *checkpoint, const Quantization *quantization,
                         const char *name) {
    return find_endings(&(Finder){checkpoint, quantization, name, .endings = NULL}) != NULL;
}

Status coded_matrix_refuse_stray(const Checkpoint *checkpoint, const char *name, Error *error) {
    Finder finder = {checkpoint, .name = name};
    for (size_t i = 0; i < COUNT_OF(ENDINGS) && !checkpoint_has(checkpoint, name); i++) {
        const CheckpointTensor *codes = integers_with(&finder, ENDINGS[i].codes);
        if (codes != NULL) {
            return error_set(error, STATUS_UNSUPPORTED,
                             "tensor %s is quantised, but no quantization_config in config.json "
                             "has its method, or it is a picture encoder's",
                             codes->host.name);
        }
    }
    return STATUS_OK;
}

// Whether the method's tensors have a row for each input, and not for each output.
static bool is_transposed(const Finder *finder) {
    QuantMethod method = finder->quantization->method;
    return method == QUANT_METHOD_AWQ || method == QUANT_METHOD_GPTQ;
}

static int32_t word_bits(const HostTensor *tensor) {
    return 8 * (int32_t)format_bytes(tensor->format, 1);
}

// Finds the strides of `array`, whose runs are set, and checks that it has numbers for so many.
static Status place_array(const Finder *finder, const HostTensor *tensor, int32_t outputs,
                          int32_t inputs, CodeArray *array) {
    CodeAxis *axes[] = {&array->outputs, &array->inputs};
    int32_t words[] = {DIVIDE_UP(outputs, axes[0]->run), DIVIDE_UP(inputs, axes[1]->run)};
    int down = is_transposed(finder);
    int across = !down;
    // gpt-oss gives each group a row of its own.
    bool is_folded = finder->quantization->method == QUANT_METHOD_MXFP4 &&
                     (int64_t)tensor->rows * tensor->columns == (int64_t)words[0] * words[1] &&
                     tensor->columns == 16;
    if (!is_folded && (tensor->rows != words[down] || tensor->columns != words[across])) {
        return error_set(finder->error, STATUS_INVALID,
                         "tensor %s is %d x %d, but the configuration calls for %d x %d",
                         tensor->name, tensor->rows, tensor->columns, words[down], words[across]);
    }
    array->data = tensor->data;
    axes[across]->stride = word_bits(tensor);
    axes[down]->stride = (size_t)word_bits(tensor) * words[across];
    return STATUS_OK;
}

static Status place_integers(const Finder *finder, const CheckpointTensor *tensor, int32_t bits,
                             bool packs_outputs, int32_t inputs, CodeArray *array) {
    int32_t run = word_bits(&tensor->host) / bits;
    *array = (CodeArray){
        .bits = bits,
        .is_signed = tensor->integers == INTEGERS_I8,
        .is_shuffled = finder->quantization->method == QUANT_METHOD_AWQ,
        .outputs.run = packs_outputs ? run : 1,
        .inputs.run = packs_outputs ? 1 : run,
    };
    return place_array(finder, &tensor->host, finder->matrix->weights.rows, inputs, array);
}

// Integers of 32 bits hold codes of 4 or 8, whichever fills them.
static Status find_codes(const Finder *finder, const CheckpointTensor *codes) {
    HostTensor *weights = &finder->matrix->weights;
    bool is_awq = finder->quantization->method == QUANT_METHOD_AWQ;
    int64_t stored_bits = (int64_t)codes->host.rows * codes->host.columns * word_bits(&codes->host);
    bool is_wide = codes->integers == INTEGERS_I8 ||
                   (codes->integers == INTEGERS_I32 && !is_awq &&
                    stored_bits / 8 == (int64_t)weights->rows * weights->columns);
    weights->name = codes->host.name;
    weights->format = is_wide ? FORMAT_INT8 : FORMAT_INT4;
    bool is_only_fp4 = finder->endings->zero_points == NULL;
    if (is_only_fp4 ? codes->integers != INTEGERS_U8
                    : is_transposed(finder) && codes->integers != INTEGERS_I32) {
        return error_set(finder->error, STATUS_UNSUPPORTED, "tensor %s: dtype must be %s",
                         weights->name, is_only_fp4 ? "U8" : "I32");
    }
    return place_integers(finder, codes, is_wide ? 8 : 4, is_awq, weights->columns,
                          &finder->matrix->codes);
}

// A scale for the whole matrix has no strides.
static Status place_scales(Finder *finder, const HostTensor *scales, int32_t group_size) {
    CodedMatrix *matrix = finder->matrix;
    matrix->scale_name = scales->name;
    matrix->scale_format = scales->format;
    matrix->scales =
        (CodeArray){scales->data, word_bits(scales), .outputs.run = 1, .inputs.run = 1};
    matrix->group_size = group_size;
    finder->group_count = DIVIDE_UP(matrix->weights.columns, group_size);
    if (finder->group_count == 1 && scales->rows == 1 && scales->columns == 1) {
        return STATUS_OK;
    }
    return place_array(finder, scales, matrix->weights.rows, finder->group_count, &matrix->scales);
}

static Status check_whole_blocks(const Finder *finder) {
    const HostTensor *weights = &finder->matrix->weights;
    int32_t size = format_block_size(weights->format);
    if (weights->columns % size != 0) {
        return error_set(finder->error, STATUS_UNSUPPORTED,
                         "tensor %s: its rows of %d must be a multiple of %d", weights->name,
                         weights->columns, size);
    }
    return STATUS_OK;
}

// compressed-tensors stores the inverse of what ModelOpt does.
static Status read_global_scale(const Finder *finder) {
    TensorName name = name_with(finder, finder->endings->global_scale);
    HostTensor stored;
    TRY(checkpoint_tensor(finder->checkpoint, name.text, 1, 1, &stored, finder->error));
    float value = 0;
    format_unpack(stored.format, stored.data, 1, &value);
    float scale = finder->quantization->method == QUANT_METHOD_MODELOPT ? value : 1 / value;
    if (!isfinite(scale) || scale < 0) {
        return error_set(finder->error, STATUS_INVALID, "tensor %s holds %g, which is no scale",
                         stored.name, value);
    }
    finder->matrix->global_scale = scale;
    return STATUS_OK;
}

// MXFP4's scales are bytes, and NVFP4's are FP8.
static Status find_fp4(Finder *finder) {
    const CheckpointTensor *powers = integers_with(finder, finder->endings->scales);
    bool is_mx = powers != NULL && powers->integers == INTEGERS_U8;
    HostTensor scales = is_mx ? powers->host : (HostTensor){0};
    if (!is_mx) {
        TensorName name = name_with(finder, finder->endings->scales);
        TRY(checkpoint_find(finder->checkpoint, name.text, &scales, finder->error));
        if (scales.format != FORMAT_FP8 || finder->endings->global_scale == NULL) {
            return error_set(finder->error, STATUS_UNSUPPORTED,
                             "tensor %s: dtype must be U8 for MXFP4, or F8_E4M3 for NVFP4",
                             scales.name);
        }
        TRY(read_global_scale(finder));
    }
    Format format = finder->matrix->weights.format = is_mx ? FORMAT_MXFP4 : FORMAT_NVFP4;
    TRY(check_whole_blocks(finder));
    return place_scales(finder, &scales, block_layout(format)->group_size);
}

static int32_t stored_group(const CodedMatrix *matrix, int32_t input) {
    int32_t group = 0;
    memcpy(&group, matrix->groups + input * sizeof group, sizeof group);
    return group;
}

int32_t coded_matrix_group(const CodedMatrix *matrix, int32_t column) {
    int32_t input = matrix->input_order != NULL ? matrix->input_order[column] : column;
    return matrix->groups != NULL ? stored_group(matrix, input) : input / matrix->group_size;
}

// By group, and within one in their own order.
static int32_t *sort_inputs(const CodedMatrix *matrix, int32_t group_count) {
    int32_t inputs = matrix->weights.columns;
    int32_t *order = memory_allocate(inputs, sizeof *order);
    int32_t *starts = memory_allocate(group_count + 1, sizeof *starts);
    for (int32_t input = 0; input < inputs; input++) {
        starts[stored_group(matrix, input) + 1]++;
    }
    for (int32_t group = 1; group < group_count; group++) {
        starts[group] += starts[group - 1];
    }
    for (int32_t input = 0; input < inputs; input++) {
        order[starts[stored_group(matrix, input)]++] = input;
    }
    free(starts);
    return order;
}

// With desc_act, the inputs that share a scale lie anywhere in the row.
static Status read_groups(const Finder *finder, const CheckpointTensor *groups) {
    CodedMatrix *matrix = finder->matrix;
    int32_t inputs = matrix->weights.columns;
    if (groups->integers != INTEGERS_I32 || groups->host.rows != 1 ||
        groups->host.columns != inputs) {
        return error_set(finder->error, STATUS_INVALID, "tensor %s must be %d numbers in I32",
                         groups->host.name, inputs);
    }
    matrix->groups = groups->host.data;
    bool is_sorted = true;
    for (int32_t input = 0; input < inputs; input++) {
        int32_t group = stored_group(matrix, input);
        if (group < 0 || group >= finder->group_count) {
            return error_set(finder->error, STATUS_INVALID,
                             "tensor %s holds %d, but there are %d groups", groups->host.name,
                             group, finder->group_count);
        }
        is_sorted = is_sorted && (input == 0 || stored_group(matrix, input - 1) <= group);
    }
    matrix->input_order = is_sorted ? NULL : sort_inputs(matrix, finder->group_count);
    return STATUS_OK;
}

static bool has_a_group_a_block(const CodedMatrix *matrix) {
    int32_t size = format_block_size(matrix->weights.format);
    bool has = matrix->weights.columns % size == 0;
    for (int32_t first = 0; has && first < matrix->weights.columns; first += size) {
        has = coded_matrix_group(matrix, first) == coded_matrix_group(matrix, first + size - 1);
    }
    return has;
}

// The larger blocks where they will do.
static Status choose_blocks(const Finder *finder) {
    HostTensor *weights = &finder->matrix->weights;
    weights->format += !has_a_group_a_block(finder->matrix);
    TRY(check_whole_blocks(finder));
    if (!has_a_group_a_block(finder->matrix)) {
        return error_set(finder->error, STATUS_UNSUPPORTED,
                         "tensor %s: each group must have a multiple of %d inputs", weights->name,
                         format_block_size(weights->format));
    }
    return STATUS_OK;
}

static Status find_zero_points(const Finder *finder) {
    CodedMatrix *matrix = finder->matrix;
    TensorName name = name_with(finder, finder->endings->zero_points);
    const CheckpointTensor *zeros = checkpoint_integers(finder->checkpoint, name.text);
    if (zeros == NULL && !finder->quantization->needs_zero_points &&
        !checkpoint_has(finder->checkpoint, name.text)) {
        return STATUS_OK;
    }
    if (zeros == NULL || zeros->integers == INTEGERS_U8 ||
        (zeros->integers == INTEGERS_I8 && is_transposed(finder))) {
        return error_set(finder->error, STATUS_INVALID,
                         "tensor %s is missing, or not in the codes' dtype", name.text);
    }
    int32_t bits = zeros->integers == INTEGERS_I8 ? 8 : matrix->codes.bits;
    // The tools take 1 from each number of a word at once, so a zero point of 0 borrows from the
    // next.
    matrix->zero_word_bias =
        finder->quantization->has_lowered_zeros ? UINT32_MAX / ((1u << bits) - 1) : 0;
    if (matrix->scales.outputs.stride == 0 && zeros->integers == INTEGERS_I8 && zeros->bytes == 1) {
        matrix->zero_points =
            (CodeArray){zeros->host.data, bits, true, .outputs.run = 1, .inputs.run = 1};
        return STATUS_OK;
    }
    return place_integers(finder, zeros, bits, true, finder->group_count, &matrix->zero_points);
}

// The configuration's size of a group tells where a last, shorter one begins. A matrix may have
// another size, which then divides its rows.
static Status find_integers(Finder *finder) {
    HostTensor scales;
    TensorName name = name_with(finder, finder->endings->scales);
    TRY(checkpoint_find(finder->checkpoint, name.text, &scales, finder->error));
    int32_t inputs = finder->matrix->weights.columns;
    int32_t count = MAX(is_transposed(finder) ? scales.rows : scales.columns, 1);
    int32_t size = finder->quantization->group_size;
    if (size == 0 || (DIVIDE_UP(inputs, size) != count && inputs % count == 0)) {
        size = MAX(inputs / count, 1);
    }
    TRY(place_scales(finder, &scales, size));
    const CheckpointTensor *groups = integers_with(finder, finder->endings->groups);
    if (groups == NULL &&
        checkpoint_has(finder->checkpoint, name_with(finder, finder->endings->groups).text)) {
        return error_set(finder->error, STATUS_UNSUPPORTED, "tensor %s: dtype must be I32",
                         name_with(finder, finder->endings->groups).text);
    }
    TRY(groups != NULL ? read_groups(finder, groups) : STATUS_OK);
    TRY(choose_blocks(finder));
    return find_zero_points(finder);
}

Status coded_matrix_find(const Checkpoint *checkpoint, const Quantization *quantization,
                         const char *name, CodedMatrix *matrix, Error *error) {
    Finder finder = {checkpoint, quantization, name, NULL, matrix, 0, error};
    finder.endings = find_endings(&finder);
    INVARIANT(finder.endings != NULL);
    const CheckpointTensor *codes = integers_with(&finder, finder.endings->codes);
    TRY(find_codes(&finder, codes));
    return codes->integers == INTEGERS_U8 ? find_fp4(&finder) : find_integers(&finder);
}
