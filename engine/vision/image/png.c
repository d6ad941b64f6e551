#include <png.h>
#include <string.h>

#include "engine/vision/image/formats.h"

static void on_error(png_structp png, png_const_charp message) {
    error_set(png_get_error_ptr(png), STATUS_INVALID, "%s", message);
    png_longjmp(png, 1);
}

static void on_warning(png_structp png, png_const_charp message) {
    (void)png;
    (void)message;
}

static void take_bytes(png_structp png, png_bytep bytes, size_t count) {
    Slice *rest = png_get_io_ptr(png);
    if (count > rest->length) {
        png_error(png, IMAGE_CUT_OFF);
    }
    memcpy(bytes, rest->data, count);
    *rest = (Slice){rest->data + count, rest->length - count};
}

static void read_header(png_structp png, png_infop info, ImageHeader *header) {
    // Text and colour profiles are compressed too, and could cost far more than the pixels.
    png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_NEVER, NULL, -1);
    png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_AS_DEFAULT, (png_const_bytep) "eXIf", 1);
    // The caller has limits of its own, and says what they are.
    png_set_user_limits(png, PNG_UINT_31_MAX, PNG_UINT_31_MAX);
    png_read_info(png, info);
    header->size =
        (Size){(int32_t)png_get_image_width(png, info), (int32_t)png_get_image_height(png, info)};
    png_uint_32 length = 0;
    png_bytep exif = NULL;
    png_get_eXIf_1(png, info, &length, &exif);
    header->orientation = exif_orientation((Slice){(const char *)exif, length});
}

static void read_pixels(png_structp png, png_infop info, Size size, uint8_t *pixels) {
    png_set_expand(png);
    png_set_strip_16(png);
    png_set_strip_alpha(png);
    png_set_gray_to_rgb(png);
    int passes = png_set_interlace_handling(png);
    png_read_update_info(png, info);
    size_t row_bytes = (size_t)size.width * IMAGE_CHANNELS;
    INVARIANT(png_get_rowbytes(png, info) == row_bytes);
    for (int pass = 0; pass < passes; pass++) {
        for (int32_t row = 0; row < size.height; row++) {
            png_read_row(png, pixels + row * row_bytes, NULL);
        }
    }
    png_read_end(png, NULL);
}

static Status read_file(png_structp png, png_infop info, ImageHeader *header, uint8_t *pixels) {
    if (setjmp(png_jmpbuf(png)) != 0) {
        return STATUS_INVALID;
    }
    read_header(png, info, header);
    if (pixels != NULL) {
        read_pixels(png, info, header->size, pixels);
    }
    return STATUS_OK;
}

Status image_read_png(Slice file, ImageHeader *header, uint8_t *pixels, Error *error) {
    png_structp png = png_create_read_struct(PNG_LIBPNG_VER_STRING, error, on_error, on_warning);
    png_infop info = png_create_info_struct(png);
    INVARIANT(info != NULL);
    png_set_read_fn(png, &file, take_bytes);
    Status status = read_file(png, info, header, pixels);
    png_destroy_read_struct(&png, &info, NULL);
    return status;
}
