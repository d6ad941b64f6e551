// A head's norm and RoPE, for a workgroup in which each thread has one quad of it, or none.

shared vec4 head_quads[THREADS];

// Over its first `size` numbers.
vec4 normalize_head(ShaderNorm norm, vec4 quad, int size) {
    if (norm.weight == 0) {
        return quad;
    }
    bool takes_part = THREAD < size / 4;
    float factor = inverse_rms(takes_part ? dot(quad, quad) : 0, size, norm.epsilon);
    return takes_part ? quad * factor * Floats4(norm.weight).at[THREAD] : quad;
}

// The built-in functions hold only within half a turn of 0. So this multiplies the angle's bits by
// 2 ** 64 / 2 pi, and lets the whole turns overflow.
vec2 cosine_and_sine(float angle) {
    uint bits = floatBitsToUint(abs(angle));
    int shift = 150 - int(bits >> 23);
    uint64_t unit = shift >= 0 ? 0x28BE60DB9391054AUL >> min(shift, 63) : 0x28BE60DB9391054AUL << -shift;
    float reduced = int(uint((bits & 0x7FFFFF | 0x800000) * unit >> 32)) * (6.283185307 / 4294967296.0);
    return vec2(cos(reduced), angle < 0 ? -sin(reduced) : sin(reduced));
}

vec2 rope_turn(ShaderRope rope, ivec3 place, int pair) {
    uint64_t bit = pair < 64 ? 1UL << pair : 0;
    int position = (rope.row_pairs & bit) != 0 ? place.y : (rope.column_pairs & bit) != 0 ? place.z : place.x;
    return rope.scale * cosine_and_sine(position * Floats(rope.frequencies).at[pair]);
}

// Dimension i pairs with i + rope.pairs.
vec4 turn_halves(ShaderRope rope, ivec3 place, vec4 quad) {
    int half_quads = rope.pairs / 4;
    barrier();
    head_quads[THREAD] = quad;
    barrier();
    if (THREAD < 2 * half_quads) {
        bool is_first = THREAD < half_quads;
        vec4 other = is_first ? -head_quads[THREAD + half_quads] : head_quads[THREAD - half_quads];
        UNROLLED(i, 4) {
            vec2 turn = rope_turn(rope, place, 4 * (is_first ? THREAD : THREAD - half_quads) + i);
            quad[i] = quad[i] * turn.x + other[i] * turn.y;
        }
    }
    return quad;
}

// Neighbours pair, from the head's number `first` on.
vec4 turn_neighbours(ShaderRope rope, ivec3 place, vec4 quad, int first) {
    int pair = 2 * THREAD - first / 2;
    if (pair < 0 || pair >= rope.pairs) {
        return quad;
    }
    vec4 turns = vec4(rope_turn(rope, place, pair), rope_turn(rope, place, pair + 1));
    return quad * turns.xxzz + vec4(-quad.y, quad.x, -quad.w, quad.z) * turns.yyww;
}

ivec3 place_of(ShaderRow row) {
    return ivec3(row.place[0], row.place[1], row.place[2]);
}
