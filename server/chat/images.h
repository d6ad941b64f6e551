// A request's images: from their data URLs to their places in the prompt.
#pragma once

#include "server/base/api_error.h"
#include "server/chat/model.h"

// `(ImageList){0}` is empty.
typedef struct {
    Image **items;
    int32_t count;
    int32_t token; // The id of the processor's.
} ImageList;

// Puts the file that a data URL holds in `file`, which is empty.
Status images_read_url(Slice url, Bytes *file, Error *error);

// Fills the empty `images` from a list of URLs, within the limits, and decodes none. Whether or
// not this succeeds, the caller frees them.
Status images_open(const ServedModel *model, const json_t *urls, ImageList *images, Error *error);
// Puts each image's spelling in place of the marker that the template wrote for it.
Status images_place(const Processor *processor, const ImageList *images, MarkedText *text,
                    Error *error);
// The costly part, which is left until the rest of the request is known to be good.
Status images_decode(const ImageList *images, Error *error);

// The memory that they then hold.
int64_t images_bytes(const ImageList *images);
void images_free(ImageList *images);
