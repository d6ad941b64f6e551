#include "kernels/quant/block.h"

#include "config/base/status.h"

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

float block_read_scale(ScaleKind kind, const void *stored) {
    if (kind != SCALE_HALF) {
        return block_wide_scale(kind, stored);
    }
    float scale = 0;
    format_unpack(FORMAT_F16, stored, 1, &scale);
    return scale;
}

void block_write_scale(ScaleKind kind, float scale, void *stored) {
    if (kind == SCALE_POWER) {
        *(uint8_t *)stored = (uint8_t)(ilogbf(scale) + 128);
    } else {
        format_pack(kind == SCALE_HALF ? FORMAT_F16 : FORMAT_F32, &scale, 1, stored);
    }
}

static void unfold_points(const BlockLayout *layout, const uint8_t *packed, uint8_t *codes) {
    const Lattice *lattice = &layout->lattice;
    for (int first = 0; first < layout->size; first += lattice->point_size) {
        lattice_point(lattice, lattice_index(lattice, packed, first), codes + first);
        int signs = lattice_signs(lattice, packed, first);
        for (int i = first; i < first + lattice->point_size; i++) {
            codes[i] |= (signs >> i % 8 & 1) << layout->codes.low.width;
        }
    }
}

void block_decode(const BlockLayout *layout, const void *packed, Block *block) {
    const char *scales = (const char *)packed + layout->scale_offset;
    block->scale = block_read_scale(layout->scale_kind, scales);
    block->min_scale = layout->has_mins ? block_read_scale(SCALE_HALF, scales + 2) : 0;
    block->zero_point = (int8_t)block_zero_point(layout, packed);
    for (int group = 0; group < block_groups(layout); group++) {
        block->sub_scales[group] = (int8_t)block_sub_scale(layout, packed, group);
        block->sub_mins[group] = (int8_t)block_sub_min(layout, packed, group);
    }
    if (block_has_lattice(layout)) {
        block->scale *= layout->lattice.unit;
        unfold_points(layout, packed, block->codes);
        return;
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
    INVARIANT(!block_has_lattice(layout));
    memset(packed, 0, layout->bytes);
    char *scales = (char *)packed + layout->scale_offset;
    block_write_scale(layout->scale_kind, block->scale, scales);
    if (layout->has_mins) {
        block_write_scale(SCALE_HALF, block->min_scale, scales + 2);
    }
    if (layout->zero_point_offset > 0) {
        ((int8_t *)packed)[layout->zero_point_offset] = block->zero_point;
    }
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
    if (layout->has_level_sums) {
        write_level_sums(layout, block, packed);
    }
}

void block_dequantize(const BlockLayout *layout, const Block *block, float *weights) {
    for (int group = 0; group < block_groups(layout); group++) {
        float sub_scale = block->sub_scales[group];
        if (layout->has_fp8_subs) {
            format_unpack(FORMAT_FP8, &block->sub_scales[group], 1, &sub_scale);
        }
        float step = block->scale * sub_scale;
        float min = block->min_scale * (float)block->sub_mins[group];
        for (int i = group * layout->group_size; i < (group + 1) * layout->group_size; i++) {
            int level = block_level(layout, block->codes[i]) - block->zero_point;
            weights[i] = step * (float)level - min;
        }
    }
}
