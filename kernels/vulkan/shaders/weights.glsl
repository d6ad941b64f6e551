// Reads weights, which weights.c has put in one form for every format:
//
//   weight = the output's scale * (step * level(code) - min)
//
// A panel has PANEL outputs. It begins with each one's scale and bias, in float32. Then each slice
// of SLICE inputs has, with the outputs side by side so that neighbouring threads read neighbours:
//
//   the codes' LOW_BITS    [quad][output] of four words, or [output] of two
//   their HIGH_BITS        [output][word]
//   the factors, float16   [output]: each of its SLICE_GROUPS' steps, then any mins
//
// The codes of inputs 2i and 2i + 1 are at the same place in the two halves of a word, so one shift
// and one mask give both. Plain weights are codes of 16 bits, with no factors.

layout(buffer_reference, scalar, buffer_reference_align = 16) restrict readonly buffer Codes {
    uvec4 at[];
};

const int FACTORS = SLICE_GROUPS * (1 + HAS_MINS);
const int SLICE_BYTES = PANEL * (4 * (LOW_BITS + HIGH_BITS) + 2 * FACTORS);

struct Slice {
    uvec4 low[4];
    uvec2 high;
    uvec2 factors;
};

shared float codebook[16];

// Every thread calls it first.
void load_codebook() {
    if (LEVELS == LEVELS_CODEBOOK) {
        SHARED_OUT(code, 16) {
            int word = ivec4(CODEBOOK_0, CODEBOOK_1, CODEBOOK_2, CODEBOOK_3)[code / 4];
            codebook[code] = bitfieldExtract(word, code % 4 * 8, 8);
        }
        barrier();
    }
}

vec2 scale_and_bias(Address panel, int column) {
    return uintBitsToFloat(Words2(panel).at[column]);
}

// One output's `count` words, which are none, one or two.
uvec2 load_words(Address words, int column, int count) {
    return count == 2 ? Words2(words).at[column] : uvec2(count == 1 ? Words(words).at[column] : 0, 0);
}

Slice load_slice(Address panel, int column, int index) {
    Address low = panel + uint(PANEL_HEAD + index * SLICE_BYTES);
    Address factors = low + PANEL * 4 * (LOW_BITS + HIGH_BITS);
    Slice slice;
    UNROLLED(quad, LOW_BITS / 4) {
        slice.low[quad] = Codes(low).at[quad * PANEL + column];
    }
    if (LOW_BITS == 2) {
        slice.low[0] = uvec4(load_words(low, column, 2), 0, 0);
    }
    slice.high = load_words(low + PANEL * 4 * LOW_BITS, column, HIGH_BITS);
    slice.factors = FACTORS == 1 ? uvec2(uint(Shorts(factors).at[column]), 0)
                                 : load_words(factors, column, FACTORS / 2);
    return slice;
}

float slice_factor(Slice slice, int index) {
    return unpackHalf2x16(slice.factors[index / 2])[index % 2];
}

// The weights of inputs 2 * pair and the next, without the output's scale.
vec2 slice_pair(Slice slice, int pair) {
    int low = pair * LOW_BITS;
    int high = pair * HIGH_BITS;
    uint word = slice.low[low / 64][low / 16 % 4];
    if (LEVELS == LEVELS_PLAIN) {
        return unpack_pair(ACTIVATION_FORMAT, word);
    }
    uint codes = word >> low % 16 & ((1u << LOW_BITS) - 1) * 0x10001u;
    codes |= (slice.high[high / 16] >> high % 16 & ((1u << HIGH_BITS) - 1) * 0x10001u) << LOW_BITS;
    int group = pair * SLICE_GROUPS / (SLICE / 2);
    float step = slice_factor(slice, group);
    if (LEVELS == LEVELS_FP8) {
        return step * unpack_fp8_pair(codes);
    }
    if (LEVELS == LEVELS_CODEBOOK) {
        return step * vec2(codebook[codes & 0xFFFF], codebook[codes >> 16]);
    }
    // A code in the fraction of a float16 1024 is that much more, which saves a slow conversion.
    float least = HAS_MINS != 0 ? slice_factor(slice, SLICE_GROUPS + group) : 0;
    return step * unpackHalf2x16(codes | 0x64006400u) - (step * (1024 + ZERO_CODE) + least);
}

Octet slice_octet(Slice slice, int octet) {
    return Octet(slice_pair(slice, 4 * octet), slice_pair(slice, 4 * octet + 1),
                 slice_pair(slice, 4 * octet + 2), slice_pair(slice, 4 * octet + 3));
}
