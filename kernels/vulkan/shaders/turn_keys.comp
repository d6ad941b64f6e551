// Turns the keys of blocks that have moved, so that they stand at earlier positions. KIND is 1 under
// MLA.
//
// Grid: [move][KV head][token]
#version 460
#include "common.glsl"
#include "cache.glsl"
#include "head.glsl"

ARGUMENTS(MoveArguments);

struct BlockMove {
    int from;
    int to;
    int distance;
};
ARRAY(Moves, BlockMove, 4);

void main() {
    BlockMove move = Moves(a.moves).at[GROUP.x];
    if (move.distance == 0) {
        return;
    }
    Address token = block_token(a.cache, move.to, GROUP.z, GROUP.y);
    vec4 quad = THREAD < HEAD_SIZE / 4 ? load_kv(token, THREAD / 2)[THREAD % 2] : vec4(0);
    ivec3 place = ivec3(-move.distance);
    quad = KIND != 0 ? turn_neighbours(a.rope, place, quad, VALUE_SIZE) : turn_halves(a.rope, place, quad);
    if (THREAD < HEAD_SIZE / 4) {
        store_kv(token, THREAD, quad);
    }
}
