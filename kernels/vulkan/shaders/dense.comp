// One layer of a pooling head, in float32. A subgroup has one output at a time. FUNCTION is the
// DenseActivation.
//
// Grid: [pool]
#version 460
#include "common.glsl"

ARGUMENTS(DenseArguments);

const int DENSE_TANH = 1, DENSE_GELU = 2, DENSE_RELU = 3, DENSE_SILU = 4;

void main() {
    Floats inputs = Floats(row_at(a.source, GROUP.x, 4 * a.inputs));
    Floats sums = Floats(row_at(a.sums, GROUP.x, 4 * a.outputs));
    for (int column = int(gl_SubgroupID); column < a.outputs; column += SUBGROUPS) {
        Floats weights = Floats(row_at(a.weights, column, 4 * a.inputs));
        float sum = 0;
        for (int i = int(gl_SubgroupInvocationID); i < a.inputs; i += SUBGROUP_SIZE) {
            sum += weights.at[i] * inputs.at[i];
        }
        sum = subgroupAdd(sum) + optional_at(a.bias, column, 0, a.weights);
        if (subgroupElect()) {
            sums.at[column] = FUNCTION == DENSE_TANH   ? safe_tanh(sum)
                              : FUNCTION == DENSE_GELU ? gelu(sum)
                              : FUNCTION == DENSE_RELU ? clip(sum, 0, FLOAT_MAX)
                              : FUNCTION == DENSE_SILU ? sum * sigmoid(sum)
                                                       : sum;
        }
    }
    workgroup_fence();
    float mean = 0;
    SHARED_OUT(i, a.outputs) {
        mean += sums.at[i] / a.outputs;
    }
    mean = workgroup_sum(mean);
    float squares = 0;
    SHARED_OUT(i, a.outputs) {
        squares += (sums.at[i] - mean) * (sums.at[i] - mean);
    }
    float factor = inverse_rms(squares, a.outputs, a.norm.epsilon);
    SHARED_OUT(i, a.outputs) {
        Floats(row_at(a.target, GROUP.x, 4 * a.outputs)).at[i] =
            a.norm.weight == 0 ? sums.at[i]
                               : (sums.at[i] - mean) * factor * Floats(a.norm.weight).at[i] + Floats(a.norm.bias).at[i];
    }
}
