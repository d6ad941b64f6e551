// Decodes and tiles images for the tests. Each line of standard input is a JSON request:
//
//     {"url": "data:..."}                                   the image, as one tile
//     {"url": "data:...", "config": {...}, "settings": {...}}   that processor's tiles
//
// The reply is a line, {"error": "..."} or {"text": "...", "sizes": [[width, height], ...]}, and
// then the pixels of each tile.
#include <stdio.h>
#include <stdlib.h>

#include "engine/image/description.h"
#include "engine/image/processor.h"
#include "engine/models/registry.h"
#include "server/base/body.h"
#include "server/chat/images.h"

typedef struct {
    Bytes text;
    json_t *sizes;
    Bytes pixels;
} Answer;

static void add_tile(ImageTile tile, Answer *answer) {
    json_array_append_new(answer->sizes, json_pack("[ii]", tile.size.width, tile.size.height));
    for (int32_t y = 0; y < tile.size.height; y++) {
        bytes_append(&answer->pixels, tile.pixels + y * tile.stride,
                     (size_t)tile.size.width * BITMAP_CHANNELS);
    }
}

static Status decode(Slice file, Answer *answer, Error *error) {
    Bitmap bitmap;
    TRY(bitmap_measure(file, &bitmap.size, error));
    TRY(bitmap_decode(file, &bitmap, error));
    add_tile((ImageTile){bitmap.pixels, (size_t)bitmap.size.width * BITMAP_CHANNELS, bitmap.size},
             answer);
    free(bitmap.pixels);
    return STATUS_OK;
}

static Status cut(const json_t *request, Slice file, Answer *answer, Error *error) {
    const json_t *config = field_get(request, "config");
    EncoderDescription description;
    TRY(description_read_folder(description_find(FAMILIES, config), config,
                                field_get(request, "settings"), 1, &description, error));
    Bytes copy = {0};
    bytes_append(&copy, file.data, file.length);
    Image *image = NULL;
    TRY(image_open(&description.processor, copy, &image, error));
    image_spell(image, &answer->text);
    Status status = image_decode(image, error);
    while (status == STATUS_OK && image_rows(image) == NULL) {
        add_tile(image_next_tile(image), answer);
        image_finish_tile(image);
    }
    image_release(image);
    return status;
}

static void reply(const json_t *request) {
    Answer answer = {.sizes = json_array()};
    Bytes file = {0};
    Error error;
    Status status = images_read_url(field_slice(field_get(request, "url")), &file, &error);
    if (status == STATUS_OK) {
        status = field_get(request, "config") != NULL
                     ? cut(request, bytes_slice(&file), &answer, &error)
                     : decode(bytes_slice(&file), &answer, &error);
    }
    json_t *line = status == STATUS_OK ? json_pack("{sssO}", "text", bytes_slice(&answer.text).data,
                                                   "sizes", answer.sizes)
                                       : json_pack("{ss}", "error", error.message);
    json_dumpf(line, stdout, 0);
    putchar('\n');
    fwrite(bytes_slice(&answer.pixels).data, 1, answer.pixels.length, stdout);
    json_decref(line);
    json_decref(answer.sizes);
    bytes_free(&answer.text);
    bytes_free(&answer.pixels);
    bytes_free(&file);
}

int main(void) {
    char *line = NULL;
    size_t capacity = 0;
    while (getline(&line, &capacity, stdin) > 0) {
        json_t *request = json_loads(line, 0, NULL);
        INVARIANT(request != NULL);
        reply(request);
        json_decref(request);
    }
    free(line);
    return EXIT_SUCCESS;
}
