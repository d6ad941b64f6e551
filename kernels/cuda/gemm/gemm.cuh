// What the GEMM kernels share: tiles, split-K, groups, and the bias and GLU epilogues. A grouped
// GEMM, for MoE and MLA, is the same kernel with a member of a MatrixGroup for each tile of rows.
//
// The weights are the tensor cores' left operand, whose height is fixed, and the batch is the right
// one, whose width is free: a small batch wastes no arithmetic.
//
// Shapes: input [rows][inputs] x weights [outputs][inputs] -> [splits][rows][outputs]
// Source: SwiGLU (Shazeer, 2020, arXiv:2002.05202).
#pragma once

#include "kernels/cuda/runtime/device.cuh"

constexpr int TILE_THREADS = PANEL_THREADS; // Those that hold sums.
constexpr int BAND_ROWS = 2048;

// Among the threads that share a tile.
__device__ inline int tile_thread() {
    return threadIdx.x % TILE_THREADS;
}

struct GemmTile {
    int segment;
    int first_row;
    int first_output; // In the segment. The odd block of a pair may lie past its end.
    int split;
    int first_step;
    int end_step;
    int member; // Of a group of matrices.
};

struct GemmJob {
    GpuMatrix matrix;
    const void *input;
    const float *input_scales;
    const GroupedTiles *grouped_tiles;
    void *output;
    float scale;
    GemmKind kind;
    GluCurve glu;
    bool is_swiglu;
    bool has_one_row;
    int rows;
    int steps; // Of matrix_step_inputs, in the whole sum.
    int splits;
    int row_tiles;
    int band_tiles;
    int output_tiles = 0; // Of a whole cluster.

    GemmJob(const Gemm *gemm, GemmTiling tiling, int cluster)
        : matrix(*gemm->matrix), input(gemm->input), input_scales(gemm->input_scales),
          grouped_tiles(gemm->tiles), output(gemm->output), scale(gemm->scale), kind(gemm->kind),
          glu(gemm->glu), is_swiglu(gemm->glu == GLU_SWIGLU), has_one_row(gemm->has_one_row),
          rows(gemm->rows), steps(DIVIDE_UP(matrix.inputs, matrix_step_inputs(&matrix))),
          splits(tiling.splits), row_tiles(DIVIDE_UP(rows, tiling.rows)),
          band_tiles(grouped_tiles != nullptr ? 1
                                              : MIN(row_tiles, DIVIDE_UP(BAND_ROWS, tiling.rows))),
          output_tiles(DIVIDE_UP(matrix_output_tiles(&matrix), cluster)) {
    }

    __host__ __device__ int tile_count() const {
        return row_tiles * output_tiles * splits;
    }

    // Tiles run down a band of rows before they move on to the next weights, so those that run at
    // the same time find both operands in the cache. A short tile cannot afford needless divisions.
    template <int ROWS, int CLUSTER>
    __device__ __forceinline__ GemmTile locate(unsigned index, bool is_grouped) const {
        GemmTile tile = {0, 0, 0, 0, 0, steps, 0};
        if (splits > 1) {
            tile.split = index % splits;
            tile.first_step = unsigned(steps * tile.split) / splits;
            tile.end_step = unsigned(steps * (tile.split + 1)) / splits;
            index /= splits;
        }
        int row_tile = index / (band_tiles * output_tiles) * band_tiles;
        index -= row_tile * output_tiles;
        tile.member = is_grouped ? grouped_tiles->members[row_tile] : 0;
        if (band_tiles > 1) {
            int band_height = min(band_tiles, row_tiles - row_tile);
            row_tile += index % band_height;
            index /= band_height;
        }
        tile.first_row = row_tile * ROWS;
        tile.first_output = (index * CLUSTER + blockIdx.x % CLUSTER) * TILE_OUTPUTS;
        while (tile.segment + 1 < matrix.segment_count &&
               tile.first_output >= matrix.segments[tile.segment].outputs) {
            tile.first_output -= ROUND_UP(matrix.segments[tile.segment].outputs, TILE_OUTPUTS);
            tile.segment++;
        }
        return tile;
    }

    // Calls work(tile) for a team's share of its block's tiles. A grouped GEMM's are known only
    // after pdl_wait().
    template <int ROWS, int CLUSTER, int TEAMS, bool MAY_BE_GROUPED, typename Work>
    __device__ __forceinline__ void for_each_tile(int team, Work work) const {
        int clusters = gridDim.x / CLUSTER;
        bool is_grouped = MAY_BE_GROUPED && grouped_tiles != nullptr;
        int count = is_grouped ? grouped_tiles->count * output_tiles : tile_count();
        int index = team * clusters + blockIdx.x / CLUSTER;
        if (is_grouped) { // So that the first member comes with the count, and not after it.
            int first = min(index / output_tiles, row_tiles - 1);
            asm volatile("prefetch.global.L1 [%0];" ::"l"(&grouped_tiles->members[first]));
        }
        for (; index < count; index += TEAMS * clusters) {
            work(locate<ROWS, CLUSTER>(index, is_grouped));
        }
    }

    __device__ const Segment &segment(const GemmTile &tile) const {
        return matrix.segments[tile.segment];
    }

    // The tile's place among those of all the members of its segment.
    __device__ size_t strip(const GemmTile &tile) const {
        int outputs = segment(tile).outputs;
        return tile.member * DIVIDE_UP(outputs, TILE_OUTPUTS) +
               min(tile.first_output, outputs - 1) / TILE_OUTPUTS;
    }

    // Of a packed matrix.
    __device__ const char *first_panel(const GemmTile &tile) const {
        const Segment &own = segment(tile);
        return static_cast<const char *>(own.weights) +
               (strip(tile) * steps + tile.first_step) * own.packing.bytes;
    }

    // Of one in FP8 with blocks.
    __device__ const float *step_scales(const GemmTile &tile, int step) const {
        return matrix.fp8_scales + (strip(tile) * steps + step) * TILE_SCALES;
    }
};

// Entry i is for the output of side i / 2 % 2, and the row 8 * (i / 4) + 2 * (lane % 4) + i % 2.
template <int ROWS>
using Sums = float[ROWS / 2];

template <int ROWS>
__device__ void add_bias(const GemmJob &job, const GemmTile &tile, Sums<ROWS> &sums) {
    if (job.matrix.bias == nullptr || tile.split != 0) {
        return;
    }
    const Segment &segment = job.segment(tile);
    const float *bias = job.matrix.bias + tile.member * job.matrix.outputs + segment.first_output;
    float biases[2];
#pragma unroll
    for (int side = 0; side < 2; side++) {
        int output = tile.first_output + packing_output(tile_thread(), side);
        biases[side] = bias[min(output, segment.outputs - 1)];
    }
#pragma unroll
    for (int i = 0; i < ROWS / 2; i++) {
        sums[i] += biases[i / 2 % 2];
    }
}

// Calls visit(i, row, output) for each sum that lies inside the product.
template <int ROWS, typename Visit>
__device__ void for_each_sum(const GemmJob &job, const GemmTile &tile, Visit visit) {
    const Segment &segment = job.segment(tile);
    int first_row = tile.first_row + 2 * (threadIdx.x % 4);
    int first_output = tile.first_output + packing_output(tile_thread(), 0);
#pragma unroll
    for (int i = 0; i < ROWS / 2; i++) {
        int row = first_row + 8 * (i / 4) + i % 2;
        int output = first_output + i / 2 % 2 * 8;
        if (row < job.rows && output < segment.outputs) {
            visit(i, row, segment.first_output + output);
        }
    }
}

template <int ROWS>
__device__ void store_logits(const GemmJob &job, const GemmTile &tile, const Sums<ROWS> &sums) {
    for_each_sum<ROWS>(job, tile, [&](int i, int row, int output) {
        static_cast<float *>(job.output)[size_t(row) * job.matrix.outputs + output] =
            job.scale * sums[i];
    });
}

template <Format FORMAT, int ROWS>
__device__ void store_activations(const GemmJob &job, const GemmTile &tile,
                                  const Sums<ROWS> &sums) {
    uint16_t *numbers = static_cast<uint16_t *>(job.output);
    size_t outputs = job.matrix.outputs;
    for_each_sum<ROWS>(job, tile, [&](int i, int row, int output) {
        if (job.kind == GEMM_PLAIN) {
            numbers[(tile.split * job.rows + row) * outputs + output] =
                pack_pair(FORMAT, sums[i], 0);
        } else if (i / 2 % 2 == 0) {
            numbers[(row * outputs + output + output % GATE_INTERLEAVE) / 2] =
                pack_pair(FORMAT, job.glu(sums[i], sums[i ^ 2]), 0);
        }
    });
}
