// FlashAttention-2 (arXiv 2307.08691) with cooperative matrices, for one head of a tile's rows. A
// subgroup has MMA_M of them. Its scores pass through shared memory to the softmax, in which
// ROW_LANES threads share a row. Runs of keys begin at the same positions for every query.
//
// Grid: [head][tile, the last first, since it has the most keys]
#version 460
#include "common.glsl"
#include "cooperative.glsl"
#include "attention.glsl"

const int OCTETS = (HEAD_SIZE + 15) / 16 * 2; // Padded with zeros.
const int PITCH = OCTETS + 1;
const int LOADERS = THREADS / FLASH_KEYS; // Threads that share a key's octets.
const int LOADS = (OCTETS + LOADERS - 1) / LOADERS;
const int ROW_LANES = SUBGROUP_SIZE / MMA_M;
const int OWN_OCTETS = FLASH_KEYS / 8 / ROW_LANES; // Of a row's scores.
const int SCORE_PITCH = FLASH_KEYS / 4 + 1;
const int WEIGHT_PITCH = FLASH_KEYS / 8 + 1;
const int DEPTH = 8 * OCTETS / MMA_K;
const int ACROSS = 8 * OCTETS / MMA_N;

shared uvec4 staged[PROMPT_TILE * PITCH]; // First the queries. Then the keys, and the values.
shared vec4 scores[PROMPT_TILE * SCORE_PITCH];
shared uvec4 weights[PROMPT_TILE * WEIGHT_PITCH];
shared float factors[PROMPT_TILE];

#define FIRST_ROW (int(gl_SubgroupID) * MMA_M)
#define OWN_ROW (FIRST_ROW + int(gl_SubgroupInvocationID) / ROW_LANES)
#define ROW_LANE (int(gl_SubgroupInvocationID) % ROW_LANES)

MatrixA queries[DEPTH];
MatrixC sums[ACROSS];
float best;
float total; // Of this thread's keys.

uvec4 load_halves(Address token, int octet) {
    if (octet >= HEAD_SIZE / 8) {
        return uvec4(0);
    }
    if (KV_FORMAT == ACTIVATION_FORMAT) {
        return Words4(token + uint(octet * OCTET_STRIDE)).at[0];
    }
    Octet numbers = load_kv(token, octet);
    return uvec4(pack_quad(ACTIVATION_FORMAT, numbers[0]), pack_quad(ACTIVATION_FORMAT, numbers[1]));
}

void load_queries(ShaderTile tile) {
    SHARED_OUT(i, PROMPT_TILE * OCTETS) {
        Address query = query_at(tile.first_row + min(i / OCTETS, tile.row_count - 1), GROUP.x);
        staged[i / OCTETS * PITCH + i % OCTETS] =
            i % OCTETS < HEAD_SIZE / 8 ? Words4(query).at[i % OCTETS] : uvec4(0);
    }
    barrier();
    UNROLLED(k, DEPTH) {
        coopMatLoad(queries[k], staged, FIRST_ROW * PITCH + k * MMA_K / 8, PITCH, BY_ROW);
    }
}

void score() {
    UNROLLED(j, FLASH_KEYS / MMA_N) {
        MatrixC sum = MatrixC(0);
        UNROLLED(k, DEPTH) {
            MatrixB keys;
            coopMatLoad(keys, staged, j * MMA_N * PITCH + k * MMA_K / 8, PITCH, BY_COLUMN);
            sum = coopMatMulAdd(queries[k], keys, sum);
        }
        coopMatStore(sum, scores, FIRST_ROW * SCORE_PITCH + j * MMA_N / 4, SCORE_PITCH, BY_ROW);
    }
    subgroupBarrier();
}

// The row sees this run's keys from seen.x to seen.y. Returns what its earlier sums keep.
float weigh(ivec2 seen) {
    vec4 own[2 * OWN_OCTETS];
    float highest = best;
    UNROLLED(i, 2 * OWN_OCTETS) {
        int quad = ROW_LANE * 2 * OWN_OCTETS + i;
        own[i] = scores[OWN_ROW * SCORE_PITCH + quad];
        UNROLLED(n, 4) {
            own[i][n] = 4 * quad + n >= seen.x && 4 * quad + n < seen.y ? a.scale * own[i][n] : 2 * NO_SCORE;
            highest = max(highest, own[i][n]);
        }
    }
    [[unroll]] for (int other = 1; other < ROW_LANES; other *= 2) {
        highest = max(highest, subgroupShuffleXor(highest, other));
    }
    float kept = exp(best - highest);
    best = highest;
    total *= kept;
    UNROLLED(i, OWN_OCTETS) {
        vec4 low = exp(own[2 * i] - best);
        vec4 high = exp(own[2 * i + 1] - best);
        total += dot(low + high, vec4(1));
        weights[OWN_ROW * WEIGHT_PITCH + ROW_LANE * OWN_OCTETS + i] =
            uvec4(pack_halves(low.xy), pack_halves(low.zw), pack_halves(high.xy), pack_halves(high.zw));
    }
    return kept;
}

void sum_values(float kept) {
    if (ROW_LANE == 0) {
        factors[OWN_ROW] = kept;
    }
    subgroupBarrier();
    if (subgroupMin(kept) < 1) {
        MatrixC factor; // With a stride of 0, every column is the rows' factors.
        coopMatLoad(factor, factors, FIRST_ROW, 0, BY_COLUMN);
        UNROLLED(j, ACROSS) {
            sums[j] *= factor;
        }
    }
    UNROLLED(k, FLASH_KEYS / MMA_K) {
        MatrixA left;
        coopMatLoad(left, weights, FIRST_ROW * WEIGHT_PITCH + k * MMA_K / 8, WEIGHT_PITCH, BY_ROW);
        UNROLLED(j, ACROSS) {
            MatrixB values;
            coopMatLoad(values, staged, (FLASH_KEYS + k * MMA_K) * PITCH + j * MMA_N / 8, PITCH, BY_ROW);
            sums[j] = coopMatMulAdd(left, values, sums[j]);
        }
    }
}

void store_results(ShaderTile tile) {
    [[unroll]] for (int other = 1; other < ROW_LANES; other *= 2) {
        total += subgroupShuffleXor(total, other);
    }
    UNROLLED(j, ACROSS) {
        subgroupBarrier();
        coopMatStore(sums[j], scores, FIRST_ROW * SCORE_PITCH, SCORE_PITCH, BY_ROW);
        subgroupBarrier();
        for (int quad = ROW_LANE; quad < MMA_N / 4; quad += ROW_LANES) {
            if (OWN_ROW < tile.row_count && j * MMA_N + 4 * quad < HEAD_SIZE) {
                store_result(tile.first_row + OWN_ROW, GROUP.x, j * MMA_N / 4 + quad,
                             scores[OWN_ROW * SCORE_PITCH + quad] / total);
            }
        }
    }
}

void main() {
    ShaderTile tile = Tiles(a.tiles).at[gl_NumWorkGroups.y - 1 - GROUP.y];
    load_queries(tile);
    ivec2 seen = visible(tile, min(OWN_ROW, tile.row_count - 1));
    int begin = visible(tile, 0).x;
    int end = visible(tile, tile.row_count - 1).y;
    best = optional_at(a.sinks, GROUP.x, NO_SCORE, a.tiles);
    total = a.sinks != 0 && ROW_LANE == 0 ? 1 : 0;
    UNROLLED(j, ACROSS) {
        sums[j] = MatrixC(0);
    }

    // Each turn loads one run of keys, attends to the run before, and then stores what it loaded.
    int own_key = THREAD % FLASH_KEYS;
    int first_key = begin / FLASH_KEYS * FLASH_KEYS;
    Address key = find_key(tile, clamp(first_key + own_key, begin, end - 1), GROUP.x);
    for (int first = first_key;; first += FLASH_KEYS) {
        uvec4 keys[LOADS];
        uvec4 values[LOADS];
        UNROLLED(i, LOADS) {
            keys[i] = load_halves(key, THREAD / FLASH_KEYS + i * LOADERS);
            values[i] = load_halves(value_of(key), THREAD / FLASH_KEYS + i * LOADERS);
        }
        key = find_key(tile, clamp(first + FLASH_KEYS + own_key, begin, end - 1), GROUP.x);
        if (first > first_key) {
            score();
            sum_values(weigh(seen - (first - FLASH_KEYS)));
        }
        if (first >= end) {
            break;
        }
        barrier();
        UNROLLED(i, LOADS) {
            int octet = THREAD / FLASH_KEYS + i * LOADERS;
            if (octet < OCTETS) {
                staged[own_key * PITCH + octet] = keys[i];
                staged[(FLASH_KEYS + own_key) * PITCH + octet] = values[i];
            }
        }
        barrier();
    }
    store_results(tile);
}
