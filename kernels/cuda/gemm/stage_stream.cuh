// The pipeline of the GEMMs that need no TMA: a block's steps go through a ring of stages in shared
// memory by cp.async, and several blocks share a multiprocessor.
#pragma once

#include "kernels/cuda/arch/mma.cuh"
#include "kernels/cuda/gemm/gemm.cuh"

constexpr int STREAM_MOST_STAGES = 4;
constexpr int STREAM_MOST_BLOCKS = 3; // That are worth having on a multiprocessor.

struct StreamedJob {
    GemmJob gemm;
    int stage_bytes;
    int stages;
};

// A block has one tile, and as many stages as leave room for the blocks beside it.
inline void launch_streamed(Gpu *gpu, void (*kernel)(StreamedJob), const GemmJob &job, int threads,
                            int stage_bytes) {
    constexpr int OVERHEAD = 2048; // A block's other shared memory: the driver's, and a codebook.
    int blocks = MIN(STREAM_MOST_BLOCKS, DIVIDE_UP(job.tile_count(), gpu->device->multiprocessors));
    int stages = (gpu->device->shared_bytes / blocks - OVERHEAD) / stage_bytes;
    stages = MAX(2, MIN(STREAM_MOST_STAGES, stages));
    launch(gpu, kernel, {dim3(job.tile_count()), threads, stages * stage_bytes},
           {job, stage_bytes, stages});
}

// A block's THREADS start to copy the same 16-byte CHUNKS of each of ROWS rows, from `first` on, as
// a SharedTile. Past the first `rows` rows and `chunks` chunks, they write zeros.
template <int ROWS, int CHUNKS, int THREADS>
__device__ void copy_rows(uint32_t tile, const uint4 *first, size_t row_chunks, int rows,
                          int chunks) {
    int row = threadIdx.x / CHUNKS;
    int chunk = threadIdx.x % CHUNKS;
    uint32_t target = SharedTile<ROWS, 8 * CHUNKS>{tile}.address(row, chunk);
#pragma unroll
    for (int i = 0; i < ROWS; i += THREADS / CHUNKS) {
        if (ROWS * CHUNKS >= THREADS || row < ROWS) {
            cp_async(target + i * 128, first + (row + i) * row_chunks + chunk,
                     row + i < rows && chunk < chunks);
        }
    }
}

// load(step, stage) starts a step's copies.
template <typename Load>
class StageStream {
  public:
    __device__ StageStream(const StreamedJob &job, const GemmTile &tile, Load load)
        : job(job), load(load), next_step(tile.first_step), end_step(tile.end_step) {
#pragma unroll 1
        for (int stage = 1; stage < job.stages; stage++) {
            load_next();
        }
    }

    // Calls work(stage) for each step.
    template <typename Work>
    __device__ __forceinline__ void for_each(Work work) {
        static_assert(STREAM_MOST_STAGES == 4);
#pragma unroll 1
        for (int current = 0; next_step - (job.stages - 1) < end_step; advance(current)) {
            job.stages == 4   ? cp_async_wait<2>()
            : job.stages == 3 ? cp_async_wait<1>()
                              : cp_async_wait<0>();
            __syncthreads();
            load_next();
            work(address(current));
        }
    }

  private:
    const StreamedJob &job;
    Load load;
    int next_step;
    int end_step;
    int loading = 0; // The offset of its stage.

    __device__ static uint32_t address(int offset) {
        extern __shared__ __align__(128) char stream_memory[];
        return shared_address(stream_memory) + offset;
    }
    __device__ void advance(int &offset) const {
        offset += job.stage_bytes;
        offset = offset == job.stages * job.stage_bytes ? 0 : offset;
    }
    __device__ void load_next() {
        if (next_step < end_step) {
            load(next_step, address(loading));
        }
        cp_async_commit();
        advance(loading);
        next_step++;
    }
};

template <Format FORMAT, int ROWS>
__device__ void finish_tile(const GemmJob &job, const GemmTile &tile, Sums<ROWS> &sums) {
    add_bias<ROWS>(job, tile, sums);
    if (job.kind == GEMM_LOGITS) {
        store_logits<ROWS>(job, tile, sums);
    } else {
        store_activations<FORMAT, ROWS>(job, tile, sums);
    }
}
