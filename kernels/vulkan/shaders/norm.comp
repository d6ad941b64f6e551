// A row's norms, and before them any update of the residual. The row stays in registers, UNROLL
// quads a thread.
//
// Grid: [row]
#version 460
#include "common.glsl"

ARGUMENTS(NormArguments);

#define QUAD(i) (THREAD + i * THREADS)
#define OWN_QUADS(i) UNROLLED(i, UNROLL) if (QUAD(i) < a.width / 4)

vec4 values[UNROLL];

float row_inverse_rms(float epsilon) {
    float squares = 0;
    OWN_QUADS(i) {
        squares += dot(values[i], values[i]);
    }
    return inverse_rms(squares, a.width, epsilon);
}

void update_residual(Floats4 residual) {
    vec4 before[UNROLL];
    OWN_QUADS(i) {
        before[i] = residual.at[QUAD(i)];
    }
    if (a.output_norm.weight != 0) {
        float factor = row_inverse_rms(a.output_norm.epsilon);
        OWN_QUADS(i) {
            values[i] *= factor * Floats4(a.output_norm.weight).at[QUAD(i)];
        }
    }
    float gain = optional_at(a.gain, 0, 1, a.source);
    OWN_QUADS(i) {
        values[i] = gain * (before[i] + a.scale * values[i]);
        residual.at[QUAD(i)] = values[i];
    }
}

void remove_mean() {
    float sum = 0;
    OWN_QUADS(i) {
        sum += dot(values[i], vec4(1));
    }
    float mean = workgroup_sum(sum) / a.width;
    OWN_QUADS(i) {
        values[i] -= mean;
    }
}

void main() {
    int row = GROUP.x;
    Floats4 floats = Floats4(row_at(a.source, row, 4 * a.width));
    vec4 weights[UNROLL]; // Loaded early, since a lone row's time is all latency.
    OWN_QUADS(i) {
        weights[i] = a.norm.weight != 0 ? Floats4(a.norm.weight).at[QUAD(i)] : vec4(1);
        values[i] = KIND == NORM_OF_FLOATS ? floats.at[QUAD(i)]
                    : KIND == NORM_OF_ACTIVATIONS
                        ? load_activations(row_at(a.source, row, 2 * a.width), QUAD(i))
                        : product_quad(a.product, row, QUAD(i));
    }
    if (KIND == NORM_OF_UPDATE) {
        update_residual(floats);
    }
    if (a.normed == 0) {
        return;
    }
    if (a.norm.bias != 0) {
        remove_mean();
    }
    float factor = a.norm.weight != 0 ? row_inverse_rms(a.norm.epsilon) : 1;
    OWN_QUADS(i) {
        vec4 normed = values[i] * factor * weights[i];
        normed += a.norm.bias != 0 ? Floats4(a.norm.bias).at[QUAD(i)] : vec4(0);
        store_activations(row_at(a.normed, row, 2 * a.width), QUAD(i), normed);
        if (a.norm.is_post != 0) {
            floats.at[QUAD(i)] = normed;
        }
        UNROLLED(other, 2) if (a.other_weights[other] != 0) {
            store_activations(row_at(a.other_normed[other], row, 2 * a.width), QUAD(i),
                              values[i] * factor * Floats4(a.other_weights[other]).at[QUAD(i)]);
        }
    }
}
