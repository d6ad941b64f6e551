#include "kernels/quant/format.h"

#include <math.h>
#include <string.h>

#include "config/base/status.h"
#include "kernels/quant/block.h"

static uint32_t bits_of(float value) {
    uint32_t bits = 0;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static float float_of(uint32_t bits) {
    float value = 0;
    memcpy(&value, &bits, sizeof value);
    return value;
}

// Drops the low `count` bits, to nearest and ties to even.
static uint32_t round_off(uint32_t bits, int count) {
    uint32_t odd = (bits >> count) & 1;
    return (bits + (1u << (count - 1)) - 1 + odd) >> count;
}

static uint16_t pack_bf16(float value) {
    return isnan(value) ? 0x7FC0 : (uint16_t)round_off(bits_of(value), 16);
}

// float16 has 13 fewer bits of fraction than float32, and an exponent whose bias is 112 less.
static uint16_t pack_f16(float value) {
    uint32_t sign = signbit(value) ? 0x8000 : 0;
    float size = fabsf(value);
    if (isnan(value)) {
        return 0x7E00;
    }
    if (size >= 0x1p16f) {
        return (uint16_t)(sign | 0x7C00);
    }
    if (size < 0x1p-14f) {
        return (uint16_t)(sign | (uint32_t)rintf(size * 0x1p24f));
    }
    return (uint16_t)(sign | round_off(bits_of(size) - (112u << 23), 13));
}

static float unpack_f16(uint16_t bits) {
    uint32_t sign = (uint32_t)(bits & 0x8000) << 16;
    uint32_t size = bits & 0x7FFF;
    if (size >= 0x7C00) {
        return float_of(sign | 0x7F800000 | size << 13);
    }
    if (size < 0x0400) {
        return float_of(sign | bits_of((float)size * 0x1p-24f));
    }
    return float_of(sign | ((size << 13) + (112u << 23)));
}

// FP8 has 20 fewer bits of fraction than float32, and an exponent whose bias is 120 less.
static uint8_t pack_fp8(float value) {
    uint32_t sign = signbit(value) ? 0x80 : 0;
    float size = fabsf(value);
    if (isnan(value)) {
        return 0x7F;
    }
    if (size >= FORMAT_FP8_MAX) {
        return (uint8_t)(sign | 0x7E);
    }
    if (size < 0x1p-6f) {
        return (uint8_t)(sign | (uint32_t)rintf(size * 0x1p9f));
    }
    return (uint8_t)(sign | round_off(bits_of(size) - (120u << 23), 20));
}

static float unpack_fp8(uint8_t bits) {
    uint32_t sign = (uint32_t)(bits & 0x80) << 24;
    uint32_t size = bits & 0x7F;
    if (size == 0x7F) {
        return NAN;
    }
    if (size < 0x08) {
        return float_of(sign | bits_of((float)size * 0x1p-9f));
    }
    return float_of(sign | ((size << 20) + (120u << 23)));
}

const char *format_name(Format format) {
    static const char *const names[] = {
        [FORMAT_F32] = "float32",
        [FORMAT_F16] = "float16",
        [FORMAT_BF16] = "bfloat16",
        [FORMAT_FP8] = "fp8",
    };
    return format_is_quantized(format) ? block_layout(format)->name : names[format];
}

bool format_is_quantized(Format format) {
    return format > FORMAT_FP8;
}

int32_t format_block_size(Format format) {
    return format_is_quantized(format) ? block_layout(format)->size : 1;
}

size_t format_bytes(Format format, size_t count) {
    if (format_is_quantized(format)) {
        const BlockLayout *layout = block_layout(format);
        INVARIANT(count % layout->size == 0);
        return count / layout->size * layout->bytes;
    }
    static const size_t sizes[] = {
        [FORMAT_F32] = 4, [FORMAT_F16] = 2, [FORMAT_BF16] = 2, [FORMAT_FP8] = 1};
    return count * sizes[format];
}

static void unpack_blocks(const BlockLayout *layout, const char *packed, size_t count,
                          float *values) {
    INVARIANT(count % layout->size == 0);
    for (size_t i = 0; i < count / layout->size; i++) {
        Block block;
        block_decode(layout, packed + i * layout->bytes, &block);
        block_dequantize(layout, &block, values + i * layout->size);
    }
}

void format_unpack(Format format, const void *packed, size_t count, float *values) {
    if (format_is_quantized(format)) {
        unpack_blocks(block_layout(format), packed, count, values);
        return;
    }
    if (format == FORMAT_F32) {
        memcpy(values, packed, count * sizeof(float));
        return;
    }
    if (format == FORMAT_FP8) {
        for (size_t i = 0; i < count; i++) {
            values[i] = unpack_fp8(((const uint8_t *)packed)[i]);
        }
        return;
    }
    for (size_t i = 0; i < count; i++) {
        uint16_t bits = 0;
        memcpy(&bits, (const char *)packed + i * sizeof bits, sizeof bits);
        values[i] = format == FORMAT_F16 ? unpack_f16(bits) : float_of((uint32_t)bits << 16);
    }
}

static void pack_blocks(const BlockLayout *layout, const float *values, size_t count,
                        char *packed) {
    INVARIANT(count % layout->size == 0);
    for (size_t i = 0; i < count / layout->size; i++) {
        Block block;
        block_quantize(layout, values + i * layout->size, &block);
        block_encode(layout, &block, packed + i * layout->bytes);
    }
}

void format_pack(Format format, const float *values, size_t count, void *packed) {
    if (format_is_quantized(format)) {
        pack_blocks(block_layout(format), values, count, packed);
        return;
    }
    if (format == FORMAT_F32) {
        memcpy(packed, values, count * sizeof(float));
        return;
    }
    if (format == FORMAT_FP8) {
        for (size_t i = 0; i < count; i++) {
            ((uint8_t *)packed)[i] = pack_fp8(values[i]);
        }
        return;
    }
    for (size_t i = 0; i < count; i++) {
        uint16_t bits = format == FORMAT_F16 ? pack_f16(values[i]) : pack_bf16(values[i]);
        memcpy((char *)packed + i * sizeof bits, &bits, sizeof bits);
    }
}
