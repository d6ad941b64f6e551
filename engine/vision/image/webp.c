// A WebP file is one chunk that holds "WEBP" and more chunks. Each is a name of four letters, a
// little-endian 32-bit length, and that many bytes, padded to an even number.
#include <endian.h>
#include <string.h>
#include <webp/decode.h>

#include "engine/vision/image/formats.h"

enum {
    NAME_BYTES = 4,
    CHUNK_HEADER_BYTES = 8,
};

// The contents of the chunk at `offset`. Their data is NULL unless all of them are there.
static Slice chunk_at(Slice file, size_t offset) {
    uint32_t length = 0;
    size_t start = offset + CHUNK_HEADER_BYTES;
    if (start > file.length) {
        return (Slice){0};
    }
    memcpy(&length, file.data + offset + NAME_BYTES, sizeof length);
    length = le32toh(length);
    return length <= file.length - start ? (Slice){file.data + start, length} : (Slice){0};
}

static int find_orientation(Slice chunks) {
    size_t offset = NAME_BYTES;
    for (Slice chunk; (chunk = chunk_at(chunks, offset)).data != NULL;) {
        if (memcmp(chunks.data + offset, "EXIF", NAME_BYTES) == 0) {
            return exif_orientation(chunk);
        }
        offset += CHUNK_HEADER_BYTES + chunk.length + chunk.length % 2;
    }
    return 0;
}

Status image_read_webp(Slice file, ImageHeader *header, uint8_t *pixels, Error *error) {
    const uint8_t *data = (const uint8_t *)file.data;
    Slice chunks = chunk_at(file, 0);
    WebPBitstreamFeatures features;
    if (chunks.data == NULL) {
        return error_set(error, STATUS_INVALID, IMAGE_CUT_OFF);
    }
    if (WebPGetFeatures(data, file.length, &features) != VP8_STATUS_OK) {
        return error_set(error, STATUS_INVALID, "the header is damaged");
    }
    if (features.has_animation) {
        return error_set(error, STATUS_INVALID, "an animation is not supported");
    }
    *header = (ImageHeader){{features.width, features.height}, find_orientation(chunks)};
    size_t bytes = (size_t)size_area(header->size) * IMAGE_CHANNELS;
    if (pixels != NULL && WebPDecodeRGBInto(data, file.length, pixels, bytes,
                                            features.width * IMAGE_CHANNELS) == NULL) {
        return error_set(error, STATUS_INVALID, "the pixels are damaged");
    }
    return STATUS_OK;
}
