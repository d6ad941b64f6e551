#include <criterion/criterion.h>
#include <stdlib.h>

#include "config/base/memory.h"
#include "tests/unit/load/model_folder.h"

TestSuite(quantization, .fini = scratch_remove, .timeout = 60);

// `valid` is accepted, and refused after each of the changes.
static void expect_refusals(const char *valid, const char *const faults[][2], size_t count) {
    for (size_t i = 0; i < count; i++) {
        ModelFolder folder = model_folder_create();
        char *change = memory_format("{'quantization_config': %s}", faults[i][0]);
        model_folder_configure(&folder, valid);
        model_folder_expect_shape();
        model_folder_configure(&folder, change);
        model_folder_expect_refusal(faults[i][1]);
        free(change);
        model_folder_destroy(&folder);
    }
}

Test(quantization, names_what_it_cannot_run_of_the_fp8_method) {
    static const char *const faults[][2] = {
        {"{'quant_method': 'hqq'}", "quantization_config: quant_method \"hqq\""},
        {"'fp8'", "quantization_config: quant_method"},
        {"{'fmt': 'e5m2'}", "fmt \"e5m2\""},
        {"{'activation_scheme': 3}", "activation_scheme must be a string"},
        {"{'weight_block_size': [32, 32]}", "weight_block_size must be"},
        {"{'weight_block_size': [0, 128]}", "weight_block_size must be"},
        {"{'weight_block_size': [128]}", "weight_block_size must be"},
        {"{'weight_block_size': [128, 4294967424]}", "weight_block_size must be"},
        {"{'rotated': true}", "rotated is not supported"},
    };
    expect_refusals("{'quantization_config': {'quant_method': 'fp8', 'fmt': 'e4m3'}}", faults,
                    COUNT_OF(faults));
}

#define GROUP(fields) "{'config_groups': {'first': {" fields "}}}"

Test(quantization, names_what_it_cannot_run_of_compressed_tensors) {
    static const char *const faults[][2] = {
        {"{'format': 'marlin-24'}", "format \"marlin-24\""},
        {"{'config_groups': []}", "config_groups is missing"},
        {"{'sparsity_config': {'format': 'sparse-24-bitmask'}}", "sparsity_config: format"},
        {"{'transform_config': {'config_groups': {}}}", "transform_config is not supported"},
        {GROUP("'format': 'mxfp8-quantized'"), "first: format"},
        {GROUP("'weights': null"), "first: weights must be"},
        {GROUP("'output_activations': {'num_bits': 8}"), "first: output_activations"},
        {GROUP("'weights': {'type': 'lut'}"), "first: weights: type \"lut\""},
        {GROUP("'weights': {'type': 'int', 'num_bits': 3}"), "num_bits is 3: only 4 and 8"},
        {GROUP("'weights': {'type': 'int', 'group_size': 16}"), "group_size is 16"},
        {GROUP("'weights': {'type': 'int', 'strategy': 'block'}"), "strategy \"block\""},
        {GROUP("'weights': {'num_bits': 6}"), "num_bits must be 4 or 8"},
        {GROUP("'weights': {'num_bits': 4, 'group_size': 64}"), "group_size must be 16"},
        {GROUP("'weights': {'symmetric': false}"), "symmetric true"},
        {GROUP("'weights': {'strategy': 'group'}"), "strategy \"group\""},
        {GROUP("'weights': {'block_structure': [64, 128]}"), "the same in every group"},
    };
    expect_refusals("{'quantization_config': {'quant_method': 'compressed-tensors', 'format': "
                    "'float-quantized', 'transform_config': {}, 'config_groups': {"
                    "'first': {'weights': {'type': 'float', 'strategy': 'channel'}}, "
                    "'second': {'weights': {'type': 'float', 'block_structure': [128, 128]}}}}}",
                    faults, COUNT_OF(faults));
}

Test(quantization, names_what_it_cannot_run_of_awq_and_gptq) {
    static const char *const faults[][2] = {
        {"{'bits': 3}", "bits is 3: only 4 and 8"},
        {"{'group_size': 48}", "group_size is 48"},
        {"{'checkpoint_format': 'marlin'}", "checkpoint_format \"marlin\""},
        {"{'format': 'bitblas'}", "format \"bitblas\""},
        {"{'is_marlin_format': true}", "is_marlin_format is not supported"},
        {"{'pack_dtype': 'int16'}", "pack_dtype \"int16\""},
        {"{'rotation': 'hadamard'}", "rotation is not supported"},
        {"{'quant_method': 'awq', 'version': 'GEMV'}", "version \"GEMV\""},
        {"{'quant_method': 'awq', 'backend': 'llm-awq'}", "backend \"llm-awq\""},
        {"{'quant_method': 'awq', 'bits': 8}", "bits must be 4"},
    };
    expect_refusals("{'quantization_config': {'quant_method': 'gptq', 'bits': 4, 'version': "
                    "'GEMM', 'group_size': -1, 'damp_percent': 0.1, 'is_marlin_format': false}}",
                    faults, COUNT_OF(faults));
}

Test(quantization, names_what_it_cannot_run_of_modelopt) {
    static const char *const faults[][2] = {
        {"{'quant_algo': 'NVFP4_AWQ'}", "quant_algo \"NVFP4_AWQ\""},
        {"{'quantization': {'quant_algo': 'W4A8_AWQ'}}", "quant_algo \"W4A8_AWQ\""},
        {"{'quant_algo': 'MIXED_PRECISION', 'quantized_layers': {'a': {'quant_algo': 'MXFP8'}}}",
         "a: quant_algo \"MXFP8\""},
    };
    expect_refusals("{'quantization_config': {'quant_algo': 'NVFP4'}}", faults, COUNT_OF(faults));
}
