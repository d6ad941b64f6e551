// A BMP file is two headers of little-endian numbers, a palette if its pixels have up to 8 bits,
// and rows that are padded to four bytes, from the bottom up unless its height is negative.
#include <stdlib.h>

#include "config/base/numbers.h"
#include "engine/image/bitmap/formats.h"

// Places in the file.
enum {
    AT_ROWS_OFFSET = 10,
    AT_INFO = 14, // The second header, which begins with its own size.
    AT_WIDTH = 18,
    AT_COMPRESSION = 30,
    AT_MASKS = 54,
};

enum {
    OLDEST_INFO_BYTES = 12, // With sides of 16 bits, and three bytes to a colour.
    PLAIN_INFO_BYTES = 40,
    ALPHA_INFO_BYTES = 56,
    COMPRESSION_NONE = 0,
    COMPRESSION_MASKS = 3,
};

typedef struct {
    Size size;
    bool is_top_down;
    uint32_t bits;                   // A pixel.
    uint32_t masks[STORED_CHANNELS]; // Of a pixel, or of a colour of the palette.
    size_t palette;                  // An offset in the file.
    size_t rows;                     // An offset in the file.
    size_t color_bytes;
    size_t row_bytes;
} BmpLayout;

static Status read_masks(Slice file, size_t info_bytes, BmpLayout *layout, Error *error) {
    uint32_t compression =
        info_bytes >= PLAIN_INFO_BYTES ? number_at(file, AT_COMPRESSION, 4) : COMPRESSION_NONE;
    bool has_masks = compression == COMPRESSION_MASKS && layout->bits > 8;
    if (compression != COMPRESSION_NONE && !has_masks) {
        return error_set(error, STATUS_INVALID, "compressed rows are not supported");
    }
    uint32_t width = layout->bits == 16 ? 5 : 8;
    for (uint32_t i = 0; i < BITMAP_CHANNELS; i++) {
        layout->masks[i] = has_masks ? number_at(file, AT_MASKS + 4 * i, 4)
                                     : ((1u << width) - 1) << width * (BITMAP_CHANNELS - 1 - i);
    }
    if (has_masks && info_bytes >= ALPHA_INFO_BYTES) {
        layout->masks[BITMAP_CHANNELS] = number_at(file, AT_MASKS + 4 * BITMAP_CHANNELS, 4);
    }
    return STATUS_OK;
}

static Status read_layout(Slice file, BmpLayout *layout, Error *error) {
    size_t info_bytes = number_at(file, AT_INFO, 4);
    if (file.length < AT_INFO + MAX(info_bytes, (size_t)OLDEST_INFO_BYTES)) {
        return error_set(error, STATUS_INVALID, BITMAP_CUT_OFF);
    }
    size_t side_bytes = info_bytes == OLDEST_INFO_BYTES ? 2 : 4;
    int32_t width = (int32_t)number_at(file, AT_WIDTH, side_bytes);
    int32_t height = (int32_t)number_at(file, AT_WIDTH + side_bytes, side_bytes);
    uint32_t bits = number_at(file, AT_WIDTH + 2 * side_bytes + 2, 2);
    bool is_depth = bits == 1 || bits == 4 || (bits > 0 && bits <= 32 && bits % 8 == 0);
    if (width <= 0 || height == 0 || height == INT32_MIN || !is_depth) {
        return error_set(error, STATUS_INVALID, "the header is damaged");
    }
    *layout = (BmpLayout){
        .size = {width, abs(height)},
        .is_top_down = height < 0,
        .bits = bits,
        .palette = AT_INFO + info_bytes,
        .rows = number_at(file, AT_ROWS_OFFSET, 4),
        .color_bytes = info_bytes == OLDEST_INFO_BYTES ? 3 : 4,
        .row_bytes = DIVIDE_UP((size_t)width * bits, 32) * 4,
    };
    TRY(read_masks(file, info_bytes, layout, error));
    if (layout->rows > file.length ||
        (file.length - layout->rows) / layout->row_bytes < (size_t)layout->size.height) {
        return error_set(error, STATUS_INVALID, BITMAP_CUT_OFF);
    }
    return STATUS_OK;
}

static uint32_t color_at(Slice file, const BmpLayout *layout, size_t row, size_t x) {
    size_t bit = x * layout->bits;
    uint32_t value = number_at(file, row + bit / 8, DIVIDE_UP(layout->bits, 8));
    if (layout->bits > 8) {
        return value;
    }
    uint32_t index = value >> (8 - layout->bits - bit % 8) & ((1u << layout->bits) - 1);
    return number_at(file, layout->palette + index * layout->color_bytes, 3);
}

Status bitmap_read_bmp(Slice file, BitmapHeader *header, uint8_t *pixels, Error *error) {
    BmpLayout layout = {0};
    TRY(read_layout(file, &layout, error));
    header->size = layout.size;
    for (int32_t y = 0; pixels != NULL && y < layout.size.height; y++) {
        size_t row = layout.is_top_down ? y : layout.size.height - 1 - y;
        for (int32_t x = 0; x < layout.size.width; x++) {
            uint64_t color = color_at(file, &layout, layout.rows + row * layout.row_bytes, x);
            for (int i = 0; i < STORED_CHANNELS; i++) {
                uint32_t mask = layout.masks[i];
                *pixels++ = mask != 0 ? (uint8_t)((color & mask) * UINT8_MAX / mask) : UINT8_MAX;
            }
        }
    }
    return STATUS_OK;
}
