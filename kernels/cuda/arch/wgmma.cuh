// Hopper's own instructions: mbarriers in shared memory, and warpgroup MMA (WGMMA).
//
// Shapes: m64nNk16 in 16 bits, or m64nNk32 in FP8, with float32 sums and N from 16 to 256
// Source: NVIDIA's PTX ISA.
#pragma once

#include "kernels/cuda/runtime/device.cuh"

constexpr int WARPGROUP = 4 * WARP;
constexpr int SWIZZLE_BYTES = 1024; // The span of the 128-byte swizzle, to which tiles align.

__device__ inline uint32_t aligned_shared_memory() {
    extern __shared__ char dynamic_memory[];
    return ROUND_UP(shared_address(dynamic_memory), SWIZZLE_BYTES);
}

// True for one lane of the warp, all of which call it.
__device__ inline bool is_elected() {
    int is_chosen;
    asm volatile("{ .reg .pred chosen; elect.sync _|chosen, 0xFFFFFFFF;"
                 "selp.b32 %0, 1, 0, chosen; }"
                 : "=r"(is_chosen));
    return is_chosen;
}

// A phase ends once all its arrivals, and all the bytes that it was told to expect, have come.
struct Mbarrier {
    static constexpr int BYTES = 8;
    uint32_t address;

    __device__ void initialize(int arrivals) const {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals));
    }
    // The whole warp calls this, and one lane arrives.
    __device__ void arrive_for_warp() const {
        asm volatile("{ .reg .pred chosen; elect.sync _|chosen, 0xFFFFFFFF;"
                     "@chosen mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(address)
                     : "memory");
    }
    // Arrives at the same barrier of a block of this cluster.
    __device__ void arrive_in(int block) const {
        asm volatile("{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
                     "mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(address),
                     "r"(block)
                     : "memory");
    }
    __device__ void arrive_expecting(int bytes) const {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address),
                     "r"(bytes)
                     : "memory");
    }
    __device__ void expect(int bytes) const {
        asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(bytes)
                     : "memory");
    }
    // Waits for the end of a phase of this parity. On a new barrier, 1 has already ended.
    __device__ void wait(int parity) const {
        asm volatile("{ .reg .pred ended; AGAIN:"
                     "mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;"
                     "@!ended bra AGAIN; }" ::"r"(address),
                     "r"(parity)
                     : "memory");
    }
};

// A place in a ring of buffers. Each has a barrier that says it is full, and one that it is empty.
struct Ring {
    uint32_t barriers;
    int stages;
    int stage = 0;
    int parity = 0;

    __host__ __device__ static constexpr int bytes(int stage_count) {
        return 2 * stage_count * Mbarrier::BYTES;
    }
    __device__ Mbarrier full() const {
        return {barriers + 2 * stage * Mbarrier::BYTES};
    }
    __device__ Mbarrier empty() const {
        return {barriers + (2 * stage + 1) * Mbarrier::BYTES};
    }
    __device__ void advance() {
        if (++stage == stages) {
            stage = 0;
            parity ^= 1;
        }
    }
    __device__ void await_full() const {
        full().wait(parity);
    }
    __device__ void await_empty() const {
        empty().wait(parity ^ 1);
    }
    // One thread calls this, and then all that use the ring synchronise.
    __device__ void initialize(int fillers, int emptiers) const {
        for (Ring ring = *this; ring.parity == 0; ring.advance()) {
            ring.full().initialize(fillers);
            ring.empty().initialize(emptiers);
        }
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
};

// Orders ordinary accesses to shared memory before those of the tensor cores and TMA.
__device__ inline void fence_shared_memory() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Barrier 0 is __syncthreads's.
__device__ inline void named_barrier_wait(int name, int threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

__device__ inline void named_barrier_arrive(int name, int threads) {
    asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

// In a block of three warpgroups, one gives up registers and the other two take them.
__device__ inline void give_up_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
}

__device__ inline void take_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
}

// The compiler can keep the result in a uniform register.
__device__ inline int uniform_warp_index() {
    return __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0);
}

// Describes an operand in shared memory: swizzled rows of 128 bytes, in panels `panel_bytes` apart.
__device__ inline uint64_t wgmma_descriptor(uint32_t address, int panel_bytes = 0) {
    return uint64_t(1) << 62 | uint64_t(SWIZZLE_BYTES >> 4) << 32 |
           uint32_t(panel_bytes >> 4 << 16 | (address & 0x3FFFF) >> 4);
}

__device__ inline void wgmma_fence() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ inline void wgmma_commit() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits until at most PENDING committed groups of products are unfinished.
template <int PENDING>
__device__ void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Products use their registers after they are issued. This keeps the compiler from moving other
// uses across the point.
template <int COUNT>
__device__ void pin(float (&sums)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        asm volatile("" : "+f"(sums[i])::"memory");
    }
}

__device__ inline void pin(uint32_t (&operands)[4][4]) {
#pragma unroll
    for (int i = 0; i < 16; i++) {
        asm volatile("" : "+r"(operands[i / 4][i % 4])::"memory");
    }
}

// sums[64 x 2 * COUNT] = left[64 x 16] * right, plus the sums if `add`. The layout is that of
// mma.sync, with 16 rows to a warp. The instruction names each register, hence the macros.

#define NAMES_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define NAMES_16 NAMES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_32                                                                                   \
    NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_48                                                                                   \
    NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define NAMES_64                                                                                   \
    NAMES_48 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_80                                                                                   \
    NAMES_64 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
#define NAMES_96                                                                                   \
    NAMES_80 ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define NAMES_112                                                                                  \
    NAMES_96 ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, "  \
             "%110, %111"
#define NAMES_128                                                                                  \
    NAMES_112 ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, "   \
              "%125, %126, %127"

#define EIGHT_SUMS(i)                                                                              \
    "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3]), "+f"(sums[i + 4]),     \
        "+f"(sums[i + 5]), "+f"(sums[i + 6]), "+f"(sums[i + 7])
#define SUMS_8 EIGHT_SUMS(0)
#define SUMS_16 SUMS_8, EIGHT_SUMS(8)
#define SUMS_32 SUMS_16, EIGHT_SUMS(16), EIGHT_SUMS(24)
#define SUMS_48 SUMS_32, EIGHT_SUMS(32), EIGHT_SUMS(40)
#define SUMS_64 SUMS_48, EIGHT_SUMS(48), EIGHT_SUMS(56)
#define SUMS_80 SUMS_64, EIGHT_SUMS(64), EIGHT_SUMS(72)
#define SUMS_96 SUMS_80, EIGHT_SUMS(80), EIGHT_SUMS(88)
#define SUMS_112 SUMS_96, EIGHT_SUMS(96), EIGHT_SUMS(104)
#define SUMS_128 SUMS_112, EIGHT_SUMS(112), EIGHT_SUMS(120)

#define WGMMA_AS(depth, type, count, columns, add, operands, ...)                                  \
    asm volatile("{ .reg .pred add; setp.ne.b32 add, " add ", 0;"                                  \
                 "wgmma.mma_async.sync.aligned.m64n" #columns "k" #depth ".f32." type "." type     \
                 " {" NAMES_##count "}, " operands "; }"                                           \
                 : SUMS_##count                                                                    \
                 : __VA_ARGS__)

#define WGMMA(...)                                                                                 \
    if constexpr (FORMAT == FORMAT_BF16) {                                                         \
        WGMMA_AS(16, "bf16", __VA_ARGS__);                                                         \
    } else {                                                                                       \
        WGMMA_AS(16, "f16", __VA_ARGS__);                                                          \
    }

// Both operands are in shared memory, with the summed dimension along their rows. In FP8 it is 32.
#define DEFINE_SHARED_WGMMA(count, columns, add_name, operand_names)                               \
    template <Format FORMAT>                                                                       \
    __device__ void wgmma(float(&sums)[count], uint64_t left, uint64_t right, bool add) {          \
        if constexpr (FORMAT == FORMAT_FP8) {                                                      \
            WGMMA_AS(32, "e4m3", count, columns, add_name, operand_names ", add, 1, 1",            \
                     "r"(int(add)), "l"(left), "l"(right));                                        \
        } else {                                                                                   \
            WGMMA(count, columns, add_name, operand_names ", add, 1, 1, 0, 0", "r"(int(add)),      \
                  "l"(left), "l"(right))                                                           \
        }                                                                                          \
    }

DEFINE_SHARED_WGMMA(8, 16, "%8", "%9, %10")
DEFINE_SHARED_WGMMA(16, 32, "%16", "%17, %18")
DEFINE_SHARED_WGMMA(32, 64, "%32", "%33, %34")
DEFINE_SHARED_WGMMA(48, 96, "%48", "%49, %50")
DEFINE_SHARED_WGMMA(64, 128, "%64", "%65, %66")
DEFINE_SHARED_WGMMA(80, 160, "%80", "%81, %82")
DEFINE_SHARED_WGMMA(96, 192, "%96", "%97, %98")
DEFINE_SHARED_WGMMA(112, 224, "%112", "%113, %114")
DEFINE_SHARED_WGMMA(128, 256, "%128", "%129, %130")

// The left operand is in registers. With TRANSPOSE, the right's rows are the summed dimension.
#define DEFINE_REGISTER_WGMMA(count, columns, add_name, operands)                                  \
    template <Format FORMAT, bool TRANSPOSE>                                                       \
    __device__ void wgmma(float(&sums)[count], const uint32_t(&left)[4], uint64_t right,           \
                          bool add) {                                                              \
        WGMMA(count, columns, add_name, operands, "r"(int(add)), "r"(left[0]), "r"(left[1]),       \
              "r"(left[2]), "r"(left[3]), "l"(right), "n"(int(TRANSPOSE)))                         \
    }

DEFINE_REGISTER_WGMMA(8, 16, "%8", "{%9, %10, %11, %12}, %13, add, 1, 1, %14")
DEFINE_REGISTER_WGMMA(16, 32, "%16", "{%17, %18, %19, %20}, %21, add, 1, 1, %22")
DEFINE_REGISTER_WGMMA(32, 64, "%32", "{%33, %34, %35, %36}, %37, add, 1, 1, %38")
DEFINE_REGISTER_WGMMA(64, 128, "%64", "{%65, %66, %67, %68}, %69, add, 1, 1, %70")
DEFINE_REGISTER_WGMMA(96, 192, "%96", "{%97, %98, %99, %100}, %101, add, 1, 1, %102")
DEFINE_REGISTER_WGMMA(128, 256, "%128", "{%129, %130, %131, %132}, %133, add, 1, 1, %134")
