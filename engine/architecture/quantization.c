#include "engine/architecture/quantization.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "config/base/field.h"
#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "kernels/fp8.h"

#define WORDS(...) ((const char *const[]){__VA_ARGS__, NULL})

enum {
    MAX_BLOCK_SIDE = 1 << 18,
};

static bool is_among(const char *word, const char *const *words) {
    while (*words != NULL && strcmp(*words, word) != 0) {
        words++;
    }
    return *words != NULL;
}

// A field that is null or an empty object says nothing, whatever its name.
static Status refuse_others(json_t *object, const char *const *known, Error *error) {
    const char *name = NULL;
    const json_t *value = NULL;
    json_object_foreach(object, name, value) {
        bool is_empty = json_is_null(value) || (json_is_object(value) && !json_object_size(value));
        if (!is_empty && !is_among(name, known)) {
            return error_set(error, STATUS_UNSUPPORTED, "%.64s is not supported", name);
        }
    }
    return STATUS_OK;
}

// `word` is what an absent field means.
static Status expect_word(const json_t *object, const char *name, const char *word,
                          const char *const *known, Error *error) {
    TRY(field_string(object, name, &word, error));
    if (!is_among(word, known)) {
        return error_set(error, STATUS_UNSUPPORTED, "%s \"%.64s\" is not supported", name, word);
    }
    return STATUS_OK;
}

static Status read_block(json_t *object, const char *name, Quantization *quantization,
                         Error *error) {
    json_t *sides = field_get(object, name);
    if (sides == NULL) {
        return STATUS_OK;
    }
    json_int_t outputs = 0;
    json_int_t inputs = 0;
    if (json_unpack(sides, "[II!]", &outputs, &inputs) != 0 || MIN(outputs, inputs) < 1 ||
        MAX(outputs, inputs) > MAX_BLOCK_SIDE || inputs % BACKEND_FP8_BLOCK_UNIT != 0) {
        return error_set(error, STATUS_UNSUPPORTED,
                         "%s must be two sizes from 1 to %d, the second a multiple of %d", name,
                         MAX_BLOCK_SIDE, BACKEND_FP8_BLOCK_UNIT);
    }
    if (quantization->block_inputs > 0 &&
        (quantization->block_outputs != outputs || quantization->block_inputs != inputs)) {
        return error_set(error, STATUS_UNSUPPORTED, "%s must be the same in every group", name);
    }
    quantization->block_outputs = (int32_t)outputs;
    quantization->block_inputs = (int32_t)inputs;
    return STATUS_OK;
}

static Status read_fp8(json_t *config, Quantization *quantization, Error *error) {
    TRY(expect_word(config, "fmt", "e4m3", WORDS("e4m3"), error));
    TRY(expect_word(config, "activation_scheme", "dynamic", WORDS("dynamic", "static"), error));
    TRY(read_block(config, "weight_block_size", quantization, error));
    if (quantization->block_inputs == 0) {
        quantization->block_outputs = quantization->block_inputs = 128; // transformers' default.
    }
    return refuse_others(config,
                         WORDS("quant_method", "fmt", "activation_scheme", "weight_block_size",
                               "scale_fmt", "ignored_layers", "modules_to_not_convert",
                               "kv_cache_scheme", "dequantize"),
                         error);
}

static Status read_group_weights(json_t *weights, Quantization *quantization, Error *error) {
    int32_t bits = 8;
    bool is_symmetric = true;
    TRY(expect_word(weights, "type", "int", WORDS("float"), error));
    TRY(field_integer(weights, "num_bits", 1, 64, &bits, error));
    TRY(field_boolean(weights, "symmetric", &is_symmetric, error));
    if (bits != 8 || !is_symmetric) {
        return error_set(error, STATUS_UNSUPPORTED, "num_bits must be 8, and symmetric true");
    }
    TRY(expect_word(weights, "strategy", "tensor", WORDS("tensor", "channel", "block"), error));
    TRY(read_block(weights, "block_structure", quantization, error));
    return refuse_others(weights,
                         WORDS("type", "num_bits", "symmetric", "strategy", "block_structure",
                               "group_size", "dynamic", "actorder", "observer", "observer_kwargs",
                               "scale_dtype", "zp_dtype"),
                         error);
}

// Early releases of compressed-tensors called the same files "naive-quantized".
static Status expect_floats(const json_t *object, const char *otherwise, Error *error) {
    return expect_word(object, "format", otherwise, WORDS("float-quantized", "naive-quantized"),
                       error);
}

static Status read_group(json_t *group, Quantization *quantization, Error *error) {
    json_t *weights = field_get(group, "weights");
    if (!json_is_object(weights)) {
        return error_set(error, STATUS_UNSUPPORTED, "weights must be an object");
    }
    TRY(expect_floats(group, "float-quantized", error));
    TRY(error_wrap(error, read_group_weights(weights, quantization, error), "weights"));
    return refuse_others(group, WORDS("weights", "format", "targets", "input_activations"), error);
}

static Status read_compressed_tensors(json_t *config, Quantization *quantization, Error *error) {
    TRY(expect_floats(config, "fakequant", error));
    json_t *groups = field_get(config, "config_groups");
    if (json_object_size(groups) == 0) {
        return error_set(error, STATUS_INVALID, "config_groups is missing or empty");
    }
    const char *name = NULL;
    json_t *group = NULL;
    json_object_foreach(groups, name, group) {
        TRY(error_wrap(error, read_group(group, quantization, error), "%.64s", name));
    }
    // Zeros that are stored as any other weight need nothing of a reader.
    Status status =
        expect_word(field_get(config, "sparsity_config"), "format", "dense", WORDS("dense"), error);
    TRY(error_wrap(error, status, "sparsity_config"));
    return refuse_others(config,
                         WORDS("quant_method", "format", "config_groups", "sparsity_config",
                               "ignore", "kv_cache_scheme", "quantization_status",
                               "global_compression_ratio", "version"),
                         error);
}

static Status read_method(json_t *config, Quantization *quantization, Error *error) {
    const char *method = "";
    TRY(field_string(config, "quant_method", &method, error));
    if (strcmp(method, "fp8") == 0) {
        return read_fp8(config, quantization, error);
    }
    if (strcmp(method, "compressed-tensors") == 0) {
        return read_compressed_tensors(config, quantization, error);
    }
    return error_set(error, STATUS_UNSUPPORTED,
                     "quant_method \"%.64s\" is not supported: only fp8 and compressed-tensors are",
                     method);
}

Status quantization_read(const json_t *config, Quantization *quantization, Error *error) {
    json_t *own = field_get(config, "quantization_config");
    *quantization = (Quantization){.is_fp8 = own != NULL};
    Status status = own != NULL ? read_method(own, quantization, error) : STATUS_OK;
    return error_wrap(error, status, "quantization_config");
}

// Finds what one scale covers from how many there are.
static Status read_coverage(const Quantization *quantization, const HostTensor *weights,
                            const HostTensor *stored, Fp8Scales *scales, Error *error) {
    const Fp8Scales coverages[] = {
        {NULL, weights->rows, weights->columns},
        {NULL, 1, weights->columns},
        {NULL, quantization->block_outputs, quantization->block_inputs},
    };
    for (size_t i = 0; i < COUNT_OF(coverages) && coverages[i].inputs > 0; i++) {
        if (stored->rows == DIVIDE_UP(weights->rows, coverages[i].outputs) &&
            stored->columns == DIVIDE_UP(weights->columns, coverages[i].inputs)) {
            *scales = coverages[i];
            return STATUS_OK;
        }
    }
    return error_set(error, STATUS_INVALID,
                     "tensor %s is %d x %d, which is not one scale for the matrix of %d x %d, for "
                     "each row, or for each block that the configuration gives",
                     stored->name, stored->rows, stored->columns, weights->rows, weights->columns);
}

static Status read_values(const HostTensor *stored, Fp8Scales *scales, Error *error) {
    size_t count = (size_t)stored->rows * stored->columns;
    float *values = memory_allocate(count, sizeof *values);
    scales->values = values;
    format_unpack(stored->format, stored->data, count, values);
    for (size_t i = 0; i < count; i++) {
        if (!isfinite(values[i]) || values[i] < 0) {
            return error_set(error, STATUS_INVALID, "tensor %s holds %g, which is no scale",
                             stored->name, values[i]);
        }
    }
    return STATUS_OK;
}

Status quantization_scales(const Checkpoint *checkpoint, const Quantization *quantization,
                           const HostTensor *weights, Fp8Scales *scales, Error *error) {
    bool is_fp8 = weights->format == FORMAT_FP8;
    if (!quantization->is_fp8) {
        return is_fp8 ? error_set(error, STATUS_INVALID,
                                  "tensor %s is FP8, but config.json has no quantization_config",
                                  weights->name)
                      : STATUS_OK;
    }
    // Despite its name, a weight_scale_inv multiplies the codes, as a weight_scale does.
    char name[160];
    snprintf(name, sizeof name, "%s_scale_inv", weights->name);
    if (!checkpoint_has(checkpoint, name)) {
        snprintf(name, sizeof name, "%s_scale", weights->name);
    }
    if (!is_fp8) {
        return checkpoint_has(checkpoint, name)
                   ? error_set(error, STATUS_INVALID, "tensor %s has scales, but is %s and not FP8",
                               weights->name, format_name(weights->format))
                   : STATUS_OK;
    }
    HostTensor stored;
    TRY(checkpoint_find(checkpoint, name, &stored, error));
    TRY(read_coverage(quantization, weights, &stored, scales, error));
    return read_values(&stored, scales, error);
}

void quantization_dequantize(const MatrixPart *part, float *values) {
    for (int32_t row = 0; row < part->weights.rows; row++) {
        fp8_read_weights(part, row, values + (size_t)row * part->weights.columns);
    }
}
