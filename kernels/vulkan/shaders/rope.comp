// Gives the heads of a product their norms and RoPE, and stores the keys and values.
//
// Grid: [row][query head, then key head, then value head]
#version 460
#include "common.glsl"
#include "cache.glsl"
#include "head.glsl"

ARGUMENTS(RopeArguments);

const int QUADS = HEAD_SIZE / 4;

vec4 load_head(int index) {
    return THREAD < QUADS ? product_quad(a.product, GROUP.x, index * QUADS + THREAD) : vec4(0);
}

void main() {
    ShaderRow row = Rows(a.rows).at[GROUP.x];
    int query_stride = a.gates != 0 ? 2 : 1;
    int kv_head = GROUP.y - a.query_heads;
    bool is_query = kv_head < 0;
    bool is_value = kv_head >= a.cache.kv_heads;
    int source = is_query ? GROUP.y * query_stride : a.query_heads * query_stride + kv_head;
    vec4 quad = load_head(is_value && a.keys_are_values != 0 ? source - a.cache.kv_heads : source);
    quad = normalize_head(is_query ? a.query_norm : is_value ? a.value_norm : a.key_norm, quad, HEAD_SIZE);
    if (!is_value) {
        quad = turn_halves(a.rope, place_of(row), quad);
    }
    if (THREAD >= QUADS) {
        return;
    }
    if (!is_query) {
        int origin = GROUP.x - row.position;
        store_kv(cache_token(a.cache, row.table, row.tokens, origin, row.position, kv_head), THREAD, quad);
        return;
    }
    if (a.query_growth != 0) {
        quad *= 1 + a.query_growth * log(1.0 + row.position / a.growth_period);
    }
    int place = GROUP.x * a.query_heads + GROUP.y;
    store_activations(row_at(a.queries, place, 2 * HEAD_SIZE), THREAD, quad);
    if (a.gates != 0) {
        store_activations(row_at(a.gates, place, 2 * HEAD_SIZE), THREAD, 1 / (1 + exp(-load_head(source + 1))));
    }
}
