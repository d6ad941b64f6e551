// Multiplies many rows by a matrix. In each step a workgroup unpacks a few slices of its outputs'
// weights into shared memory, beside its rows' inputs, and multiplies them while the next are on
// their way. A sum takes its inputs in order, so unsplit it is the same bits in any tile.
//
// Grid: [tile of rows][tile of outputs][split, or head]
#version 460
#include "common.glsl"
#if defined(COOPERATIVE_F16) || defined(COOPERATIVE_BF16)
#define COOPERATIVE
#include "cooperative.glsl"
#else
#define pack_halves(pair) pack_pair(ACTIVATION_FORMAT, pair)
#endif
#include "product.glsl"

const int STEP_SLICES = THREADS / TILE_OUTPUTS;
const int STEP_OCTETS = STEP_SLICES * SLICE / 8;
const int PITCH = STEP_OCTETS + 1; // So that neighbouring rows are in different banks.
const int ROW_STEP = THREADS / STEP_OCTETS;
const int LOADS = (TILE_ROWS + ROW_STEP - 1) / ROW_STEP;

shared uvec4 weights[TILE_OUTPUTS * PITCH];
shared uvec4 inputs[TILE_ROWS * PITCH];
shared vec2 ends[TILE_OUTPUTS]; // Each output's scale and bias.

void finish_sum(ExpertTile tile, int row, int column, int split, float sum) {
    if (row < tile.count && GROUP.y * TILE_OUTPUTS + column < a.outputs) {
        finish(tile, row, GROUP.y * TILE_OUTPUTS + column, split,
               sum * ends[column].x + ends[column].y);
    }
}

#ifdef COOPERATIVE

// A subgroup has OWN_ROWS by OWN_OUTPUTS.
const int DOWN = OWN_ROWS / MMA_M;
const int ACROSS = OWN_OUTPUTS / MMA_N;
#define FIRST_ROW (int(gl_SubgroupID) / (TILE_OUTPUTS / OWN_OUTPUTS) * OWN_ROWS)
#define FIRST_COLUMN (int(gl_SubgroupID) % (TILE_OUTPUTS / OWN_OUTPUTS) * OWN_OUTPUTS)
#define Sum MatrixC

Sum sums[DOWN * ACROSS];
shared float spilled[SUBGROUPS * MMA_M * MMA_N];

void multiply() {
    UNROLLED(k, STEP_OCTETS * 8 / MMA_K) {
        MatrixB right[ACROSS];
        UNROLLED(j, ACROSS) {
            int first = (FIRST_COLUMN + j * MMA_N) * PITCH + k * MMA_K / 8;
            coopMatLoad(right[j], weights, first, PITCH, BY_COLUMN);
        }
        UNROLLED(i, DOWN) {
            MatrixA left;
            coopMatLoad(left, inputs, (FIRST_ROW + i * MMA_M) * PITCH + k * MMA_K / 8, PITCH, BY_ROW);
            UNROLLED(j, ACROSS) {
                sums[i * ACROSS + j] = coopMatMulAdd(left, right[j], sums[i * ACROSS + j]);
            }
        }
    }
}

// Which thread holds which sum is the driver's secret, so they pass through shared memory.
void finish_sums(ExpertTile tile, int split) {
    int own = int(gl_SubgroupID) * MMA_M * MMA_N;
    UNROLLED(i, DOWN * ACROSS) {
        subgroupBarrier();
        coopMatStore(sums[i], spilled, own, MMA_N, BY_ROW);
        subgroupBarrier();
        for (int j = int(gl_SubgroupInvocationID); j < MMA_M * MMA_N; j += SUBGROUP_SIZE) {
            finish_sum(tile, FIRST_ROW + i / ACROSS * MMA_M + j / MMA_N,
                       FIRST_COLUMN + i % ACROSS * MMA_N + j % MMA_N, split, spilled[own + j]);
        }
    }
}

#else

// A thread has DOWN neighbouring rows, and every COLUMN_STEP-th output.
const int ACROSS = 4;
const int COLUMN_STEP = TILE_OUTPUTS / ACROSS;
const int DOWN = TILE_ROWS * COLUMN_STEP / THREADS;
#define FIRST_ROW (THREAD / COLUMN_STEP * DOWN)
#define FIRST_COLUMN (THREAD % COLUMN_STEP)
#define Sum float

Sum sums[DOWN * ACROSS];

void multiply() {
    [[dont_unroll]] for (int k = 0; k < STEP_OCTETS; k++) {
        Octet right[ACROSS];
        UNROLLED(j, ACROSS) {
            uvec4 stored = weights[(FIRST_COLUMN + j * COLUMN_STEP) * PITCH + k];
            right[j] = unpack_octet(ACTIVATION_FORMAT, stored);
        }
        UNROLLED(i, DOWN) {
            Octet left = unpack_octet(ACTIVATION_FORMAT, inputs[(FIRST_ROW + i) * PITCH + k]);
            UNROLLED(j, ACROSS) UNROLLED(n, 8) {
                precise float sum = fma(left[n / 4][n % 4], right[j][n / 4][n % 4], sums[i * ACROSS + j]);
                sums[i * ACROSS + j] = sum;
            }
        }
    }
}

void finish_sums(ExpertTile tile, int split) {
    UNROLLED(i, DOWN * ACROSS) {
        finish_sum(tile, FIRST_ROW + i / ACROSS, FIRST_COLUMN + i % ACROSS * COLUMN_STEP, split,
                   sums[i]);
    }
}

#endif

uvec4 unpacked_octet(Slice slice, int octet) {
    if (LEVELS == LEVELS_PLAIN) {
        return slice.low[octet];
    }
    Octet values = slice_octet(slice, octet);
    return uvec4(pack_halves(values[0].xy), pack_halves(values[0].zw), pack_halves(values[1].xy),
                 pack_halves(values[1].zw));
}

void main() {
    load_codebook();
    ExpertTile tile = find_tile(GROUP.x);
    if (tile.count == 0) {
        return;
    }
    int split = ROUTING == ROUTING_HEADS ? 0 : GROUP.z;
    int slices = divide_up(a.inputs, SLICE);
    int steps = divide_up(slices, STEP_SLICES);
    int first_step = split * steps / a.splits;
    int end_step = (split + 1) * steps / a.splits;

    int own_slice = THREAD / PANEL % STEP_SLICES;
    int column = THREAD / (PANEL * STEP_SLICES) * PANEL + THREAD % PANEL;
    Address panel = find_panel(tile, (GROUP.y * TILE_OUTPUTS + column) / PANEL);
    if (own_slice == 0) {
        vec2 both = scale_and_bias(panel, column % PANEL);
        ends[column] = vec2(both.x, split == 0 ? both.y : 0);
    }
    int own_octet = THREAD % STEP_OCTETS;
    Address rows[LOADS];
    UNROLLED(i, LOADS) {
        rows[i] = source_row(tile, THREAD / STEP_OCTETS + i * ROW_STEP);
    }
    UNROLLED(i, DOWN * ACROSS) {
        sums[i] = Sum(0);
    }

    // Each turn loads one step, multiplies the step before, and then stores what it loaded.
    for (int step = first_step; step <= end_step; step++) {
        int loaded = min(step, end_step - 1);
        Slice slice = load_slice(panel, column % PANEL, min(loaded * STEP_SLICES + own_slice, slices - 1));
        uvec4 held[LOADS];
        UNROLLED(i, LOADS) {
            held[i] = load_inputs(tile, rows[i], loaded * STEP_OCTETS + own_octet);
        }
        if (step > first_step) {
            multiply();
        }
        if (step == end_step) {
            break;
        }
        barrier();
        UNROLLED(octet, SLICE / 8) {
            weights[column * PITCH + own_slice * (SLICE / 8) + octet] = unpacked_octet(slice, octet);
        }
        UNROLLED(i, LOADS) {
            int row = THREAD / STEP_OCTETS + i * ROW_STEP;
            if (row < TILE_ROWS) {
                inputs[row * PITCH + own_octet] = held[i];
            }
        }
        barrier();
    }
    finish_sums(tile, split);
}
