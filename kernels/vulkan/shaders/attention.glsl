// What the attention shaders share.
#include "cache.glsl"

ARGUMENTS(AttentionArguments);

const float NO_SCORE = -1e30; // Finite, so that it can be subtracted from itself.
const int PARTIAL_QUADS = VALUE_SIZE / 4 + 1;

// The first position that a tile's row sees, and the first after those. Neither ever falls from one
// row to the next.
ivec2 visible(ShaderTile tile, int index) {
    int position = tile.position + index;
    int end = a.sight == SEES_ALL ? tile.tokens : position + 1;
    int begin = a.window > 0 ? max(end - a.window, 0) : 0;
    end += a.sight == SEES_AHEAD ? Rows(a.rows).at[tile.first_row + index].ahead : 0;
    return ivec2(begin, a.sight == SEES_AROUND ? min(position + a.window, tile.tokens) : end);
}

Address find_key(ShaderTile tile, int position, int query_head) {
    return cache_token(a.cache, tile.table, tile.tokens, tile.first_row - tile.position, position,
                       query_head / (a.query_heads / a.cache.kv_heads));
}

Address value_of(Address key) {
    return key + uint(a.is_latent != 0 ? 0 : a.cache.kv_heads * HEAD_SIZE * BLOCK_SIZE * KV_BYTES);
}

Address query_at(int row, int head) {
    return row_at(a.queries, row * a.query_heads + head, 2 * HEAD_SIZE);
}

Floats4 partial_at(int tile, int head, int split) {
    int index = (tile * a.query_heads + head) * a.splits + split;
    return Floats4(row_at(a.partials, index, 16 * PARTIAL_QUADS));
}

void store_result(int row, int head, int quad, vec4 result) {
    int place = row * a.query_heads + head;
    if (a.gates != 0) {
        result *= load_activations(row_at(a.gates, place, 2 * VALUE_SIZE), quad);
    }
    store_activations(row_at(a.target, place, 2 * VALUE_SIZE), quad, result);
}
