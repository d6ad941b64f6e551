#include "kernels/quant/block.h"

// Codes move sixteen at a time, a byte each, since loading a model decodes every one. They lie in
// wide lanes because not every processor can shift bytes.
typedef uint64_t Sixteen __attribute__((vector_size(16)));

static uint64_t in_each_byte(uint8_t byte) {
    return byte * UINT64_C(0x0101010101010101);
}

// Numbers `first` and on. Such a field has runs of at least 16, or is a plain string of bits.
static inline Sixteen read_sixteen(const BitField *field, const uint8_t *packed, int first) {
    Sixteen bytes = {0};
    if (field->width == 0) {
        return bytes;
    }
    unsigned position = bit_field_position(*field, first);
    const uint8_t *start = packed + position / 8;
    if (field->run == 1) {
        // Byte i keeps bit i, which the sum then carries to its top.
        bytes = (Sixteen){in_each_byte(start[0]), in_each_byte(start[1])} & 0x8040201008040201;
        return (bytes + in_each_byte(0x7F)) >> 7 & in_each_byte(1);
    }
    memcpy(&bytes, start, sizeof bytes);
    return field->width == 8 ? bytes ^ in_each_byte(0x80)
                             : bytes >> position % 8 & in_each_byte((1 << field->width) - 1);
}

void block_decode(const BlockLayout *layout, const void *packed, Block *block) {
    float scales[2] = {0};
    const char *stored = (const char *)packed + layout->scale_offset;
    Format scale_format = layout->has_wide_scale ? FORMAT_F32 : FORMAT_F16;
    format_unpack(scale_format, stored, 1 + layout->has_mins, scales);
    block->scale = scales[0];
    block->min_scale = scales[1];
    for (int group = 0; group < block_groups(layout); group++) {
        block->sub_scales[group] = (int8_t)block_sub_scale(layout, packed, group);
        block->sub_mins[group] = (int8_t)block_sub_min(layout, packed, group);
    }
    const BitArray *array = &layout->codes;
    for (int first = 0; first < layout->size; first += sizeof(Sixteen)) {
        Sixteen codes = read_sixteen(&array->low, packed, first) |
                        read_sixteen(&array->high, packed, first) << array->low.width;
        memcpy(block->codes + first, &codes, sizeof codes);
    }
}

static void bit_field_write(BitField field, uint8_t *packed, int index, int bits) {
    if (field.width > 0) {
        int position = bit_field_position(field, index);
        bits = field.width == 8 ? bits ^ 0x80 : bits & ((1 << field.width) - 1);
        packed[position / 8] |= (uint8_t)(bits << position % 8);
    }
}

static void bit_array_write(const BitArray *array, uint8_t *packed, int index, int bits) {
    bit_field_write(array->low, packed, index, bits);
    bit_field_write(array->high, packed, index, bits >> array->low.width);
}

static void write_level_sums(const BlockLayout *layout, const Block *block, char *packed) {
    int16_t sums[BLOCK_MAX_SIZE / 16] = {0};
    for (int i = 0; i < layout->size; i++) {
        sums[i / 16] += block_level(layout, block->codes[i]);
    }
    memcpy(packed + layout->bytes - sizeof sums, sums, sizeof sums);
}

void block_encode(const BlockLayout *layout, const Block *block, void *packed) {
    memset(packed, 0, layout->bytes);
    float scales[] = {block->scale, block->min_scale};
    Format scale_format = layout->has_wide_scale ? FORMAT_F32 : FORMAT_F16;
    format_pack(scale_format, scales, 1 + layout->has_mins, (char *)packed + layout->scale_offset);
    int groups = block_groups(layout);
    for (int group = 0; group < groups; group++) {
        bit_array_write(&layout->subs, packed, group, block->sub_scales[group] + layout->subs.zero);
        if (layout->has_mins) {
            bit_array_write(&layout->subs, packed, groups + group, block->sub_mins[group]);
        }
    }
    for (int i = 0; i < layout->size; i++) {
        bit_array_write(&layout->codes, packed, i, block->codes[i]);
    }
    if (layout->has_wide_scale) {
        write_level_sums(layout, block, packed);
    }
}

void block_dequantize(const BlockLayout *layout, const Block *block, float *weights) {
    for (int group = 0; group < block_groups(layout); group++) {
        float scale = block->scale * (float)block->sub_scales[group];
        float min = block->min_scale * (float)block->sub_mins[group];
        for (int i = group * layout->group_size; i < (group + 1) * layout->group_size; i++) {
            weights[i] = scale * (float)block_level(layout, block->codes[i]) - min;
        }
    }
}
