// Gives each row of the residual its token's embedding, or its given row.
//
// Grid: [row]
#version 460
#include "common.glsl"
#include "weights.glsl"

ARGUMENTS(EmbedArguments);

void main() {
    load_codebook();
    int token = Rows(a.rows).at[GROUP.x].token;
    token = token < 0 ? Ints(a.last_tokens).at[-1 - token] : token;
    Floats residual = Floats(row_at(a.residual, GROUP.x, 4 * a.width));
    if (token >= STEP_FIRST_GIVEN && a.pads_given == 0) {
        Floats given = Floats(row_at(a.given, token - STEP_FIRST_GIVEN, 4 * a.width));
        SHARED_OUT(i, a.width) {
            residual.at[i] = given.at[i];
        }
        return;
    }
    token = token < STEP_FIRST_GIVEN ? token : 0;
    Address panel = pool_item(a.panels, token / PANEL);
    float scale = a.scale * scale_and_bias(panel, token % PANEL).x;
    SHARED_OUT(index, divide_up(a.width, SLICE)) {
        Slice slice = load_slice(panel, token % PANEL, index);
        UNROLLED(i, SLICE) {
            int column = index * SLICE + i;
            if (column < a.width) {
                residual.at[IS_REORDERED != 0 ? Ints(a.order).at[column] : column] =
                    scale * slice_pair(slice, i / 2)[i % 2];
            }
        }
    }
}
