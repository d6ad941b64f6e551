// Every kernel, as the table of one instruction set.
#pragma once

#include "kernels/cpu/simd/causal_conv1d.h"
#include "kernels/cpu/simd/encoder_attention.h"
#include "kernels/cpu/simd/linear_attention.h"
#include "kernels/cpu/simd/lora.h"
#include "kernels/cpu/simd/mla.h"
#include "kernels/cpu/simd/paged_attention.h"
#include "kernels/cpu/simd/projection.h"
#include "kernels/cpu/simd/quantize.h"
#include "kernels/cpu/simd/rope.h"
#include "kernels/cpu/simd/rows.h"
#include "kernels/cpu/simd/sample.h"

#define SIMD_KERNELS(name)                                                                         \
    {                                                                                              \
        name, SIMD_ACTIVATIONS, quantize_task, project_task, shrink_task, expand_task,             \
            finish_task, modulate_task, embed_task, add_task, combine_task, norm_residual_task,    \
            norm_task, rope_and_store_task, attend_task, rope_encoder_task, attend_encoder_task,   \
            store_latents_task, split_latents_task, attend_mla_task, move_task, convolve_task,     \
            convolve_linear_task, attend_linear_task, finish_linear_task, sample_task              \
    }
