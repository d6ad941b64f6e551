// Launches a GEMM: at once, or a run of segments at a time where one kernel does not take them all.
// Before each run goes whatever its input needs.
#include "kernels/cuda/gemm/cublas.h"

static bool share_a_launch(const Segment *one, const Segment *other) {
    return !packing_is_lone(&one->packing) && !packing_is_lone(&other->packing);
}

void launch_gemm(Gpu *gpu, const Gemm *gemm, GemmTiling tiling) {
    const Segment *segment = gemm->matrix->segments;
    const Segment *end = segment + gemm->matrix->segment_count;
    while (segment < end) {
        GpuMatrix run = *gemm->matrix;
        run.segment_count = 0;
        do {
            run.segments[run.segment_count++] = *segment++;
        } while (segment < end && share_a_launch(segment - 1, segment));
        Gemm own = *gemm;
        own.matrix = &run;
        if (run.fp8_scales != NULL && gemm->input_scales == NULL) {
            INVARIANT(gpu->fp8_rows != NULL); // Or the matrix was loaded after `prepare`.
            launch_quantize_fp8(gpu, &own);
            own.input = gpu->fp8_rows;
            own.input_scales = gpu->fp8_scales;
        } else if (run.segments[0].input_orders != NULL) {
            launch_reorder_inputs(gpu, &own, tiling.rows);
            own.input = gpu->reordered_rows;
        }
        if (cublas_takes(gpu, gemm)) {
            cublas_gemm(gpu, &own);
        } else if (gpu->device->hopper) {
            launch_gemm_hopper(gpu, &own, tiling);
        } else {
            (run.is_packed ? launch_quantized_gemm : launch_fp8_gemm_ada)(gpu, &own, tiling);
        }
    }
}
