// EXIF is a TIFF file: "II" or "MM" for its byte order, 42, and the offset of a directory. That is
// a 16-bit count of entries, each with a 16-bit tag and type, and a 32-bit count and value.
#include <byteswap.h>

#include "engine/image/bitmap/formats.h"

enum {
    ENTRY_BYTES = 12,
    ORIENTATION_TAG = 0x112,
    TYPE_32_BITS = 4,
    LAST_ORIENTATION = 8,
};

static size_t tiff_number(Slice tiff, size_t offset, size_t bytes) {
    uint32_t number = number_at(tiff, offset, bytes);
    return number == 0 || tiff.data[0] == 'I' ? number : bswap_32(number) >> 8 * (4 - bytes);
}

int exif_orientation(Slice exif) {
    static const char prefix[] = "Exif\0";
    size_t skipped = slice_starts_with(exif, (Slice){prefix, sizeof prefix}) ? sizeof prefix : 0;
    Slice tiff = {exif.data + skipped, exif.length - skipped};
    if (tiff_number(tiff, 2, 2) != 42) {
        return 0;
    }
    size_t directory = tiff_number(tiff, 4, 4);
    size_t count = tiff_number(tiff, directory, 2);
    for (size_t entry = directory + 2; count > 0 && entry < tiff.length; entry += ENTRY_BYTES) {
        if (tiff_number(tiff, entry, 2) == ORIENTATION_TAG) {
            size_t bytes = tiff_number(tiff, entry + 2, 2) == TYPE_32_BITS ? 4 : 2;
            size_t orientation = tiff_number(tiff, entry + 8, bytes);
            return orientation <= LAST_ORIENTATION ? (int)orientation : 0;
        }
        count--;
    }
    return 0;
}
