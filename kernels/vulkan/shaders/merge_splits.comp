// Merges the splits of a decode's keys. Each has its best score, its total and a 1, or if it had no
// keys, which only the last may, a 0.
//
// Grid: [tile][head]
#version 460
#include "common.glsl"
#include "attention.glsl"

shared float weights[MOST_SPLITS];

void main() {
    int row = Tiles(a.tiles).at[GROUP.x].first_row;
    vec4 own = vec4(NO_SCORE, 0, 0, 0);
    if (THREAD < a.splits) {
        own = partial_at(GROUP.x, GROUP.y, THREAD).at[PARTIAL_QUADS - 1];
    }
    float weight = exp(own.x - workgroup_max(own.x));
    float total = workgroup_sum(weight * own.y);
    int used = int(workgroup_sum(own.z));
    if (THREAD < a.splits) {
        weights[THREAD] = weight / total;
    }
    barrier();
    SHARED_OUT(quad, VALUE_SIZE / 4) {
        vec4 sum = vec4(0);
        for (int split = 0; split < used; split++) {
            sum += weights[split] * partial_at(GROUP.x, GROUP.y, split).at[quad];
        }
        store_result(row, GROUP.y, quad, sum);
    }
}
