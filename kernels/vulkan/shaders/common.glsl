// What every shader begins with: constants, memory, number formats and sums over a workgroup.
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_scalar_block_layout : require
#extension GL_EXT_shader_16bit_storage : require
#extension GL_EXT_shader_explicit_arithmetic_types_int32 : require
#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require
#extension GL_EXT_shader_subgroup_extended_types_int64 : require
#extension GL_KHR_shader_subgroup_arithmetic : require
#extension GL_KHR_shader_subgroup_shuffle : require

#include "arguments.h"

// The host sets them all. The default only keeps every array's size positive.
#define DECLARE_CONSTANT(id, field, name) layout(constant_id = id) const int name = 64;
SPECIALISATIONS(DECLARE_CONSTANT)
layout(local_size_x_id = 0) in;

#define ARGUMENTS(type) layout(push_constant, scalar) uniform Pushed { type a; }
#define ARRAY(name, type, alignment) \
    layout(buffer_reference, scalar, buffer_reference_align = alignment) buffer name { type at[]; }
#define UNROLLED(i, count) [[unroll]] for (int i = 0; i < (count); i++)
// The workgroup's threads take turns.
#define SHARED_OUT(i, count) for (int i = THREAD; i < (count); i += THREADS)
#define THREAD int(gl_LocalInvocationID.x)
#define GROUP ivec3(gl_WorkGroupID)

ARRAY(Shorts, uint16_t, 2);
ARRAY(Ints, int, 4);
ARRAY(Words, uint, 4);
ARRAY(Words2, uvec2, 8);
ARRAY(Words4, uvec4, 16);
ARRAY(Floats, float, 4);
ARRAY(Floats4, vec4, 16);
ARRAY(Addresses, Address, 8);
ARRAY(Rows, ShaderRow, 16);
ARRAY(Tiles, ShaderTile, 16);
ARRAY(ExpertTiles, ExpertTile, 4);

// As format.h, batch.h and layers.h have them.
const int FORMAT_F32 = 0, FORMAT_F16 = 1, FORMAT_BF16 = 2, FORMAT_FP8 = 3;
const int STEP_FIRST_GIVEN = 1 << 24;
const int ACTIVATION_GELU = 1, ACTIVATION_GELU_TANH = 2, ACTIVATION_RELU2 = 3;
const int GLU_GEGLU = 1, GLU_CLAMPED = 2, GLU_GEGLU_ERF = 3;

const float FLOAT_MAX = 3.402823466e38;

int divide_up(int value, int unit) {
    return (value + unit - 1) / unit;
}

// An array may pass 2 GiB, so a row's offset takes 64 bits.
Address row_at(Address rows, int row, int row_bytes) {
    return rows + Address(uint(row)) * uint(row_bytes);
}

Address pool_item(ShaderPool pool, int index) {
    if (pool.buffer_items == 0) {
        return pool.base + Address(uint(index)) * pool.item_bytes;
    }
    return Addresses(pool.base).at[uint(index) / pool.buffer_items] +
           Address(uint(index) % pool.buffer_items) * pool.item_bytes;
}

// One number that all threads want, of an array that may be absent. lavapipe loads such a number
// even in a branch that is not taken, so `any` is then read in its place.
float optional_at(Address floats, int index, float otherwise, Address any) {
    float value = Floats(floats != 0 ? floats + uint(4 * index) : any).at[0];
    return floats != 0 ? value : otherwise;
}

// By its bits, since a driver may assume that no number is NaN.
bool is_nan(float value) {
    return (floatBitsToUint(value) & 0x7FFFFFFFu) > 0x7F800000u;
}

// To nearest and ties to even, which the device's own conversions need not be.
uint round_off(float value, int dropped_bits) {
    uint bits = floatBitsToUint(value);
    uint rounded = bits + (1u << dropped_bits - 1) - 1 + (bits >> dropped_bits & 1);
    return is_nan(value) ? 0x7FC00000u : rounded >> dropped_bits << dropped_bits;
}

vec2 unpack_pair(int format, uint pair) {
    return format == FORMAT_F16 ? unpackHalf2x16(pair)
                                : uintBitsToFloat(uvec2(pair << 16, pair & 0xFFFF0000u));
}

uint pack_pair(int format, vec2 pair) {
    return format == FORMAT_F16
               ? packHalf2x16(uintBitsToFloat(uvec2(round_off(pair.x, 13), round_off(pair.y, 13))))
               : round_off(pair.x, 16) >> 16 | round_off(pair.y, 16);
}

vec4 unpack_quad(int format, uvec2 quad) {
    return vec4(unpack_pair(format, quad.x), unpack_pair(format, quad.y));
}

uvec2 pack_quad(int format, vec4 quad) {
    return uvec2(pack_pair(format, quad.xy), pack_pair(format, quad.zw));
}

// Eight neighbouring numbers. Every width of activations is a whole number of them.
#define Octet mat2x4

Octet unpack_octet(int format, uvec4 octet) {
    return Octet(unpack_quad(format, octet.xy), unpack_quad(format, octet.zw));
}

// The lowest byte of each half of `codes`. FP8 is a float16 whose exponent has one bit fewer.
vec2 unpack_fp8_pair(uint codes) {
    return 256 * unpackHalf2x16((codes & 0x7F007Fu) << 7 | (codes & 0x800080u) << 8);
}

float load_activation(Address row, int index) {
    return unpack_pair(ACTIVATION_FORMAT, uint(Shorts(row).at[index])).x;
}

void store_activation(Address row, int index, float value) {
    Shorts(row).at[index] = uint16_t(pack_pair(ACTIVATION_FORMAT, vec2(value, 0)));
}

vec4 load_activations(Address row, int quad) {
    return unpack_quad(ACTIVATION_FORMAT, Words2(row).at[quad]);
}

void store_activations(Address row, int quad, vec4 values) {
    Words2(row).at[quad] = pack_quad(ACTIVATION_FORMAT, values);
}

float product_at(ShaderProduct product, int row, int column) {
    Floats sums = Floats(row_at(product.sums, row, 4 * product.stride));
    float sum = sums.at[column];
    for (int split = 1; split < product.splits; split++) {
        sum += sums.at[split * product.split_stride + column];
    }
    return sum;
}

vec4 product_quad(ShaderProduct product, int row, int quad) {
    Floats4 sums = Floats4(row_at(product.sums, row, 4 * product.stride));
    vec4 sum = sums.at[quad];
    for (int split = 1; split < product.splits; split++) {
        sum += sums.at[split * (product.split_stride / 4) + quad];
    }
    return sum;
}

// Every thread of the workgroup must call it, and each gets the result.
const int SUBGROUPS = (THREADS + SUBGROUP_SIZE - 1) / SUBGROUP_SIZE;
#define DEFINE_REDUCTION(name, type, parts, in_subgroup, combine) \
    type name(type value) {                                       \
        value = in_subgroup(value);                               \
        if (SUBGROUPS > 1) {                                      \
            barrier();                                            \
            if (subgroupElect()) {                                \
                parts[gl_SubgroupID] = value;                     \
            }                                                     \
            barrier();                                            \
            value = parts[0];                                     \
            for (int i = 1; i < SUBGROUPS; i++) {                 \
                value = combine(value, parts[i]);                 \
            }                                                     \
        }                                                         \
        return value;                                             \
    }
#define ADD(left, right) (left + right)

shared float subgroup_floats[SUBGROUPS];
DEFINE_REDUCTION(workgroup_sum, float, subgroup_floats, subgroupAdd, ADD)
DEFINE_REDUCTION(workgroup_max, float, subgroup_floats, subgroupMax, max)

// What RMSNorm multiplies a row by. Each thread gives the sum of its own numbers' squares.
float inverse_rms(float squares, int width, float epsilon) {
    return inversesqrt(workgroup_sum(squares) / width + epsilon);
}

// Makes what the workgroup's threads have written to device memory visible to one another.
void workgroup_fence() {
    groupMemoryBarrier();
    barrier();
}

float sigmoid(float x) {
    return 1 / (1 + exp(-x));
}

// The built-in one may overflow to NaN.
float safe_tanh(float x) {
    return 2 * sigmoid(2 * x) - 1;
}

// A NaN stays one.
float clip(float value, float low, float high) {
    return is_nan(value) ? value : clamp(value, low, high);
}

// Abramowitz and Stegun's 7.1.26 gives erf within 1.5e-7.
float gelu(float x) {
    float t = 1 / (1 + 0.3275911 * sqrt(0.5) * abs(x));
    float series = 1.421413741 + t * (-1.453152027 + t * 1.061405429);
    float tail = t * (0.254829592 + t * (-0.284496736 + t * series)) * exp(-x * x / 2) / 2;
    return x * (x < 0 ? tail : 1 - tail);
}

float activate(int activation, float x) {
    return activation == ACTIVATION_GELU        ? gelu(x)
           : activation == ACTIVATION_GELU_TANH ? x * sigmoid(1.595769122 * (x + 0.044715 * x * x * x))
           : activation == ACTIVATION_RELU2     ? max(x, 0) * x
                                                : x;
}

float glu(int kind, float gate, float up) {
    if (kind == GLU_CLAMPED) {
        gate = clip(gate, -FLOAT_MAX, 7);
        return gate * sigmoid(1.702 * gate) * (clip(up, -7, 7) + 1);
    }
    return up * (kind == GLU_GEGLU       ? activate(ACTIVATION_GELU_TANH, gate)
                 : kind == GLU_GEGLU_ERF ? gelu(gate)
                                         : gate * sigmoid(gate));
}
