// Takes one head of a sequence through its rows, a token at a time. The state is [key][value], and a
// thread keeps one value's column of it in registers. HEAD_SIZE is the keys'.
//
// Grid: [tile, of which only a sequence's first has work][head]
#version 460
#include "common.glsl"
#include "linear.glsl"

const float EPSILON = 1e-6;

shared vec4 keys[HEAD_SIZE]; // Each one's query, key and decay.

float softplus(float x) {
    float tail = exp(-abs(x));
    return max(x, 0) + (tail < 0.01 ? tail * (1 - tail * (0.5 - tail / 3)) : log(1 + tail));
}

float step_of(int row, int head, int key) {
    int index = KIND == LINEAR_KDA ? head * HEAD_SIZE + key : head;
    float step = KIND == LINEAR_KDA
                     ? load_activation(row_at(a.kda_steps, row, 2 * a.heads * HEAD_SIZE), index)
                     : placed_at(a.places[0], row, head);
    return softplus(step + Floats(a.step_biases).at[index]);
}

float strength_of(int row, int head) {
    return KIND == LINEAR_MAMBA2 ? step_of(row, head, 0)
           : KIND == LINEAR_KDA  ? sigmoid(load_activation(a.kda_betas, row * a.heads + head))
                                 : sigmoid(placed_at(a.places[1], row, head));
}

void share_keys(int row, int head, Floats convolved) {
    int group = a.is_tiled != 0 ? head % a.groups : head / (a.heads / a.groups);
    vec4 own = vec4(0);
    if (THREAD < HEAD_SIZE) {
        own.x = convolved.at[a.channels[0] + group * HEAD_SIZE + THREAD];
        own.y = convolved.at[a.channels[1] + group * HEAD_SIZE + THREAD];
        own.z = exp(Floats(a.rates).at[head] * step_of(row, head, THREAD));
    }
    if (KIND != LINEAR_MAMBA2) {
        own.x *= inversesqrt((workgroup_sum(own.x * own.x) + EPSILON) * HEAD_SIZE);
        own.y *= inversesqrt(workgroup_sum(own.y * own.y) + EPSILON);
    }
    barrier();
    if (THREAD < HEAD_SIZE) {
        keys[THREAD] = own;
    }
    barrier();
}

void main() {
    ShaderTile tile = Tiles(a.tiles).at[GROUP.x];
    if (tile.first_row != tile.sequence_row) {
        return;
    }
    int head = GROUP.y;
    int column = min(THREAD, VALUE_SIZE - 1);
    int first = a.state + head * HEAD_SIZE * VALUE_SIZE + column;
    Floats stored = Floats(pool_item(a.states, tile.state_slot) + 4 * Address(first));
    float state[HEAD_SIZE];
    UNROLLED(i, HEAD_SIZE) {
        state[i] = tile.position > 0 ? stored.at[i * VALUE_SIZE] : 0;
    }
    for (int row = tile.first_row; row < tile.first_row + tile.sequence_rows; row++) {
        Floats convolved = Floats(row_at(a.convolved, row, 4 * a.width));
        float value = convolved.at[a.channels[2] + head * VALUE_SIZE + column];
        float strength = strength_of(row, head);
        share_keys(row, head, convolved);
        vec4 recalled = vec4(0);
        UNROLLED(i, HEAD_SIZE) {
            state[i] *= keys[i].z;
            recalled[i % 4] += KIND != LINEAR_MAMBA2 ? keys[i].y * state[i] : 0;
        }
        float written = strength * (value - dot(recalled, vec4(1)));
        vec4 result = vec4(KIND == LINEAR_MAMBA2 ? Floats(a.skips).at[head] * value : 0, 0, 0, 0);
        UNROLLED(i, HEAD_SIZE) {
            state[i] += keys[i].y * written;
            result[i % 4] += keys[i].x * state[i];
        }
        if (THREAD < VALUE_SIZE) {
            Floats(row_at(a.results, row * a.heads + head, 4 * VALUE_SIZE)).at[column] = dot(result, vec4(1));
        }
    }
    UNROLLED(i, HEAD_SIZE) if (THREAD < VALUE_SIZE) {
        stored.at[i * VALUE_SIZE] = state[i];
    }
}
