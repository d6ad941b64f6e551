// Adds a sequence's rows to its slot's sums or maxima, and gives their mean or those so far.
//
// Grid: [pool][THREADS columns]
#version 460
#include "common.glsl"

ARGUMENTS(PoolArguments);

struct StepPool {
    int first_row;
    int row_count;
    int slot;
    int earlier_rows;
    int finishes;
};
ARRAY(Pools, StepPool, 4);

void main() {
    StepPool pool = Pools(a.pools).at[GROUP.x];
    int column = GROUP.y * THREADS + THREAD;
    if (column >= a.width) {
        return;
    }
    Floats earlier = Floats(row_at(a.earlier, pool.slot, 4 * a.width));
    float pooled = pool.earlier_rows > 0 ? earlier.at[column] : a.takes_max != 0 ? -FLOAT_MAX : 0;
    for (int row = pool.first_row; row < pool.first_row + pool.row_count; row++) {
        float value = load_activation(row_at(a.source, row, 2 * a.width), column);
        pooled = a.takes_max == 0 || is_nan(value) || is_nan(pooled) ? pooled + value : max(pooled, value);
    }
    earlier.at[column] = pooled;
    Floats(row_at(a.target, GROUP.x, 4 * a.width)).at[column] =
        a.takes_max != 0 ? pooled : pooled / max(pool.earlier_rows + pool.row_count, 1);
}
