// The 16 levels of a format such as IQ4_NL or MXFP4, as a lookup table in shared memory.
//
// Shapes: [byte of two codes][COPIES] pairs of 16-bit numbers
// Source: ggml's IQ4_NL.
#pragma once

#include "kernels/cuda/runtime/device.cuh"

// With a copy for each lane, in a bank of its own, no lookup waits for another.
template <int COPIES>
struct CodebookTable {
    static constexpr int WORDS = BLOCK_CODEBOOK_LEVELS * BLOCK_CODEBOOK_LEVELS * COPIES;
    static constexpr int BYTES = WORDS * sizeof(uint32_t);
    uint32_t start;

    // The whole block calls this, and then synchronises.
    __device__ void fill(Format format, const GpuMatrix &matrix) const {
        auto words = static_cast<uint32_t *>(__cvta_shared_to_generic(start));
        const int8_t *codebook = matrix_codebook(&matrix);
        if (codebook == nullptr) {
            return;
        }
        float own = codebook[threadIdx.x % BLOCK_CODEBOOK_LEVELS];
        auto level = [&](int code) { return __shfl_sync(ALL_LANES, own, code); };
        for (int word = threadIdx.x; word < WORDS; word += blockDim.x) {
            int codes = word / COPIES;
            words[word] = pack_pair(format, level(codes % BLOCK_CODEBOOK_LEVELS),
                                    level(codes / BLOCK_CODEBOOK_LEVELS));
        }
    }

    // A dot product picks the byte, scales it and adds the base in one instruction.
    __device__ uint32_t levels(uint32_t codes, int byte) const {
        uint32_t own = start + threadIdx.x % COPIES * sizeof(uint32_t);
        uint32_t address = __dp4a(codes, uint32_t(COPIES * sizeof(uint32_t)) << 8 * byte, own);
        return *static_cast<const uint32_t *>(__cvta_shared_to_generic(address));
    }
};

__device__ inline CodebookTable<1> make_small_codebook(Format format, const GpuMatrix &matrix) {
    __shared__ uint32_t words[CodebookTable<1>::WORDS];
    CodebookTable<1> table = {shared_address(words)};
    table.fill(format, matrix);
    __syncthreads();
    return table;
}
