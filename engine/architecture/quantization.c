#include "engine/architecture/quantization.h"

#include <ctype.h>
#include <string.h>

#include "config/base/field.h"
#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "config/base/words.h"

// Early releases of compressed-tensors called the first two "naive-quantized".
#define COMPRESSED_FORMATS                                                                         \
    "float-quantized int-quantized naive-quantized pack-quantized nvfp4-pack-quantized "           \
    "mxfp4-pack-quantized mixed-precision"
#define MODELOPT_FP8 "fp8 fp8_per_channel_per_token fp8_pb_wo w8a16_fp8"
#define MODELOPT_NVFP4 "nvfp4 w4a16_nvfp4"

enum {
    MAX_BLOCK_SIDE = 1 << 18,
};

// In either case, since the tools that write these differ.
static bool is_among(const char *word, const char *words) {
    char lower[32];
    size_t length = 0;
    for (; word[length] != '\0' && length < sizeof lower; length++) {
        lower[length] = (char)tolower((unsigned char)word[length]);
    }
    return words_have(words, (Slice){lower, length});
}

// A field that is null, false or an empty object says nothing, whatever its name.
static Status refuse_fields(json_t *object, const char *names, bool are_known, Error *error) {
    const char *name = NULL;
    const json_t *value = NULL;
    json_object_foreach(object, name, value) {
        bool is_empty = json_is_null(value) || json_is_false(value) ||
                        (json_is_object(value) && !json_object_size(value));
        if (!is_empty && is_among(name, names) != are_known) {
            return error_set(error, STATUS_UNSUPPORTED, "%.64s is not supported", name);
        }
    }
    return STATUS_OK;
}

static Status refuse_others(json_t *object, const char *known, Error *error) {
    return refuse_fields(object, known, true, error);
}

// `*word` comes as what an absent field means.
static Status read_word(const json_t *object, const char *name, const char **word,
                        const char *known, Error *error) {
    TRY(field_string(object, name, word, error));
    if (!is_among(*word, known)) {
        return error_set(error, STATUS_UNSUPPORTED, "%s \"%.64s\" is not supported", name, *word);
    }
    return STATUS_OK;
}

static Status expect_word(const json_t *object, const char *name, const char *word,
                          const char *known, Error *error) {
    return read_word(object, name, &word, known, error);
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

// Of several, the first stands for all.
static void note_format(Quantization *quantization, Format format) {
    quantization->format = quantization->format != FORMAT_F32 ? quantization->format : format;
}

static Status read_integers(const json_t *object, const char *bits_name, int32_t bits,
                            Quantization *quantization, Error *error) {
    int32_t size = -1;
    TRY(field_integer(object, bits_name, 1, 64, &bits, error));
    TRY(field_integer(object, "group_size", -1, MAX_BLOCK_SIDE, &size, error));
    if (bits != 4 && bits != 8) {
        return error_set(error, STATUS_UNSUPPORTED, "%s is %d: only 4 and 8 are supported",
                         bits_name, bits);
    }
    size = MAX(size, 0);
    if (size % format_block_size(FORMAT_INT4_32) != 0) {
        return error_set(error, STATUS_UNSUPPORTED,
                         "group_size is %d: it must be -1 or a multiple of %d", size,
                         format_block_size(FORMAT_INT4_32));
    }
    quantization->group_size = size > 0 ? size : quantization->group_size;
    bool is_fine = size % format_block_size(FORMAT_INT4) != 0;
    note_format(quantization, (bits == 4 ? FORMAT_INT4 : FORMAT_INT8) + is_fine);
    return STATUS_OK;
}

static Status read_fp8(json_t *config, Quantization *quantization, Error *error) {
    TRY(expect_word(config, "fmt", "e4m3", "e4m3", error));
    TRY(expect_word(config, "activation_scheme", "dynamic", "dynamic static", error));
    TRY(read_block(config, "weight_block_size", quantization, error));
    note_format(quantization, FORMAT_FP8);
    return refuse_others(config,
                         "quant_method fmt activation_scheme weight_block_size scale_fmt "
                         "ignored_layers modules_to_not_convert kv_cache_scheme dequantize "
                         "activation_scale_ub",
                         error);
}

static Status read_floats(json_t *weights, bool is_symmetric, Quantization *quantization,
                          Error *error) {
    int32_t bits = 8;
    int32_t size = 0;
    TRY(field_integer(weights, "num_bits", 1, 64, &bits, error));
    if ((bits != 4 && bits != 8) || !is_symmetric) {
        return error_set(error, STATUS_UNSUPPORTED, "num_bits must be 4 or 8, and symmetric true");
    }
    if (bits == 8) {
        note_format(quantization, FORMAT_FP8);
        TRY(expect_word(weights, "strategy", "tensor", "tensor channel block", error));
        return read_block(weights, "block_structure", quantization, error);
    }
    TRY(field_integer(weights, "group_size", -1, MAX_BLOCK_SIDE, &size, error));
    if (size != 16 && size != 32) {
        return error_set(error, STATUS_UNSUPPORTED, "group_size must be 16 (NVFP4) or 32 (MXFP4)");
    }
    note_format(quantization, size == 16 ? FORMAT_NVFP4 : FORMAT_MXFP4);
    return STATUS_OK;
}

static Status read_group_weights(json_t *weights, Quantization *quantization, Error *error) {
    const char *type = "int";
    bool is_symmetric = true;
    TRY(read_word(weights, "type", &type, "int float", error));
    TRY(field_boolean(weights, "symmetric", &is_symmetric, error));
    if (is_among(type, "float")) {
        TRY(read_floats(weights, is_symmetric, quantization, error));
    } else {
        TRY(expect_word(weights, "strategy", "tensor", "tensor channel group", error));
        TRY(read_integers(weights, "num_bits", 8, quantization, error));
        quantization->needs_zero_points &= !is_symmetric;
    }
    return refuse_others(weights,
                         "type num_bits symmetric strategy block_structure group_size dynamic "
                         "actorder observer observer_kwargs scale_dtype zp_dtype",
                         error);
}

static Status read_group(json_t *group, Quantization *quantization, Error *error) {
    json_t *weights = field_get(group, "weights");
    if (!json_is_object(weights)) {
        return error_set(error, STATUS_UNSUPPORTED, "weights must be an object");
    }
    TRY(expect_word(group, "format", "float-quantized", COMPRESSED_FORMATS, error));
    TRY(error_wrap(error, read_group_weights(weights, quantization, error), "weights"));
    return refuse_others(group, "weights format targets input_activations", error);
}

static Status read_compressed_tensors(json_t *config, Quantization *quantization, Error *error) {
    TRY(expect_word(config, "format", "fakequant", COMPRESSED_FORMATS, error));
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
        expect_word(field_get(config, "sparsity_config"), "format", "dense", "dense", error);
    TRY(error_wrap(error, status, "sparsity_config"));
    return refuse_others(config,
                         "quant_method format config_groups sparsity_config ignore kv_cache_scheme "
                         "quantization_status global_compression_ratio version",
                         error);
}

static Status read_algorithm(const json_t *object, Quantization *quantization, Error *error) {
    const char *algorithm = "";
    TRY(read_word(object, "quant_algo", &algorithm, MODELOPT_FP8 " " MODELOPT_NVFP4, error));
    note_format(quantization, is_among(algorithm, MODELOPT_FP8) ? FORMAT_FP8 : FORMAT_NVFP4);
    return STATUS_OK;
}

static Status read_modelopt(json_t *config, Quantization *quantization, Error *error) {
    json_t *nested = field_get(config, "quantization"); // As in its own file.
    config = quantization->fields = nested != NULL ? nested : config;
    if (!field_is_text(field_get(config, "quant_algo"), "MIXED_PRECISION")) {
        return read_algorithm(config, quantization, error);
    }
    const char *name = NULL;
    json_t *layer = NULL;
    json_object_foreach(field_get(config, "quantized_layers"), name, layer) {
        TRY(error_wrap(error, read_algorithm(layer, quantization, error), "%.128s", name));
    }
    return STATUS_OK;
}

// Most fields of AWQ and GPTQ only record how the search went.
static Status read_awq(json_t *config, Quantization *quantization, Error *error) {
    TRY(expect_word(config, "version", "gemm", "gemm", error));
    TRY(expect_word(config, "format", "gemm", "gemm", error));
    if (field_is_text(field_get(config, "backend"), "llm-awq")) {
        return error_set(error, STATUS_UNSUPPORTED, "backend \"llm-awq\" is not supported");
    }
    TRY(read_integers(config, "bits", 4, quantization, error));
    if (quantization->format >= FORMAT_INT8) {
        return error_set(error, STATUS_UNSUPPORTED, "bits must be 4 in AWQ");
    }
    return refuse_fields(config, "rotation adapter", false, error);
}

static Status read_gptq(json_t *config, Quantization *quantization, Error *error) {
    const char *layout = "gptq";
    const char *name =
        field_get(config, "checkpoint_format") != NULL ? "checkpoint_format" : "format";
    TRY(read_word(config, name, &layout, "gptq gptq_v2", error));
    quantization->has_lowered_zeros = is_among(layout, "gptq");
    TRY(expect_word(config, "pack_dtype", "int32", "int32", error));
    TRY(read_integers(config, "bits", 4, quantization, error));
    return refuse_fields(config, "rotation adapter is_marlin_format", false, error);
}

static Status read_mxfp4(json_t *config, Quantization *quantization, Error *error) {
    note_format(quantization, FORMAT_MXFP4);
    return refuse_others(config, "quant_method modules_to_not_convert dequantize", error);
}

static const struct {
    const char *names;
    QuantMethod method;
    Status (*read)(json_t *config, Quantization *quantization, Error *error);
} METHODS[] = {
    {"fp8 fbgemm_fp8", QUANT_METHOD_FP8, read_fp8},
    {"compressed-tensors", QUANT_METHOD_COMPRESSED_TENSORS, read_compressed_tensors},
    {"modelopt modelopt_fp4", QUANT_METHOD_MODELOPT, read_modelopt},
    {"awq", QUANT_METHOD_AWQ, read_awq},
    {"gptq", QUANT_METHOD_GPTQ, read_gptq},
    {"mxfp4", QUANT_METHOD_MXFP4, read_mxfp4},
};

static Status read_method(json_t *config, Quantization *quantization, Error *error) {
    // Some of ModelOpt's releases name no method.
    const char *method = field_get(config, "quant_algo") != NULL ? "modelopt" : "";
    TRY(field_string(config, "quant_method", &method, error));
    for (size_t i = 0; i < COUNT_OF(METHODS); i++) {
        if (is_among(method, METHODS[i].names)) {
            *quantization =
                (Quantization){METHODS[i].method, .needs_zero_points = true, .fields = config};
            return METHODS[i].read(config, quantization, error);
        }
    }
    return error_set(error, STATUS_UNSUPPORTED,
                     "quant_method \"%.64s\" is not supported: use a checkpoint in awq, gptq, "
                     "compressed-tensors, fp8, fbgemm_fp8, modelopt or mxfp4, or a GGUF file",
                     method);
}

Status quantization_read(const json_t *config, Quantization *quantization, Error *error) {
    json_t *own = field_get(config, "quantization_config");
    own = own != NULL ? own : field_get(field_get(config, "text_config"), "quantization_config");
    *quantization = (Quantization){0};
    Status status = own != NULL ? read_method(own, quantization, error) : STATUS_OK;
    return error_wrap(error, status, "quantization_config");
}
