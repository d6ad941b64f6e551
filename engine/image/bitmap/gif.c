#include <gif_lib.h>
#include <string.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "engine/image/bitmap/formats.h"

enum {
    // A code of three bits can have the library empty a table of 4,096. Encoders that do not
    // compress write one for every 254 pixels.
    FREE_CLEAR_CODES = 1 << 16,
    PIXELS_A_CLEAR_CODE = 128,
};

static int take_bytes(GifFileType *gif, GifByteType *bytes, int count) {
    Slice *rest = gif->UserData;
    size_t length = MIN((size_t)count, rest->length);
    memcpy(bytes, rest->data, length);
    *rest = (Slice){rest->data + length, rest->length - length};
    return (int)length;
}

static bool read_extension(GifFileType *gif, GraphicsControlBlock *control) {
    int code = 0;
    GifByteType *block = NULL;
    bool is_sound = DGifGetExtension(gif, &code, &block) == GIF_OK;
    if (is_sound && block != NULL && code == GRAPHICS_EXT_FUNC_CODE) {
        DGifExtensionToGCB(block[0], block + 1, control);
    }
    while (is_sound && block != NULL) {
        is_sound = DGifGetExtensionNext(gif, &block) == GIF_OK;
    }
    return is_sound;
}

static bool find_first_frame(GifFileType *gif, GraphicsControlBlock *control) {
    GifRecordType type = UNDEFINED_RECORD_TYPE;
    while (DGifGetRecordType(gif, &type) == GIF_OK && type == EXTENSION_RECORD_TYPE &&
           read_extension(gif, control)) {
    }
    return type == IMAGE_DESC_RECORD_TYPE && DGifGetImageDesc(gif) == GIF_OK &&
           gif->Image.Width > 0 && gif->Image.Height > 0;
}

static Status count_clear_codes(GifFileType *gif, int clear_code, Error *error) {
    int64_t most =
        FREE_CLEAR_CODES + (int64_t)gif->Image.Width * gif->Image.Height / PIXELS_A_CLEAR_CODE;
    for (int code = 0; most >= 0 && DGifGetLZCodes(gif, &code) == GIF_OK && code >= 0;) {
        most -= code == clear_code;
    }
    return most >= 0
               ? STATUS_OK
               : error_set(error, STATUS_INVALID, "the file has too many clear codes for its size");
}

// With no palette the indices are greys, and past its end they are black.
static void paint_row(const GifFileType *gif, const GifPixelType *indices, int transparent,
                      uint8_t *pixels) {
    const ColorMapObject *map = gif->Image.ColorMap != NULL ? gif->Image.ColorMap : gif->SColorMap;
    for (int x = 0; x < gif->Image.Width; x++, pixels += STORED_CHANNELS) {
        GifPixelType i = indices[x];
        GifColorType color = map == NULL           ? (GifColorType){i, i, i}
                             : i < map->ColorCount ? map->Colors[i]
                                                   : (GifColorType){0};
        uint8_t alpha = i == transparent ? 0 : UINT8_MAX;
        memcpy(pixels, (uint8_t[]){color.Red, color.Green, color.Blue, alpha}, STORED_CHANNELS);
    }
}

static bool read_frame(GifFileType *gif, int transparent, Size size, uint8_t *pixels) {
    // The first row of each pass, and the step from it. The last is a plain file's one pass.
    static const int passes[][2] = {{0, 8}, {4, 8}, {2, 4}, {1, 2}, {0, 1}};
    const GifImageDesc *frame = &gif->Image;
    AUTO_FREE GifPixelType *indices = memory_allocate(frame->Width, sizeof *indices);
    bool is_sound = true;
    size_t end = COUNT_OF(passes) - frame->Interlace;
    for (size_t pass = frame->Interlace ? 0 : end - 1; pass < end; pass++) {
        for (int y = passes[pass][0]; is_sound && y < frame->Height; y += passes[pass][1]) {
            size_t first = (size_t)(frame->Top + y) * size.width + frame->Left;
            is_sound = DGifGetLine(gif, indices, frame->Width) == GIF_OK;
            paint_row(gif, indices, transparent, pixels + first * STORED_CHANNELS);
        }
    }
    return is_sound;
}

static Status refuse(const Slice *rest, Error *error) {
    return error_set(error, STATUS_INVALID,
                     rest->length == 0 ? BITMAP_CUT_OFF : "the first frame is damaged");
}

static Status read_file(GifFileType *gif, BitmapHeader *header, uint8_t *pixels, Error *error) {
    const Slice *rest = gif->UserData;
    GraphicsControlBlock control = {.TransparentColor = NO_TRANSPARENT_COLOR};
    if (!find_first_frame(gif, &control)) {
        return refuse(rest, error);
    }
    const GifImageDesc *frame = &gif->Image;
    header->size = (Size){MAX(gif->SWidth, frame->Left + frame->Width),
                          MAX(gif->SHeight, frame->Top + frame->Height)};
    if (pixels == NULL) {
        // The last byte that the library took says how many bits an index has.
        return count_clear_codes(gif, 1 << MIN((uint8_t)rest->data[-1], 8), error);
    }
    return read_frame(gif, control.TransparentColor, header->size, pixels) ? STATUS_OK
                                                                           : refuse(rest, error);
}

Status bitmap_read_gif(Slice file, BitmapHeader *header, uint8_t *pixels, Error *error) {
    GifFileType *gif = DGifOpen(&file, take_bytes, NULL);
    if (gif == NULL) {
        return refuse(&file, error);
    }
    Status status = read_file(gif, header, pixels, error);
    DGifCloseFile(gif, NULL);
    return status;
}
