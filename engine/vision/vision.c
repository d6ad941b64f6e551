// No family has an encoder yet, so no Vision or Picture is ever made.
#include "engine/vision/vision.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"

Status vision_open(const VisionReader *reader, const Log *log, Vision **vision, Error *error) {
    *vision = NULL;
    return STATUS_OK;
}

Status vision_load(Vision *vision, DeviceKind kind, const BackendOptions *options, Error *error) {
    return STATUS_UNSUPPORTED;
}

void vision_close(Vision *vision) {
}

const char *vision_description(const Vision *vision) {
    return "";
}

size_t vision_weight_bytes(const Vision *vision) {
    return 0;
}

Status vision_advance(Vision *vision, Picture *picture, int32_t budget, int32_t *spent,
                      Error *error) {
    return STATUS_UNSUPPORTED;
}

Picture *picture_retain(Picture *picture) {
    return picture;
}

void picture_release(Picture *picture) {
}

const uint8_t *picture_digest(const Picture *picture) {
    return NULL;
}

int32_t picture_row_count(const Picture *picture) {
    return 0;
}

const float *picture_rows(const Picture *picture) {
    return NULL;
}

const Processor *vision_processor(const Vision *vision) {
    return NULL;
}
