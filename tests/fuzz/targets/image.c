// Input: an image's file, its EXIF or its data URL, each tried as all three. Its last byte picks
// the processor.
#include <stdlib.h>

#include "engine/image/bitmap/formats.h"
#include "engine/image/processor.h"
#include "server/chat/images.h"
#include "tests/fuzz/exercise.h"
#include "tests/fuzz/input.h"

enum {
    MOST_PIXELS = 1 << 18
};

static void cut_into_tiles(Image *image) {
    for (int32_t i = 0; image_rows(image) == NULL; i++) {
        ImageTile tile = image_next_tile(image);
        size_t last =
            (tile.size.height - 1) * tile.stride + (size_t)tile.size.width * BITMAP_CHANNELS - 1;
        INVARIANT(i < image_row_count(image) && size_area(tile.size) > 0);
        *image_finish_tile(image) = ((const volatile uint8_t *)tile.pixels)[last];
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    Slice input = {(const char *)data, size};
    const Processor *processor = exercise_fixed_processor(input_take_last(&input));
    int orientation = exif_orientation(input);
    INVARIANT(orientation >= 0 && orientation <= 8);

    Bytes file = {0};
    Error error = {0};
    if (images_read_url(input, &file, &error) != STATUS_OK) {
        bytes_append(&file, input.data, input.length);
    }
    Image *image = NULL;
    if (image_open(processor, file, &image, &error) == STATUS_OK &&
        image_pixel_count(image) <= MOST_PIXELS && image_decode(image, &error) == STATUS_OK) {
        cut_into_tiles(image);
    }
    image_release(image);
    return 0;
}
