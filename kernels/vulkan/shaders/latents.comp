// MLA: stores each row's key, or parts each query into what its head's map takes and what is shared.
//
// Grid: [row][query head]
#version 460
#include "common.glsl"
#include "cache.glsl"
#include "head.glsl"

ARGUMENTS(LatentArguments);

void main() {
    ShaderRow row = Rows(a.rows).at[GROUP.x];
    int unturned = KIND == LATENTS_KEY ? VALUE_SIZE : a.own_size;
    int size = unturned + HEAD_SIZE - VALUE_SIZE;
    int first = KIND == LATENTS_KEY ? a.product.width - size : GROUP.y * size;
    vec4 quad = THREAD < size / 4 ? product_quad(a.product, GROUP.x, first / 4 + THREAD) : vec4(0);
    if (KIND == LATENTS_KEY) {
        quad = normalize_head(a.norm, quad, VALUE_SIZE);
    }
    quad = turn_neighbours(a.rope, place_of(row), quad, unturned);
    int place = GROUP.x * a.query_heads + GROUP.y;
    if (THREAD >= size / 4) {
        return;
    } else if (KIND == LATENTS_KEY) {
        store_kv(cache_token(a.cache, row.table, row.tokens, 0, row.position, 0), THREAD, quad);
    } else if (THREAD < unturned / 4) {
        store_activations(row_at(a.own_parts, place, 2 * unturned), THREAD, quad);
    } else {
        store_activations(row_at(a.queries, place, 2 * HEAD_SIZE), THREAD + (VALUE_SIZE - unturned) / 4, quad);
    }
}
