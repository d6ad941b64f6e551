// Sorts the choices by expert, and cuts each expert's into tiles. Their order within it is chance,
// on which no product depends.
//
// Grid: one workgroup
#version 460
#include "common.glsl"

ARGUMENTS(SortArguments);

shared int loads[MOST_MEMBERS];
shared int next[MOST_MEMBERS];

void main() {
    ExpertTiles tiles = ExpertTiles(a.tiles);
    SHARED_OUT(member, a.member_count) {
        loads[member] = 0;
    }
    SHARED_OUT(tile, a.tile_count) {
        tiles.at[tile].count = 0;
    }
    workgroup_fence();
    SHARED_OUT(choice, a.choices) {
        atomicAdd(loads[Ints(a.members).at[choice]], 1);
    }
    barrier();
    SHARED_OUT(member, a.member_count) {
        int first = 0;
        int tile = 0;
        for (int earlier = 0; earlier < member; earlier++) {
            first += loads[earlier];
            tile += divide_up(loads[earlier], a.tile_rows);
        }
        next[member] = first;
        for (int done = 0; done < loads[member]; done += a.tile_rows) {
            tiles.at[tile++] = ExpertTile(member, first + done, min(loads[member] - done, a.tile_rows));
        }
    }
    barrier();
    SHARED_OUT(choice, a.choices) {
        Ints(a.sorted).at[atomicAdd(next[Ints(a.members).at[choice]], 1)] = choice;
    }
}
