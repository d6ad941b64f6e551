#include "server/chat/images.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "config/base/base64.h"
#include "config/base/field.h"
#include "config/base/memory.h"
#include "engine/image/bitmap/bitmap.h"
#include "engine/image/processor.h"
#include "engine/text/tokenizer/marks.h"

#define SCHEME "data:"
#define ENCODING "base64"

// The byte at `*place`, or the one that a percent sign there stands for.
static char take_byte(Slice text, size_t *place) {
    const char *next = text.data + *place;
    bool is_escape = next[0] == '%' && text.length - *place > 2 && isxdigit((uint8_t)next[1]) &&
                     isxdigit((uint8_t)next[2]);
    *place += is_escape ? 3 : 1;
    return is_escape ? (char)strtol((char[]){next[1], next[2], '\0'}, NULL, 16) : next[0];
}

// Takes either alphabet, in lines or not, and padded or not.
static bool decode_loosely(Slice text, Bytes *file) {
    AUTO_FREE char *plain = memory_allocate(text.length + 3, 1);
    size_t length = 0;
    for (size_t place = 0; place < text.length;) {
        char byte = take_byte(text, &place);
        plain[length] = byte == '-' ? '+' : byte == '_' ? '/' : byte;
        length += !isspace((uint8_t)byte);
    }
    while (length > 0 && plain[length - 1] == '=') {
        length--;
    }
    while (length % 4 != 0) {
        plain[length++] = '=';
    }
    return base64_decode((Slice){plain, length}, file);
}

// llama.cpp and SGLang also take a file's base64 with nothing before it.
static Status read_bare(Slice text, Bytes *file, Error *error) {
    if (decode_loosely(text, file) && bitmap_is_known(bytes_slice(file))) {
        return STATUS_OK;
    }
    bytes_free(file);
    return error_set(error, STATUS_UNSUPPORTED,
                     "the server fetches no URL: send the file itself, as "
                     "data:image/png;base64,...");
}

Status images_read_url(Slice url, Bytes *file, Error *error) {
    if (url.length < strlen(SCHEME) || strncasecmp(url.data, SCHEME, strlen(SCHEME)) != 0) {
        return read_bare(url, file, error);
    }
    const char *comma = memchr(url.data, ',', url.length);
    size_t head = comma != NULL ? (size_t)(comma - url.data) : 0;
    if (head < strlen(SCHEME ENCODING) ||
        strncasecmp(comma - strlen(ENCODING), ENCODING, strlen(ENCODING)) != 0) {
        return error_set(error, STATUS_INVALID,
                         "a data URL must have \";" ENCODING ",\" before its data");
    }
    if (!decode_loosely((Slice){comma + 1, url.length - head - 1}, file)) {
        return error_set(error, STATUS_INVALID, "the data is empty, cut off or not base64");
    }
    return STATUS_OK;
}

static Status open_one(const Processor *processor, Slice url, Image **image, Error *error) {
    Bytes file = {0};
    TRY(images_read_url(url, &file, error));
    return image_open(processor, file, image, error);
}

Status images_open(const ServedModel *model, const json_t *urls, ImageList *images, Error *error) {
    const EngineInfo *info = model->info;
    size_t count = json_array_size(urls);
    if (count == 0) {
        return STATUS_OK;
    }
    if (info->processor == NULL) {
        return error_set(error, STATUS_UNSUPPORTED,
                         "this model takes no pictures: it has no picture encoder");
    }
    images->token = tokenizer_find(info->tokenizer, slice_of(info->processor->token));
    if (images->token < 0) {
        return error_set(error, STATUS_UNSUPPORTED,
                         "this model takes no pictures: it has no token %s",
                         info->processor->token);
    }
    if (count > (size_t)model->limits->images) {
        return error_set(error, STATUS_INVALID, "there are %zu pictures, and a request may have %d",
                         count, model->limits->images);
    }
    images->items = memory_allocate(count, sizeof(Image *));
    int64_t pixels = 0;
    for (size_t i = 0; i < count; i++) {
        Status status = open_one(info->processor, field_slice(json_array_get(urls, i)),
                                 &images->items[i], error);
        TRY(error_wrap(error, status, "picture %zu", i));
        images->count++;
        pixels += image_pixel_count(images->items[i]);
    }
    if (pixels > model->limits->image_pixels) {
        return error_set(error, STATUS_INVALID,
                         "the pictures have %" PRId64 " pixels, and a request may have %d", pixels,
                         model->limits->image_pixels);
    }
    return STATUS_OK;
}

// A spelling may begin or end with text, which then shares tokens with what stands around it.
Status images_place(const Processor *processor, const ImageList *images, MarkedText *text,
                    Error *error) {
    if (images->count == 0) {
        return STATUS_OK;
    }
    const char *marker = processor->marker != NULL ? processor->marker : processor->token;
    AUTO(marked_text_free) MarkedText rendered = *text;
    *text = (MarkedText){0};
    size_t copied = 0;
    int32_t places = 0;
    for (ByteRange found = {0}; marks_find_trusted(&rendered, slice_of(marker), &found); places++) {
        if (places < images->count) {
            marks_copy(&rendered, (ByteRange){copied, found.start}, text);
            image_spell(images->items[places], &text->bytes);
            copied = found.end;
        }
    }
    marks_copy(&rendered, (ByteRange){copied, rendered.bytes.length}, text);
    if (places != images->count) {
        return error_set(error, STATUS_INVALID,
                         "there are %d pictures, but the chat template made a place for %d",
                         images->count, places);
    }
    return STATUS_OK;
}

Status images_decode(const ImageList *images, Error *error) {
    for (int32_t i = 0; i < images->count; i++) {
        TRY(error_wrap(error, image_decode(images->items[i], error), "picture %d", i));
    }
    return STATUS_OK;
}

int64_t images_bytes(const ImageList *images) {
    int64_t bytes = 0;
    for (int32_t i = 0; i < images->count; i++) {
        bytes += image_bytes(images->items[i]);
    }
    return bytes;
}

void images_free(ImageList *images) {
    for (int32_t i = 0; i < images->count; i++) {
        image_release(images->items[i]);
    }
    free(images->items);
    *images = (ImageList){0};
}
