// The causal convolution, of a short convolution's b * x or of linear attention's inputs. A thread
// has one channel of a tile. Only a sequence's first tile touches its state, [tap][channel].
//
// Grid: [tile][THREADS channels]
#version 460
#include "common.glsl"

ARGUMENTS(ConvolveArguments);

int channel;
int column;

float input_at(int row) {
    float value = product_at(a.product, row, column);
    return KIND == CONVOLVE_GATED ? value * product_at(a.product, row, 2 * a.width + column) : value;
}

void main() {
    ShaderTile tile = Tiles(a.tiles).at[GROUP.x];
    column = channel = GROUP.y * THREADS + THREAD;
    if (channel >= a.width) {
        return;
    }
    UNROLLED(i, KIND == CONVOLVE_LINEAR ? 3 : 0) {
        int index = channel - a.places[i].channel;
        if (index >= 0 && index < a.groups * a.places[i].run) {
            column = a.places[i].first + index / a.places[i].run * a.places[i].stride + index % a.places[i].run;
        }
    }
    Floats state = Floats(pool_item(a.states, tile.state_slot) + 4 * Address(a.state + channel));
    bool is_first = tile.first_row == tile.sequence_row;
    int kept = a.taps - 1;
    vec4 weights = vec4(0); // The latest input's is first.
    vec4 inputs = vec4(0);
    UNROLLED(age, 4) if (age <= kept) {
        weights[age] = Floats(a.weights).at[(kept - age) * a.width + channel];
        if (age < kept && tile.position > 0) {
            inputs[age] = is_first ? state.at[age * a.width] : input_at(tile.first_row - 1 - age);
        }
    }
    float bias = a.bias != 0 ? Floats(a.bias).at[channel] : 0;
    for (int row = tile.first_row; row < tile.first_row + tile.row_count; row++) {
        inputs = vec4(input_at(row), inputs.xyz);
        float sum = bias;
        UNROLLED(age, 4) if (age <= kept) {
            sum = fma(weights[age], inputs[age], sum);
        }
        if (KIND == CONVOLVE_GATED) {
            sum *= product_at(a.product, row, a.width + column);
            store_activation(row_at(a.target, row, 2 * a.width), channel, sum);
        } else {
            Floats(row_at(a.target, row, 4 * a.width)).at[channel] = sum * sigmoid(sum);
        }
    }
    UNROLLED(age, 3) if (is_first && age < kept) {
        int row = tile.sequence_row + tile.sequence_rows - 1 - age;
        state.at[age * a.width] = age < tile.sequence_rows ? input_at(row) : inputs[age];
    }
}
