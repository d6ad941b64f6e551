// What every kernel shares: launching, numbers of 16 bits, and sums across threads.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "config/base/numbers.h"
#include "kernels/cuda/runtime/launch.h"

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xFFFFFFFFu;
constexpr int ROW_MOST_THREADS = 1024;

// Of a kernel that finishes a product's rows. Many rows are never split, and the fewer registers
// they take, the more of their loads are in flight.
__host__ __device__ constexpr int row_registers(bool is_split) {
    return is_split ? 64 : 40;
}

inline const float *floats_of(View view) {
    return static_cast<const float *>(view_address(view));
}

struct LaunchShape {
    dim3 blocks;
    int threads;
    int shared_bytes = 0;
    int cluster = 1;
};

// Programmatic dependent launch (PDL): on Hopper a kernel starts while those before it still run,
// so that its launch and its first loads cost no time. Until it calls pdl_wait(), it may
// read only what no kernel of this step writes, and may write nothing. At least one of its threads
// must call it. A block with no work should leave without, since while it waits the next product
// cannot start on its multiprocessor.
template <typename Arguments>
void launch(Gpu *gpu, void (*kernel)(Arguments), LaunchShape grid, const Arguments &arguments) {
    const char *action = "launch a kernel";
    // Kernels can share a multiprocessor only if they divide its fast memory in the same way.
    gpu_check(gpu->device,
              cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                                   cudaSharedmemCarveoutMaxShared),
              action);
    if (grid.shared_bytes > 0) {
        gpu_check(gpu->device,
                  cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                       grid.shared_bytes),
                  action);
    }
    cudaLaunchAttribute attributes[2] = {};
    attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[0].val.programmaticStreamSerializationAllowed = gpu->device->hopper;
    attributes[1].id = cudaLaunchAttributeClusterDimension;
    attributes[1].val.clusterDim = {unsigned(grid.cluster), 1, 1};
    cudaLaunchConfig_t config = {
        grid.blocks,         dim3(grid.threads), size_t(grid.shared_bytes),
        gpu->device->stream, attributes,         grid.cluster > 1 ? 2u : 1u,
    };
    gpu_check(gpu->device, cudaLaunchKernelEx(&config, kernel, arguments), action);
}

__device__ inline void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ inline void pdl_wait() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// For a load of what will not be read again, and so should push nothing else out of the L2 cache.
__device__ inline uint64_t read_once_policy() {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    return policy;
}

__device__ inline uint32_t shared_address(const void *pointer) {
    return uint32_t(__cvta_generic_to_shared(pointer));
}

// Two numbers of a 16-bit format, the first in the low half. Where the format is not a constant,
// the branch is the same for every thread, and costs nothing beside the memory traffic.
__device__ inline uint32_t pack_pair(Format format, float low, float high) {
    uint32_t pair;
    if (format == FORMAT_BF16) {
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    } else {
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    }
    return pair;
}

__device__ inline float2 unpack_pair(Format format, uint32_t pair) {
    if (format == FORMAT_BF16) {
        return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000u)};
    }
    return {__half2float(__ushort_as_half(pair & 0xFFFF)),
            __half2float(__ushort_as_half(pair >> 16))};
}

__device__ inline uint2 pack_four(Format format, float4 four) {
    return {pack_pair(format, four.x, four.y), pack_pair(format, four.z, four.w)};
}

__device__ inline float4 unpack_four(Format format, uint2 pairs) {
    float2 low = unpack_pair(format, pairs.x);
    float2 high = unpack_pair(format, pairs.y);
    return {low.x, low.y, high.x, high.y};
}

// Four numbers of 16 or 32 bits. `index` counts numbers, and is a multiple of 4.
__device__ inline float4 load_four(Format format, const void *numbers, size_t index) {
    if (format == FORMAT_F32) {
        return static_cast<const float4 *>(numbers)[index / 4];
    }
    return unpack_four(format, static_cast<const uint2 *>(numbers)[index / 4]);
}

__device__ inline void store_four(Format format, void *numbers, size_t index, float4 four) {
    if (format == FORMAT_F32) {
        static_cast<float4 *>(numbers)[index / 4] = four;
    } else {
        static_cast<uint2 *>(numbers)[index / 4] = pack_four(format, four);
    }
}

__device__ inline float4 operator+(float4 left, float4 right) {
    return {left.x + right.x, left.y + right.y, left.z + right.z, left.w + right.w};
}

__device__ inline float4 operator*(float4 left, float4 right) {
    return {left.x * right.x, left.y * right.y, left.z * right.z, left.w * right.w};
}

__device__ inline float4 operator*(float4 four, float factor) {
    return four * float4{factor, factor, factor, factor};
}

__device__ inline float4 operator-(float4 left, float4 right) {
    return {left.x - right.x, left.y - right.y, left.z - right.z, left.w - right.w};
}

template <typename Function>
__device__ float4 each_of(float4 four, Function function) {
    return {function(four.x), function(four.y), function(four.z), function(four.w)};
}

__device__ inline float sum_of(float4 four) {
    return four.x + four.y + four.z + four.w;
}

__device__ inline float sum_of_squares(float4 four) {
    return four.x * four.x + four.y * four.y + four.z * four.z + four.w * four.w;
}

__device__ inline float fast_exp2(float exponent) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
    return power;
}

__device__ inline float sigmoid(float value) {
    return __fdividef(1, 1 + __expf(-value));
}

__device__ inline float swiglu(float gate, float up) {
    return __fdividef(gate, 1 + __expf(-gate)) * up;
}

// Eight neighbouring numbers of a row: in 16 bits, one load.
struct Eight {
    float4 low;
    float4 high;

    __device__ static Eight unpack(Format format, uint4 pairs) {
        return {unpack_four(format, {pairs.x, pairs.y}), unpack_four(format, {pairs.z, pairs.w})};
    }
    __device__ static Eight load(const float *numbers) {
        return {load_four(FORMAT_F32, numbers, 0), load_four(FORMAT_F32, numbers, 4)};
    }
    __device__ void store(float *numbers) const {
        store_four(FORMAT_F32, numbers, 0, low);
        store_four(FORMAT_F32, numbers, 4, high);
    }
    __device__ uint4 pack(Format format) const {
        uint2 first = pack_four(format, low);
        uint2 second = pack_four(format, high);
        return {first.x, first.y, second.x, second.y};
    }
    __device__ float squares() const {
        return sum_of_squares(low) + sum_of_squares(high);
    }
    __device__ Eight operator+(const Eight &other) const {
        return {low + other.low, high + other.high};
    }
    __device__ Eight operator*(const Eight &other) const {
        return {low * other.low, high * other.high};
    }
    __device__ Eight operator*(float factor) const {
        return {low * factor, high * factor};
    }
};

// Of eights in 16 bits, in order, each times weight(its index).
template <int COUNT, typename Weight>
__device__ Eight sum_eights(Format format, const uint4 (&parts)[COUNT], Weight weight) {
    auto sum_as = [&](Format known) {
        Eight sum = {};
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            sum = sum + Eight::unpack(known, parts[i]) * weight(i);
        }
        return sum;
    };
    return format == FORMAT_BF16 ? sum_as(FORMAT_BF16) : sum_as(FORMAT_F16);
}

// Any gated linear unit, with no branch: gate * sigmoid(linear * gate + cubic * gate^3) * (up +
// offset), once both are cut to the limit.
struct GluCurve {
    float linear = 1;
    float cubic = 0;
    float limit = INFINITY;
    float offset = 0;

    __host__ __device__ explicit GluCurve(Glu glu) {
        if (glu == GLU_GEGLU || glu == GLU_GEGLU_ERF) {
            linear = M_2_SQRTPI * M_SQRT2;
            cubic = 0.044715f * linear;
        } else if (glu == GLU_CLAMPED) {
            linear = LAYER_GLU_SLOPE;
            limit = LAYER_GLU_LIMIT;
            offset = 1;
        }
    }

    // Comparisons keep a NaN, which fminf would hide. For SwiGLU, the bits are those of swiglu().
    __device__ float operator()(float gate, float up) const {
        gate = gate > limit ? limit : gate;
        up = fabsf(up) > limit ? copysignf(limit, up) : up;
        return __fdividef(gate, 1 + __expf(-gate * (linear + cubic * gate * gate))) * (up + offset);
    }
    __device__ float4 operator()(float4 gates, float4 ups) const {
        const GluCurve &glu = *this;
        return {glu(gates.x, ups.x), glu(gates.y, ups.y), glu(gates.z, ups.z), glu(gates.w, ups.w)};
    }
};

// The output of GEMM_PLAIN, whose split-K parts are added up as it is read.
struct SplitKOutput {
    const uint2 *fours;
    Format format;
    int splits;
    size_t split_fours;

    SplitKOutput(const Gpu *gpu, const void *numbers, int rows, int width, int split_count)
        : fours(static_cast<const uint2 *>(numbers)), format(gpu->base.activation_format),
          splits(split_count), split_fours(size_t(rows) * width / 4) {
    }
    SplitKOutput(const Gpu *gpu, int width, int split_count)
        : SplitKOutput(gpu, gpu->products, gpu->step.row_count, width, split_count) {
    }

    // Tells the compiler that there is one split, which spares the registers of the others.
    __device__ SplitKOutput unsplit() const {
        SplitKOutput product = *this;
        product.splits = 1;
        return product;
    }

    // Of fours that lie `stride` numbers apart. Every split of each is asked for before any is
    // used, so their delays overlap.
    template <int COUNT>
    __device__ void load(size_t index, int stride, float4 (&sums)[COUNT]) const {
        if (format == FORMAT_BF16) {
            load_as<FORMAT_BF16>(fours + index / 4, stride / 4, sums);
        } else {
            load_as<FORMAT_F16>(fours + index / 4, stride / 4, sums);
        }
    }

    __device__ float4 load(size_t index) const {
        float4 sums[1];
        load(index, 0, sums);
        return sums[0];
    }

    __device__ Eight load_eight(size_t index) const {
        const uint4 *first = reinterpret_cast<const uint4 *>(fours) + index / 8;
        if (splits == 1) {
            return Eight::unpack(format, *first);
        }
        uint4 parts[TILE_MOST_SPLITS];
#pragma unroll
        for (int split = 0; split < TILE_MOST_SPLITS; split++) {
            parts[split] = split < splits ? first[split * (split_fours / 2)] : uint4{};
        }
        return sum_eights(format, parts, [](int) { return 1.0f; });
    }

  private:
    template <Format FORMAT, int COUNT>
    __device__ void load_as(const uint2 *first, int stride, float4 (&sums)[COUNT]) const {
        if (splits == 1) {
            add_splits<FORMAT, 1>(first, stride, sums);
        } else {
            add_splits<FORMAT, TILE_MOST_SPLITS>(first, stride, sums);
        }
    }

    template <Format FORMAT, int MOST_SPLITS, int COUNT>
    __device__ void add_splits(const uint2 *first, int stride, float4 (&sums)[COUNT]) const {
        uint2 parts[COUNT][MOST_SPLITS];
#pragma unroll
        for (int split = 0; split < MOST_SPLITS; split++, first += split_fours) {
#pragma unroll
            for (int i = 0; i < COUNT; i++) {
                parts[i][split] = split == 0 || split < splits ? first[i * stride] : uint2{};
            }
        }
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            sums[i] = unpack_four(FORMAT, parts[i][0]);
#pragma unroll
            for (int split = 1; split < MOST_SPLITS; split++) {
                sums[i] = sums[i] + unpack_four(FORMAT, parts[i][split]);
            }
        }
    }
};

struct Add {
    template <typename Value>
    __device__ Value operator()(Value left, Value right) const {
        return left + right;
    }
};

struct Max {
    template <typename Value>
    __device__ Value operator()(Value left, Value right) const {
        return max(left, right);
    }
};

// Combines each aligned run of `lanes` lanes, a power of two. Every lane gets the result.
template <typename Value, typename Combine>
__device__ Value warp_reduce(Value value, Combine combine, int lanes = WARP) {
    for (int distance = lanes / 2; distance > 0; distance /= 2) {
        value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
    }
    return value;
}

// Every thread gets the result. Zero must be neutral for `combine`.
template <typename Value, typename Combine>
__device__ Value block_reduce(Value value, Combine combine) {
    __shared__ Value warp_values[WARP];
    int lane = threadIdx.x % WARP;
    value = warp_reduce(value, combine);
    __syncthreads();
    if (lane == 0) {
        warp_values[threadIdx.x / WARP] = value;
    }
    __syncthreads();
    return warp_reduce(lane < blockDim.x / WARP ? warp_values[lane] : Value(0), combine);
}
