// Adds up a row's experts, and then its shared one, each after any norm.
//
// Grid: [row]
#version 460
#include "common.glsl"

ARGUMENTS(CombineArguments);

int quads;
Floats4 results;

vec4 shared_quad(int quad) {
    return a.row_members > a.chosen      ? results.at[a.chosen * quads + quad]
           : a.shared_product.sums != 0 ? product_quad(a.shared_product, GROUP.x, quad)
                                        : vec4(0);
}

vec4 norm_weights(ShaderNorm norm, float factor, int quad) {
    return norm.weight != 0 ? factor * Floats4(norm.weight).at[quad] : vec4(1);
}

void main() {
    quads = a.width / 4;
    results = Floats4(row_at(a.results, GROUP.x, 4 * a.row_members * a.width));
    Floats weights = Floats(row_at(a.weights, GROUP.x, 4 * (a.chosen + 1)));
    float squares = 0;
    float shared_squares = 0;
    SHARED_OUT(quad, quads) {
        vec4 sum = vec4(0);
        for (int i = 0; i < a.chosen; i++) {
            sum += weights.at[i] * results.at[i * quads + quad];
        }
        results.at[quad] = sum;
        squares += dot(sum, sum);
        shared_squares += dot(shared_quad(quad), shared_quad(quad));
    }
    float factor = inverse_rms(squares, a.width, a.norm.epsilon);
    float shared_factor = inverse_rms(shared_squares, a.width, a.shared_norm.epsilon);
    SHARED_OUT(quad, quads) {
        vec4 added = shared_quad(quad) * norm_weights(a.shared_norm, shared_factor, quad);
        results.at[quad] = results.at[quad] * norm_weights(a.norm, factor, quad) + weights.at[a.chosen] * added;
    }
}
