// Repacks quantised rows, as a file holds them, into the panels of packing.h. It loses nothing that
// dequantizing would keep.
//
// Shapes: [outputs][blocks of inputs] -> [outputs / 128][inputs / 128] panels
#include "kernels/cuda/runtime/device.cuh"

namespace {

struct RepackArguments {
    BlockLayout layout;
    Packing packing;
    const uint8_t *rows;
    char *panels;
    int outputs;
    int inputs;
    Format activations;
};

// One of the file's numbers. Past the edge of the matrix it has no block, and all its parts are 0.
struct SourceWeight {
    const BlockLayout &layout;
    const uint8_t *block = nullptr;
    int index;

    __device__ SourceWeight(const RepackArguments &job, int side, int panel_input)
        : layout(job.layout) {
        int output = blockIdx.y * PANEL_OUTPUTS + packing_output(threadIdx.x, side);
        int input = blockIdx.x * PANEL_INPUTS + panel_input;
        index = input % layout.size;
        if (output < job.outputs && input < job.inputs) {
            size_t row_blocks = DIVIDE_UP(job.inputs, layout.size);
            block = job.rows + (output * row_blocks + input / layout.size) * layout.bytes;
        }
    }

    __device__ uint32_t code() const {
        if (block == nullptr) {
            return 0;
        }
        if (block_has_lattice(&layout)) {
            return lattice_signs(&layout.lattice, block, index) >> index % 8 & 1;
        }
        return layout.size == 1 ? *reinterpret_cast<const uint16_t *>(block)
                                : block_code(&layout, block, index);
    }

    __device__ uint32_t half(int which) const {
        return block != nullptr ? block_half(&layout, block, which) : 0;
    }

    __device__ float wide_scale() const {
        return block != nullptr ? block_wide_scale(layout.scale_kind, block + layout.scale_offset)
                                : 0;
    }

    __device__ int zero_point() const {
        return block != nullptr ? block_zero_point(&layout, block) : 0;
    }

    __device__ uint32_t sub_scale() const {
        return block != nullptr ? block_sub_scale(&layout, block, index / layout.group_size) : 0;
    }

    __device__ uint32_t point() const {
        return block != nullptr ? lattice_index(&layout.lattice, block, index) : 0;
    }

    __device__ uint32_t subs() const {
        if (block == nullptr) {
            return 0;
        }
        int group = index / layout.group_size;
        auto scale = [&](int i) { return block_sub_scale(&layout, block, group + i); };
        auto min = [&](int i) { return block_sub_min(&layout, block, group + i); };
        if (layout.group_size == 16 && layout.has_mins) {
            return scale(0) | min(0) << 4 | scale(1) << 8 | min(1) << 12;
        }
        int second = layout.group_size == 16 ? scale(1) : min(0);
        return (scale(0) + PANEL_SUB_ZERO) | (second + PANEL_SUB_ZERO) << 8;
    }
};

__device__ void pack_codes(const RepackArguments &job, uint32_t *panel) {
    int bits = job.packing.code_bits;
    uint32_t strings[2] = {};
    int length = 0;
    int word = 0;
    for (int pair = 0; pair < 2 * PANEL_HALF_PAIRS; pair++) {
        int input = packing_input(threadIdx.x, pair);
        uint32_t first = SourceWeight(job, pair % 2, input).code();
        uint32_t second = SourceWeight(job, pair % 2, input + 1).code();
        if (job.packing.levels == LEVELS_CODEBOOK) {
            // Both codes of a pair share a byte, which indexes the table of codebook.cuh.
            strings[pair / 2 % 2] |= (first | second << bits) << pair % 2 * 8;
        } else {
            strings[0] |= first << length;
            strings[1] |= second << length;
        }
        length += bits;
        if (length >= 16) {
            panel[packing_code_word(bits, threadIdx.x, word++)] = (strings[0] & 0xFFFF) | strings[1]
                                                                                              << 16;
            strings[0] >>= 16;
            strings[1] >>= 16;
            length -= 16;
        }
    }
}

template <typename Item>
__device__ Item *plane_of(char *panel, int offset) {
    return reinterpret_cast<Item *>(panel + offset);
}

// `bits` of each of two groups on each side, the first side's lowest.
template <typename Number>
__device__ uint32_t join_groups(const RepackArguments &job, int input, int bits, Number number) {
    uint32_t joined = 0;
    for (int i = 0; i < 4; i++) {
        joined |= number(SourceWeight(job, i / 2, input + i % 2 * job.packing.group_size))
                  << i * bits;
    }
    return joined;
}

__device__ void pack_ready(const RepackArguments &job, char *panel) {
    int group = threadIdx.x % 4;
    int input = group * job.packing.group_size;
    if (input < PANEL_INPUTS) {
        SourceWeight sides[] = {SourceWeight(job, 0, input), SourceWeight(job, 1, input)};
        uint32_t steps = pack_pair(job.activations, sides[0].wide_scale(), sides[1].wide_scale());
        float2 rounded = unpack_pair(job.activations, steps);
        uint32_t offsets = pack_pair(job.activations, -sides[0].zero_point() * rounded.x,
                                     -sides[1].zero_point() * rounded.y);
        plane_of<uint2>(panel, job.packing.scales)[group * PANEL_QUADS + threadIdx.x / 4] = {
            steps, offsets};
    }
}

__device__ void pack_powers(const RepackArguments &job, char *panel) {
    int half = threadIdx.x % 4;
    if (half < 2) {
        plane_of<uint32_t>(panel, job.packing.scales)[half * PANEL_QUADS + threadIdx.x / 4] =
            join_groups(job, half * PANEL_INPUTS / 2, 8, [](const SourceWeight &weight) {
                return __float_as_uint(weight.wide_scale()) >> 23;
            });
    }
}

__device__ void pack_fp8_subs(const RepackArguments &job, char *panel) {
    if (threadIdx.x % 4 == 0) {
        plane_of<float2>(panel, job.packing.scales)[threadIdx.x / 4] = {
            SourceWeight(job, 0, 0).wide_scale(), SourceWeight(job, 1, 0).wide_scale()};
    }
    plane_of<uint32_t>(panel, job.packing.subs)[threadIdx.x] =
        join_groups(job, threadIdx.x % 4 * 32, 8,
                    [](const SourceWeight &weight) { return weight.sub_scale(); });
}

__device__ void pack_lattice(const RepackArguments &job, char *panel) {
    const Packing &packing = job.packing;
    if (threadIdx.x % 4 == 0) {
        plane_of<uint32_t>(panel, packing.scales)[threadIdx.x / 4] =
            SourceWeight(job, 0, 0).half(0) | SourceWeight(job, 1, 0).half(0) << 16;
    }
    plane_of<uint16_t>(panel, packing.subs)[threadIdx.x] =
        join_groups(job, threadIdx.x % 4 * 32, 4,
                    [](const SourceWeight &weight) { return weight.sub_scale() / 2; });
    if (threadIdx.x % (1 << packing.point_shift) != 0) {
        return;
    }
    int owners = PANEL_THREADS >> packing.point_shift;
    int owner = threadIdx.x >> packing.point_shift;
    uint32_t highs[2] = {};
    for (int pair = 0; pair < 2 * PANEL_HALF_PAIRS; pair++) {
        uint32_t index = SourceWeight(job, pair % 2, packing_input(threadIdx.x, pair)).point();
        int place = pair / PANEL_HALF_PAIRS * owners + owner;
        plane_of<uint8_t>(panel,
                          packing.low_indices)[place * PANEL_HALF_PAIRS + pair % PANEL_HALF_PAIRS] =
            uint8_t(index);
        int bit = packing_high_bit(&packing, pair);
        highs[bit / 8] |= index >> 8 << (pair % 4 * 8 + bit % 8);
    }
    for (int word = 0; word < packing.high_bits; word++) {
        plane_of<uint32_t>(panel, packing.high_indices)[word * owners + owner] = highs[word];
    }
}

__device__ void pack_halves(const RepackArguments &job, char *panel) {
    const Packing &packing = job.packing;
    int input = threadIdx.x % 4 * 32;
    SourceWeight sides[] = {SourceWeight(job, 0, input), SourceWeight(job, 1, input)};
    auto store = [&](int plane, int shift, auto half) {
        if (plane != 0 && threadIdx.x % (1 << shift) == 0) {
            plane_of<uint32_t>(panel, plane)[threadIdx.x >> shift] = half(sides[0]) | half(sides[1])
                                                                                          << 16;
        }
    };
    store(packing.scales, packing.scale_shift,
          [](const SourceWeight &side) { return side.half(0); });
    store(packing.min_scales, packing.scale_shift,
          [](const SourceWeight &side) { return side.half(1); });
    store(packing.subs, 0, [](const SourceWeight &side) { return side.subs(); });
}

__global__ void __launch_bounds__(PANEL_THREADS)
    repack(const __grid_constant__ RepackArguments job) {
    pdl_wait();
    char *panel = job.panels + (size_t(blockIdx.y) * gridDim.x + blockIdx.x) * job.packing.bytes;
    pack_codes(job, plane_of<uint32_t>(panel, 0));
    switch (job.packing.factors) {
    case FACTORS_HALVES:
        return pack_halves(job, panel);
    case FACTORS_READY:
        return pack_ready(job, panel);
    case FACTORS_POWERS:
        return pack_powers(job, panel);
    case FACTORS_FP8:
        return pack_fp8_subs(job, panel);
    case FACTORS_ODD:
        return pack_lattice(job, panel);
    }
}

} // namespace

void launch_repack(Gpu *gpu, Format format, const void *rows, int32_t outputs, int32_t inputs,
                   void *panels) {
    RepackArguments job = {
        packing_source(format),
        packing_of(format),
        static_cast<const uint8_t *>(rows),
        static_cast<char *>(panels),
        outputs,
        inputs,
        gpu->base.activation_format,
    };
    dim3 blocks(DIVIDE_UP(inputs, PANEL_INPUTS), DIVIDE_UP(outputs, PANEL_OUTPUTS));
    launch(gpu, repack, {blocks, PANEL_THREADS}, job);
}
