// Attention with an online softmax, for TILE_ROWS rows by TILE_HEADS heads that share their keys:
// a decode's heads, or a prompt's rows. Of each THREADS keys, a thread scores one, and then sums one
// octet of every LANES-th value. Those runs of keys begin at the same positions for every query, so
// unsplit its result does not depend on its neighbours.
//
// Grid: [tile][run of heads][split of a decode's keys, or run of a prompt tile's rows]
#version 460
#include "common.glsl"
#include "attention.glsl"

const int QUERIES = TILE_ROWS * TILE_HEADS;
const int QUADS = HEAD_SIZE / 4;
const int VALUE_OCTETS = VALUE_SIZE / 8;
const int LANES = THREADS / VALUE_OCTETS;

shared vec4 queries[QUERIES * QUADS];
shared float subgroup_bests[QUERIES * SUBGROUPS];
shared float weights[THREADS * QUERIES];
shared Address values[THREADS];
shared vec4 lane_sums[2 * THREADS];

ivec2 seen[TILE_ROWS];
float best[QUERIES];
float total[QUERIES]; // Of this thread's keys.
Octet sums[QUERIES];

// Leaves each query's weight for this thread's key in shared memory.
void weigh(Address key, int position, bool is_seen) {
    float scores[QUERIES];
    UNROLLED(q, QUERIES) {
        scores[q] = 0;
    }
    for (int first = 0; is_seen && first < HEAD_SIZE / 8; first += UNROLL) {
        UNROLLED(i, UNROLL) {
            Octet numbers = load_kv(key, first + i);
            UNROLLED(q, QUERIES) UNROLLED(n, 8) {
                float query = queries[q * QUADS + 2 * (first + i) + n / 4][n % 4];
                scores[q] = fma(query, numbers[n / 4][n % 4], scores[q]);
            }
        }
    }
    UNROLLED(q, QUERIES) {
        ivec2 range = seen[q / TILE_HEADS];
        scores[q] = position >= range.x && position < range.y ? a.scale * scores[q] : NO_SCORE;
        float highest = subgroupMax(scores[q]);
        if (subgroupElect()) {
            subgroup_bests[q * SUBGROUPS + gl_SubgroupID] = highest;
        }
    }
    barrier();
    values[THREAD] = value_of(key);
    UNROLLED(q, QUERIES) {
        float highest = best[q];
        for (int i = 0; i < SUBGROUPS; i++) {
            highest = max(highest, subgroup_bests[q * SUBGROUPS + i]);
        }
        float kept = exp(best[q] - highest);
        float weight = scores[q] == NO_SCORE ? 0 : exp(scores[q] - highest);
        best[q] = highest;
        total[q] = fma(total[q], kept, weight);
        sums[q] *= kept;
        weights[THREAD * QUERIES + q] = weight;
    }
    barrier();
}

// Of this run's keys from `begin` to `end`. A lane takes the same ones wherever those are.
void sum_values(int begin, int end) {
    int octet = THREAD / LANES;
    for (int first = THREAD % LANES; octet < VALUE_OCTETS && first < end; first += UNROLL * LANES) {
        UNROLLED(i, UNROLL) {
            int key = first + i * LANES;
            Octet value = load_kv(values[clamp(key, begin, end - 1)], octet);
            UNROLLED(q, QUERIES) {
                vec4 weight = vec4(key < end ? weights[key * QUERIES + q] : 0);
                sums[q] = Octet(fma(weight, value[0], sums[q][0]), fma(weight, value[1], sums[q][1]));
            }
        }
    }
}

// The quad that has this thread's number.
vec4 gather_lanes(Octet own) {
    barrier();
    lane_sums[2 * THREAD] = own[0];
    lane_sums[2 * THREAD + 1] = own[1];
    barrier();
    vec4 sum = vec4(0);
    for (int lane = 0; THREAD < VALUE_SIZE / 4 && lane < LANES; lane++) {
        sum += lane_sums[2 * (THREAD / 2 * LANES + lane) + THREAD % 2];
    }
    return sum;
}

void main() {
    ShaderTile tile = Tiles(a.tiles).at[GROUP.x];
    int first_head = GROUP.y * TILE_HEADS;
    int first_row = TILE_ROWS > 1 ? GROUP.z * TILE_ROWS : 0;
    int split = TILE_ROWS > 1 ? 0 : GROUP.z;
    int rows = min(tile.row_count - first_row, TILE_ROWS);
    if (rows <= 0) {
        return;
    }
    UNROLLED(row, TILE_ROWS) {
        seen[row] = visible(tile, first_row + min(row, rows - 1));
    }
    int begin = seen[0].x;
    int end = seen[TILE_ROWS - 1].y;
    int split_keys = divide_up(divide_up(end, THREADS) - begin / THREADS, a.splits) * THREADS;
    int first_key = begin / THREADS * THREADS + split * split_keys;
    if (first_key >= end) {
        SHARED_OUT(head, TILE_HEADS) {
            partial_at(GROUP.x, first_head + head, split).at[PARTIAL_QUADS - 1] = vec4(NO_SCORE, 0, 0, 0);
        }
        return;
    }

    SHARED_OUT(i, QUERIES * QUADS) {
        int row = tile.first_row + first_row + min(i / QUADS / TILE_HEADS, rows - 1);
        queries[i] = load_activations(query_at(row, first_head + i / QUADS % TILE_HEADS), i % QUADS);
    }
    UNROLLED(q, QUERIES) {
        bool has_sink = a.sinks != 0 && split == 0;
        best[q] = optional_at(has_sink ? a.sinks : 0, first_head + q % TILE_HEADS, NO_SCORE, a.tiles);
        total[q] = has_sink && THREAD == 0 ? 1 : 0;
        sums[q] = Octet(0);
    }
    for (int first = first_key; first < min(end, first_key + split_keys); first += THREADS) {
        int position = first + THREAD;
        Address key = find_key(tile, clamp(position, begin, end - 1), first_head);
        barrier();
        weigh(key, position, position >= begin && position < end);
        sum_values(max(begin - first, 0), min(end - first, THREADS));
    }

    UNROLLED(q, QUERIES) {
        float whole = workgroup_sum(total[q]);
        vec4 sum = gather_lanes(sums[q]);
        int head = first_head + q % TILE_HEADS;
        if (a.splits > 1 && THREAD == 0) {
            partial_at(GROUP.x, head, split).at[PARTIAL_QUADS - 1] = vec4(best[q], whole, 1, 0);
        }
        if (THREAD >= VALUE_SIZE / 4 || q / TILE_HEADS >= rows) {
            continue;
        } else if (a.splits > 1) {
            partial_at(GROUP.x, head, split).at[THREAD] = sum;
        } else {
            store_result(tile.first_row + first_row + q / TILE_HEADS, head, THREAD, sum / whole);
        }
    }
}
