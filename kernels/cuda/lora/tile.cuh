// What the two LoRA kernels share: a thread's view of its tile, all of which may be read before
// pdl_wait(), and a warp's pipeline.
//
// Each warp streams its own operands through shared memory, with no barrier but its own. Plain
// loads would need room in the L1 cache, which has too little left to keep the memory busy.
#pragma once

#include "kernels/cuda/arch/mma.cuh"
#include "kernels/cuda/runtime/lora.h"

constexpr int GROUP_ROWS = 8;   // Of one MMA.
constexpr int BLOCK_RANKS = 16; // Likewise.
constexpr int DECODE_GROUPS = LORA_DECODE_ROWS / GROUP_ROWS;
constexpr int LINE_BYTES = 128; // Of a row of a stage: a rank's weights, or a row's activations.
constexpr int LINE_NUMBERS = LINE_BYTES / 2;
constexpr int FETCHED_LINES = 4; // By a warp at once, in chunks of 16 bytes.

// In an MMA's operands, four neighbouring lanes share a row or a column.
__device__ inline int quad_index() {
    return threadIdx.x % WARP / 4;
}

__device__ inline int quad_lane() {
    return threadIdx.x % 4;
}

__device__ inline int fetched_line() {
    return threadIdx.x % WARP / 8;
}

__device__ inline int fetched_chunk() {
    return threadIdx.x % 8;
}

// The grid's z is the tile. Its y counts the members, and then whatever a kernel shares out.
struct BlockTile {
    const LoraPass &pass;
    int share;
    int member;
    const char *adapter = nullptr;

    __device__ explicit BlockTile(const LoraPass &own)
        : pass(own), share(blockIdx.y / unsigned(own.members)),
          member(blockIdx.y - share * own.members) {
        int slot = __ldg(&pass.tiles[blockIdx.z].slot);
        adapter = slot != STEP_NO_ADAPTER ? pass.pool + (slot - 1) * pass.slot_bytes : nullptr;
    }

    // In the GEMM. Negative if the tile has none there that is wanted.
    __device__ int row(int index) const {
        int own = __ldg(&pass.tiles[blockIdx.z].rows[index]) - pass.first_row;
        return unsigned(own) < unsigned(pass.rows) ? member * pass.member_rows + own : LORA_NO_ROW;
    }

    // Whether any of the `count` from `first` is wanted. The whole warp calls this.
    __device__ bool has_rows(int first, int count) const {
        return __any_sync(ALL_LANES, row(first + threadIdx.x % count) >= 0);
    }

    __device__ const LoraEntry &entry() const {
        return reinterpret_cast<const LoraEntry *>(adapter)[pass.entry + member];
    }

    // Rows from one split to the next.
    __device__ int split_rows() const {
        return pass.members * pass.member_rows;
    }
};

// For a thread that has no work. The kernel must not end before the one that it follows.
__device__ inline void leave_idle() {
    if (blockIdx.x + blockIdx.y + blockIdx.z == 0) {
        pdl_wait();
    }
}

// One of a warp's stages: 16 lines of weights, and then GROUPS of rows. A block's first stages lie
// together, so a launch whose warps have few items needs no room for the others.
template <int WARPS, int GROUPS>
struct WarpStage {
    static constexpr int BYTES = (BLOCK_RANKS + GROUPS * GROUP_ROWS) * LINE_BYTES;
    char *start;

    __device__ explicit WarpStage(int stage) {
        extern __shared__ uint4 stages[];
        start = reinterpret_cast<char *>(stages) + (stage * WARPS + threadIdx.x / WARP) * BYTES;
    }

    // Swizzled, so that two quads that read half of neighbouring lines use every bank once.
    __device__ uint4 *chunk(int line, int index) const {
        return reinterpret_cast<uint4 *>(start + line * LINE_BYTES) + (index ^ (line & 1) * 4);
    }

    __device__ uint4 *row_chunk(int row, int index) const {
        return chunk(BLOCK_RANKS + row, index);
    }
};

// Takes a warp through `count` items. For each in order, the work's fetch_weights and fetch_rows
// fill a stage, `prepare` runs while that may still be on its way, and `consume` once it is there.
template <int STAGES, typename Work>
__device__ __forceinline__ void run_pipeline(int count, Work &work) {
#pragma unroll 1
    for (int i = 0; i < min(count, STAGES); i++) {
        work.fetch_weights(i);
    }
    pdl_wait();
#pragma unroll 1
    for (int i = 0; i < STAGES; i++) {
        if (i < count) {
            work.fetch_rows(i);
        }
        cp_async_commit();
    }
#pragma unroll 1
    for (int i = 0, stage = 0; i < count; i++, stage = stage + 1 < STAGES ? stage + 1 : 0) {
        work.prepare(i);
        cp_async_wait<STAGES - 1>();
        __syncwarp();
        work.consume(stage);
        __syncwarp();
        if (i + STAGES < count) {
            work.fetch_weights(stage);
            work.fetch_rows(stage);
        }
        cp_async_commit();
    }
}
