// What the profile and the benchmarks count, in published models' shapes.
#include <criterion/criterion.h>

#include "config/base/memory.h"
#include "kernels/work.h"

static Matrix size_of(Format format, int32_t outputs, int32_t inputs) {
    return matrix_of_parts(&(MatrixPart){.weights = {"", format, outputs, inputs, NULL}}, 1);
}

// A decode, and a prompt's first three tokens.
static const StepSequence sequences[] = {{0, 1, 100, .state_slot = 1}, {1, 3, 3, .state_slot = 2}};
static const StepBatch batch = {.sequences = sequences, .row_count = 4, .sequence_count = 2};

Test(work, rows_reach_from_their_own_experts_to_all_of_them) {
    StepLimits limits = {.experts = 128, .experts_per_token = 8};
    Matrix router = size_of(FORMAT_BF16, 128, 2048);
    Matrix gate_up = size_of(FORMAT_BF16, 2 * 768, 2048);
    Matrix down = size_of(FORMAT_BF16, 2048, 768);
    const double expert_bytes = 9 << 20;
    const struct {
        int32_t rows;
        double reached;
    } cases[] = {{0, 0}, {1, 8}, {2, 15.5}, {2048, 128}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        Work work = work_of_moe(&limits, router, gate_up, down, cases[i].rows);
        cr_expect_float_eq(work.bytes, (512 << 10) + cases[i].reached * expert_bytes, 1);
        cr_expect_eq(work.operations, cases[i].rows * ((512 << 10) + 8 * expert_bytes));
    }
}

Test(work, a_state_is_not_read_before_the_first_token) {
    LinearAttention attention = {LINEAR_KDA, .layout.shape = {32, 32, 128, 128},
                                 .convolution = {.taps = 4, .width = 3 * 4096}};
    const double tap_bytes = 48 << 10;
    Work convolution = work_of_convolution(&batch, &attention.convolution);
    cr_expect_eq(convolution.bytes, (4 + 3 * 3) * tap_bytes);
    Work delta = work_of_linear(&batch, &attention, FORMAT_BF16);
    cr_expect_eq(delta.bytes - convolution.bytes, 3 * (2 << 20) + 4 * (48 << 10));
}

Test(work, a_latent_is_read_once_for_all_heads) {
    AttentionSpec spec = {.query_heads = 32, .kv_heads = 1, .head_size = 576, .latent_size = 512};
    StepLimits limits = {.length = 100, .attention = &spec, .kv_format = FORMAT_BF16};
    Matrix map = size_of(FORMAT_BF16, 512, 128);
    Work work = work_of_mla(&limits, &batch, 0, (Matrix){0}, map, map);
    cr_expect_eq(work.bytes, 103 * 1152 + (8 << 20));
    cr_expect_eq(work.operations, (100 + 1 + 2 + 3) * 32 * 2 * (576 + 512) + 4 * (8 << 20));
}

Test(work, a_row_that_sees_ahead_sees_its_whole_sequence) {
    AttentionSpec spec = {.query_heads = 1, .kv_heads = 1, .head_size = 64};
    StepLimits limits = {.length = 100, .attention = &spec};
    cr_expect_eq(work_of_attention(&limits, &batch, 0, true).operations, (100 + 3 * 3) * 4 * 64);
}
