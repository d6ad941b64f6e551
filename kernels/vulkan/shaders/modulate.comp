// Multiplies a product's GELU by the layer's own embedding.
//
// Grid: [row]
#version 460
#include "common.glsl"

ARGUMENTS(ModulateArguments);

void main() {
    int width = a.product.width;
    int place = GROUP.x * a.layers + a.layer;
    Address projected = row_at(a.projected, place, 2 * width);
    float squares = 0;
    SHARED_OUT(i, width) {
        squares += load_activation(projected, i) * load_activation(projected, i);
    }
    float factor = inverse_rms(squares, width, a.norm.epsilon);
    SHARED_OUT(i, width) {
        float embedding = Floats(row_at(a.embedded, place, 4 * width)).at[i] +
                          load_activation(projected, i) * factor * Floats(a.norm.weight).at[i];
        float gate = activate(ACTIVATION_GELU_TANH, product_at(a.product, GROUP.x, i));
        store_activation(row_at(a.target, GROUP.x, 2 * width), i, gate * embedding);
    }
}
