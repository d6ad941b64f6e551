// What gemv.comp and gemm.comp share: a tile's rows, their inputs, and what becomes of their sums.
#include "weights.glsl"

ARGUMENTS(GemmArguments);

ExpertTile find_tile(int index) {
    if (ROUTING == ROUTING_EXPERTS) {
        return TILE_ROWS > 1 ? ExpertTiles(a.tiles).at[index]
                             : ExpertTile(Ints(a.tiles).at[index], index, 1);
    }
    int first = index * TILE_ROWS;
    return ExpertTile(ROUTING == ROUTING_HEADS ? GROUP.z : 0, first,
                      min(a.row_count - first, TILE_ROWS));
}

int target_row(ExpertTile tile, int index) {
    int row = tile.first + index;
    return ROUTING == ROUTING_EXPERTS && TILE_ROWS > 1 ? Ints(a.rows).at[row] : row;
}

// A row past the tile's last repeats that, so that no load needs a check.
Address source_row(ExpertTile tile, int index) {
    int row = target_row(tile, min(index, tile.count - 1));
    row = ROUTING == ROUTING_SAMPLES   ? Ints(a.rows).at[row]
          : ROUTING == ROUTING_EXPERTS ? row / a.row_choices
                                       : row;
    return row_at(a.source, row, 2 * a.source_stride) +
           uint(ROUTING == ROUTING_HEADS ? 2 * tile.member * a.inputs : 0);
}

// Likewise for a panel past the last.
Address find_panel(ExpertTile tile, int index) {
    int panels = divide_up(a.outputs, PANEL);
    return pool_item(a.panels, tile.member * panels + min(index, panels - 1));
}

// In the weights' order, and zeros past the last.
uvec4 load_inputs(ExpertTile tile, Address row, int octet) {
    uvec4 inputs = uvec4(0);
    if (8 * octet < a.inputs && IS_REORDERED == 0) {
        inputs = Codes(row).at[octet];
    } else if (8 * octet < a.inputs) {
        Ints order = Ints(row_at(a.order, tile.member, 4 * a.inputs));
        UNROLLED(i, 8) {
            inputs[i / 2] |= uint(Shorts(row).at[order.at[8 * octet + i]]) << i % 2 * 16;
        }
    }
    return inputs;
}

// `value` has its scale and its bias.
void finish(ExpertTile tile, int index, int column, int split, float value) {
    int row = target_row(tile, index);
    column += a.first_output + (ROUTING == ROUTING_HEADS ? tile.member * a.target_head_stride : 0);
    if (KIND != FINISH_FLOATS) {
        store_activation(row_at(a.target, row, 2 * a.target_stride), column,
                         KIND == FINISH_ACTIVATION ? activate(FUNCTION, value) : value);
        return;
    }
    if (ROUTING == ROUTING_SAMPLES) {
        value = a.cap != 0 ? a.cap * safe_tanh(a.scale * value / a.cap) : a.scale * value;
    }
    Floats(row_at(a.target, row, 4 * a.target_stride)).at[split * a.split_stride + column] = value;
}
