// The cp.async loads, ldmatrix and warp-wide MMA that every GPU from Ampere on has.
//
// Shapes: m16n8k16, in 16 bits with float32 sums
// Source: NVIDIA's PTX ISA.
#pragma once

#include "kernels/cuda/runtime/device.cuh"

// Rows of 16-bit numbers in shared memory, as panels of 64 columns. The 16-byte chunks of a panel's
// rows are swizzled, so that eight rows of one column use every bank once.
template <int ROWS, int COLUMNS>
struct SharedTile {
    static constexpr int PANEL_BYTES = ROWS * 128;
    static constexpr int BYTES = PANEL_BYTES * COLUMNS / 64;
    uint32_t start;

    __device__ uint32_t address(int row, int chunk) const {
        return start + chunk / 8 * PANEL_BYTES + row * 128 + (chunk % 8 ^ row % 8) * 16;
    }
    // `row` is a multiple of 8.
    __device__ SharedTile from_row(int row) const {
        return {start + row * 128};
    }
};

// Starts the copy of 16 bytes to shared memory, or writes zeros there and reads nothing. With
// IS_READ_ONCE, CUDA 13.0 may assemble an illegal instruction, whose SASS has `desc[UR1]`.
template <bool IS_READ_ONCE = false>
__device__ void cp_async(uint32_t target, const void *source, bool is_live = true) {
    int bytes = is_live ? 16 : 0;
    if constexpr (IS_READ_ONCE) {
        asm volatile(
            "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(target),
            "l"(source), "r"(bytes), "l"(read_once_policy())
            : "memory");
    } else {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
                     "r"(bytes)
                     : "memory");
    }
}

__device__ inline void cp_async_commit() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits until at most PENDING of this thread's committed groups of loads are unfinished.
template <int PENDING>
__device__ void cp_async_wait() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Sixteen columns of sums, as the left operand of another product.
template <Format FORMAT>
__device__ void pack_operand(const float *sums, uint32_t (&operand)[4]) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
        operand[i] = pack_pair(FORMAT, sums[2 * i], sums[2 * i + 1]);
    }
}

// Of a square whose rows four neighbouring lanes hold. This turns a chunk of eight numbers, which
// is how memory is best reached, into a pair from each of four chunks, which is the tensor cores'
// layout, and back.
__device__ inline uint4 transpose(uint4 row) {
    auto trade = [](int distance, uint32_t &low, uint32_t &high) {
        bool is_high = threadIdx.x & distance;
        uint32_t other = __shfl_xor_sync(ALL_LANES, is_high ? low : high, distance);
        low = is_high ? other : low;
        high = is_high ? high : other;
    };
    trade(1, row.x, row.y);
    trade(1, row.z, row.w);
    trade(2, row.x, row.z);
    trade(2, row.y, row.w);
    return row;
}

// Four blocks of eight rows by eight numbers. Each lane names one of the 32 rows.
template <bool TRANSPOSE>
__device__ uint4 ldmatrix(uint32_t address) {
    uint4 blocks;
#define LDMATRIX(option)                                                                           \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" option ".shared.b16 {%0, %1, %2, %3}, [%4];"      \
                 : "=r"(blocks.x), "=r"(blocks.y), "=r"(blocks.z), "=r"(blocks.w)                  \
                 : "r"(address)                                                                    \
                 : "memory")
    if constexpr (TRANSPOSE) {
        LDMATRIX(".trans");
    } else {
        LDMATRIX("");
    }
    return blocks;
}

// sums[16 x 8] += left[16 x 16] * right[16 x 8], which is two blocks from ldmatrix.
template <Format FORMAT>
__device__ void mma_m16n8k16(float *sums, const uint32_t (&left)[4], uint32_t first,
                             uint32_t second) {
#define MMA(type)                                                                                  \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                             \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                          \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                               \
        : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(first), "r"(second))
    if constexpr (FORMAT == FORMAT_BF16) {
        MMA("bf16");
    } else {
        MMA("f16");
    }
}

// sums[16 x 16] += left[16 x 16] * right, which is sixteen rows and columns of the tile. The sum
// runs along the tile's rows, or with TRANSPOSE down its columns.
template <Format FORMAT, bool TRANSPOSE, int ROWS, int COLUMNS>
__device__ void warp_mma(float *sums, const uint32_t (&left)[4], SharedTile<ROWS, COLUMNS> tile,
                         int row, int column) {
    int lane = threadIdx.x % WARP;
    uint4 right = ldmatrix<TRANSPOSE>(
        TRANSPOSE ? tile.address(row + lane % 16, column / 8 + lane / 16)
                  : tile.address(row + lane / 16 * 8 + lane % 8, column / 8 + lane / 8 % 2));
    mma_m16n8k16<FORMAT>(sums, left, right.x, right.y);
    mma_m16n8k16<FORMAT>(sums + 4, left, right.z, right.w);
}
