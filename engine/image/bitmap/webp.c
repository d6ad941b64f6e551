#include <webp/decode.h>
#include <webp/demux.h>

#include "engine/image/bitmap/formats.h"

static int find_orientation(const WebPDemuxer *demuxer) {
    WebPChunkIterator exif;
    int orientation =
        WebPDemuxGetChunk(demuxer, "EXIF", 1, &exif)
            ? exif_orientation((Slice){(const char *)exif.chunk.bytes, exif.chunk.size})
            : 0;
    WebPDemuxReleaseChunkIterator(&exif);
    return orientation;
}

// A still image is one frame. The library has checked that each lies within the canvas.
static bool read_first_frame(const WebPDemuxer *demuxer, Size size, uint8_t *pixels) {
    WebPIterator frame;
    bool is_sound = WebPDemuxGetFrame(demuxer, 1, &frame);
    if (is_sound) {
        size_t skipped = ((size_t)frame.y_offset * size.width + frame.x_offset) * STORED_CHANNELS;
        is_sound = WebPDecodeRGBAInto(frame.fragment.bytes, frame.fragment.size, pixels + skipped,
                                      size_area(size) * STORED_CHANNELS - skipped,
                                      size.width * STORED_CHANNELS) != NULL;
    }
    WebPDemuxReleaseIterator(&frame);
    return is_sound;
}

static Status read_file(const WebPDemuxer *demuxer, BitmapHeader *header, uint8_t *pixels,
                        Error *error) {
    header->size = (Size){(int32_t)WebPDemuxGetI(demuxer, WEBP_FF_CANVAS_WIDTH),
                          (int32_t)WebPDemuxGetI(demuxer, WEBP_FF_CANVAS_HEIGHT)};
    header->orientation = find_orientation(demuxer);
    return pixels == NULL || read_first_frame(demuxer, header->size, pixels)
               ? STATUS_OK
               : error_set(error, STATUS_INVALID, "the pixels are damaged");
}

Status bitmap_read_webp(Slice file, BitmapHeader *header, uint8_t *pixels, Error *error) {
    WebPData data = {(const uint8_t *)file.data, file.length};
    WebPDemuxer *demuxer = WebPDemux(&data);
    if (demuxer == NULL) {
        // The file begins with "RIFF", and the number of bytes after that number.
        bool is_cut = file.length - 8 < number_at(file, 4, 4);
        return error_set(error, STATUS_INVALID, is_cut ? BITMAP_CUT_OFF : "the header is damaged");
    }
    Status status = read_file(demuxer, header, pixels, error);
    WebPDemuxDelete(demuxer);
    return status;
}
