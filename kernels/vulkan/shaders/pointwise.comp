// The primitives in which each number depends on no other.
//
// Grid: [some rows][THREADS columns]
#version 460
#include "common.glsl"

ARGUMENTS(PointwiseArguments);

void apply(int row, int column) {
    Address activations = row_at(a.target, row, 2 * a.width);
    if (KIND == POINTWISE_ACTIVATE) {
        store_activation(activations, column, activate(FUNCTION, product_at(a.product, row, column)));
    } else if (KIND == POINTWISE_GLU) {
        float gate = product_at(a.product, row, column);
        float up = product_at(a.product, row, a.width + column);
        store_activation(activations, column, glu(FUNCTION, gate, up));
    } else if (KIND == POINTWISE_CLIP_INPUT) {
        float value = load_activation(activations, column);
        store_activation(activations, column, clip(value, a.bounds[0], a.bounds[1]));
    } else if (KIND == POINTWISE_CLIP_PRODUCT) { // It leaves the whole sum in the first split.
        int part = column / a.part_width;
        Floats(row_at(a.product.sums, row, 4 * a.product.stride)).at[column] =
            clip(product_at(a.product, row, column), a.bounds[2 * part], a.bounds[2 * part + 1]);
    } else {
        ShaderRow own = Rows(a.rows).at[row];
        bool is_given = KIND == POINTWISE_ADD_GIVEN;
        int added = is_given ? own.token - STEP_FIRST_GIVEN + a.given_offset : own.place[0];
        if (!is_given || own.token >= STEP_FIRST_GIVEN) {
            Floats(row_at(a.target, row, 4 * a.width)).at[column] +=
                Floats(row_at(a.added, added, 4 * a.width)).at[column];
        }
    }
}

void main() {
    int column = GROUP.y * THREADS + THREAD;
    for (int row = GROUP.x; row < a.row_count && column < a.width; row += int(gl_NumWorkGroups.x)) {
        apply(row, column);
    }
}
