// Multiplies a few rows by a matrix, as fast as its weights can be read. A workgroup has one panel,
// or under a GLU the gates' and the ups'. A thread has one output and every LANES-th slice.
//
// Grid: [panel][tile of rows][head]
#version 460
#include "common.glsl"
#include "product.glsl"

const int LANES = THREADS / PANEL;
const int PARTS = KIND == FINISH_GLU ? 2 : 1;

shared float lane_sums[TILE_ROWS * PARTS * THREADS];

void main() {
    load_codebook();
    ExpertTile tile = find_tile(GROUP.y);
    int column = THREAD % PANEL;
    int slices = divide_up(a.inputs, SLICE);
    Address panels[PARTS];
    vec2 ends[PARTS];
    UNROLLED(part, PARTS) {
        panels[part] = find_panel(tile, GROUP.x + part * (a.outputs / 2 / PANEL));
        ends[part] = scale_and_bias(panels[part], column);
    }
    Address rows[TILE_ROWS];
    UNROLLED(row, TILE_ROWS) {
        rows[row] = source_row(tile, row);
    }
    vec2 sums[TILE_ROWS * PARTS];
    UNROLLED(i, TILE_ROWS * PARTS) {
        sums[i] = vec2(0);
    }

    for (int first = THREAD / PANEL; first < slices; first += UNROLL * LANES) {
        Slice held[UNROLL * PARTS];
        UNROLLED(i, UNROLL * PARTS) {
            held[i] = load_slice(panels[i % PARTS], column, min(first + i / PARTS * LANES, slices - 1));
        }
        UNROLLED(i, UNROLL) UNROLLED(octet, SLICE / 8) UNROLLED(row, TILE_ROWS) {
            uvec4 inputs = load_inputs(tile, rows[row], (first + i * LANES) * (SLICE / 8) + octet);
            UNROLLED(part, PARTS) UNROLLED(pair, 4) {
                sums[row * PARTS + part] += slice_pair(held[i * PARTS + part], 4 * octet + pair) *
                                            unpack_pair(ACTIVATION_FORMAT, inputs[pair]);
            }
        }
    }

    UNROLLED(i, TILE_ROWS * PARTS) {
        lane_sums[i * THREADS + THREAD] = sums[i].x + sums[i].y;
    }
    barrier();
    int row = THREAD / PANEL;
    if (row < tile.count && GROUP.x * PANEL + column < a.outputs) {
        float values[PARTS];
        UNROLLED(part, PARTS) {
            float sum = 0;
            for (int lane = 0; lane < LANES; lane++) {
                sum += lane_sums[(row * PARTS + part) * THREADS + lane * PANEL + column];
            }
            values[part] = sum * ends[part].x + ends[part].y;
        }
        finish(tile, row, GROUP.x * PANEL + column, 0,
               KIND == FINISH_GLU ? glu(FUNCTION, values[0], values[PARTS - 1]) : values[0]);
    }
}
