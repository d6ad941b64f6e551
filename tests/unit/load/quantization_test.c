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
        {"{'quant_method': 'fbgemm_fp8'}", "quantization_config: quant_method \"fbgemm_fp8\""},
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
        {"{'format': 'pack-quantized'}", "format \"pack-quantized\""},
        {"{'config_groups': []}", "config_groups is missing"},
        {"{'sparsity_config': {'format': 'sparse-24-bitmask'}}", "sparsity_config: format"},
        {"{'transform_config': {'config_groups': {}}}", "transform_config is not supported"},
        {GROUP("'format': 'nvfp4-pack-quantized'"), "first: format"},
        {GROUP("'weights': null"), "first: weights must be"},
        {GROUP("'output_activations': {'num_bits': 8}"), "first: output_activations"},
        {GROUP("'weights': {'type': 'int'}"), "first: weights: type \"int\""},
        {GROUP("'weights': {'num_bits': 4}"), "num_bits must be 8"},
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
