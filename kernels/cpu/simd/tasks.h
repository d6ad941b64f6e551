#pragma once

#include "kernels/cpu/simd/attention.h"
#include "kernels/cpu/simd/projection.h"
#include "kernels/cpu/simd/rounding.h"
#include "kernels/cpu/simd/rows.h"
#include "kernels/cpu/simd/sample.h"

#define SIMD_KERNELS(name)                                                                         \
    {                                                                                              \
        name, SIMD_ACTIVATIONS, round_task, project_task, norm_task, place_task, attend_task,      \
            sample_task                                                                            \
    }
