// What a thread of either LoRA kernel knows of its tile. All of it may be read before pdl_wait().
#pragma once

#include "kernels/cuda/arch/mma.cuh"
#include "kernels/cuda/runtime/lora.h"

constexpr int GROUP_ROWS = 8;   // Of one MMA.
constexpr int BLOCK_RANKS = 16; // Likewise.

// In an MMA's operands, four neighbouring lanes share a row or a column.
__device__ inline int quad_index() {
    return threadIdx.x % WARP / 4;
}

__device__ inline int quad_lane() {
    return threadIdx.x % 4;
}

// The grid's y counts the members, and then whatever the kernel shares out within one.
__device__ inline int block_member(const LoraPass &pass) {
    return pass.members > 1 ? blockIdx.y % pass.members : 0;
}

__device__ inline int block_share(const LoraPass &pass) {
    return pass.members > 1 ? blockIdx.y / pass.members : blockIdx.y;
}

// In the GEMM. Negative if the block's tile has none there that is wanted.
__device__ inline int tile_row(const LoraPass &pass, int index) {
    int row = __ldg(&pass.tiles[blockIdx.z].rows[index]) - pass.first_row;
    return row >= 0 && row < pass.rows ? block_member(pass) * pass.member_rows + row : LORA_NO_ROW;
}

// Rows from one split to the next.
__device__ inline size_t split_rows(const LoraPass &pass) {
    return pass.members * pass.member_rows;
}

template <int GROUPS>
struct ThreadTile {
    int rows[GROUPS]; // Its quad's, in each group.
    const char *adapter = nullptr;
    bool is_empty;

    __device__ ThreadTile(const LoraPass &pass, int first_group) {
        int slot = __ldg(&pass.tiles[blockIdx.z].slot);
        bool has_row = false;
#pragma unroll
        for (int group = 0; group < GROUPS; group++) {
            rows[group] = tile_row(pass, (first_group + group) * GROUP_ROWS + quad_index());
            has_row |= rows[group] >= 0;
        }
        is_empty = !__any_sync(ALL_LANES, has_row);
        if (slot != STEP_NO_ADAPTER && !is_empty) {
            adapter = pass.pool + (slot - 1) * pass.slot_bytes;
        }
    }

    __device__ const LoraEntry &entry(const LoraPass &pass) const {
        return reinterpret_cast<const LoraEntry *>(adapter)[pass.entry + block_member(pass)];
    }
};

// For a thread that has no work. The kernel must not end before the one that it follows.
__device__ inline void leave_idle() {
    if (blockIdx.x + blockIdx.y + blockIdx.z == 0) {
        pdl_wait();
    }
}
