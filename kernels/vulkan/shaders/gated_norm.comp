// Ends linear attention with its norm and its gate.
//
// Grid: [row][head, or in Mamba-2 group]
#version 460
#include "common.glsl"
#include "linear.glsl"

float gate_at(int index) {
    if (KIND == LINEAR_KDA) {
        return sigmoid(load_activation(row_at(a.kda_steps, GROUP.x, 2 * a.heads * VALUE_SIZE), index));
    }
    float gate = placed_at(a.places[0], GROUP.x, index);
    return gate * sigmoid(gate);
}

void main() {
    Floats results = Floats(row_at(a.results, GROUP.x, 4 * a.heads * VALUE_SIZE));
    int first = GROUP.y * a.width;
    float squares = 0;
    SHARED_OUT(i, a.width) {
        float value = results.at[first + i] * (KIND == LINEAR_MAMBA2 ? gate_at(first + i) : 1);
        squares += value * value;
    }
    float factor = inverse_rms(squares, a.width, a.norm.epsilon);
    SHARED_OUT(i, a.width) {
        float weight = Floats(a.norm.weight).at[KIND == LINEAR_MAMBA2 ? first + i : i];
        store_activation(row_at(a.target, GROUP.x, 2 * a.heads * VALUE_SIZE), first + i,
                         results.at[first + i] * gate_at(first + i) * factor * weight);
    }
}
