// The paged KV cache. A page is [keys, values][KV head][octet][token][8], so threads that each take
// a token read neighbours. Under MLA it has only the keys.

const int KV_BYTES = KV_FORMAT == FORMAT_F32 ? 4 : KV_FORMAT == FORMAT_FP8 ? 1 : 2;
const int OCTET_STRIDE = BLOCK_SIZE * 8 * KV_BYTES;

// A token's first octet in a head, of which the values' follow all the keys'.
Address block_token(ShaderCache cache, int block, int token, int head) {
    int numbers = (cache.offset + head * HEAD_SIZE) * BLOCK_SIZE + 8 * token;
    return pool_item(cache.pages, cache.first_page + block) + uint(numbers * KV_BYTES);
}

// `origin` is the row that position 0 has, or would have. An encoder has no tables: its tokens lie
// in the pages as their rows do in the batch.
Address cache_token(ShaderCache cache, int table, int tokens, int origin, int position, int head) {
    uint index = IS_ENCODER == 0 ? position : origin + position;
    int block = int(index / BLOCK_SIZE);
    if (IS_ENCODER == 0) {
        block = Ints(cache.tables).at[table + cache.group * divide_up(tokens, BLOCK_SIZE) + block];
    }
    return block_token(cache, block, int(index % BLOCK_SIZE), head);
}

vec4 unpack_fp8_quad(uint codes) {
    vec4 values = vec4(unpack_fp8_pair(codes), unpack_fp8_pair(codes >> 8)).xzyw;
    return mix(values, vec4(uintBitsToFloat(0x7FC00000u)), greaterThan(abs(values), vec4(448)));
}

uint pack_fp8(float value) {
    float size = min(abs(value), 448);
    uint code = size < 1.0 / 64 ? uint(roundEven(size * 512)) : (round_off(size, 20) >> 20) - 120 * 8;
    return is_nan(value) ? 0x7F : code | floatBitsToUint(value) >> 31 << 7;
}

Octet load_kv(Address token, int octet) {
    Address stored = token + uint(octet * OCTET_STRIDE);
    if (KV_FORMAT == FORMAT_F32) {
        return Octet(Floats4(stored).at[0], Floats4(stored).at[1]);
    }
    if (KV_FORMAT == FORMAT_FP8) {
        uvec2 codes = Words2(stored).at[0];
        return Octet(unpack_fp8_quad(codes.x), unpack_fp8_quad(codes.y));
    }
    return unpack_octet(KV_FORMAT, Words4(stored).at[0]);
}

void store_kv(Address token, int quad, vec4 values) {
    Address stored = token + uint(quad / 2 * OCTET_STRIDE);
    if (KV_FORMAT == FORMAT_F32) {
        Floats4(stored).at[quad % 2] = values;
    } else if (KV_FORMAT == FORMAT_FP8) {
        Words(stored).at[quad % 2] = pack_fp8(values.x) | pack_fp8(values.y) << 8 |
                                     pack_fp8(values.z) << 16 | pack_fp8(values.w) << 24;
    } else {
        Words2(stored).at[quad % 2] = pack_quad(KV_FORMAT, values);
    }
}
