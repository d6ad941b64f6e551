#include "engine/load/gguf_tensors.h"

#include <inttypes.h>

#include "config/base/memory.h"

static const struct {
    uint8_t number;
    Format format;
} FORMATS[] = {
    {0, FORMAT_F32},     {1, FORMAT_F16},      {2, FORMAT_Q4_0},    {3, FORMAT_Q4_1},
    {6, FORMAT_Q5_0},    {7, FORMAT_Q5_1},     {8, FORMAT_Q8_0},    {10, FORMAT_Q2_K},
    {11, FORMAT_Q3_K},   {12, FORMAT_Q4_K},    {13, FORMAT_Q5_K},   {14, FORMAT_Q6_K},
    {15, FORMAT_Q8_K},   {16, FORMAT_IQ2_XXS}, {17, FORMAT_IQ2_XS}, {18, FORMAT_IQ3_XXS},
    {20, FORMAT_IQ4_NL}, {21, FORMAT_IQ3_S},   {22, FORMAT_IQ2_S},  {23, FORMAT_IQ4_XS},
    {30, FORMAT_BF16},   {39, FORMAT_MXFP4},
};

// The formats that Pagoda lacks, so that a refusal can name them.
static const char *const OTHER_FORMATS[] = {
    [9] = "Q8_1",   [19] = "IQ1_S", [24] = "I8",    [25] = "I16",   [26] = "I32",
    [27] = "I64",   [28] = "F64",   [29] = "IQ1_M", [34] = "TQ1_0", [35] = "TQ2_0",
    [40] = "NVFP4", [41] = "Q1_0",  [42] = "Q2_0",
};

Status gguf_format_of_number(uint64_t number, Format *format, Error *error) {
    for (size_t i = 0; i < COUNT_OF(FORMATS); i++) {
        if (FORMATS[i].number == number) {
            *format = FORMATS[i].format;
            return STATUS_OK;
        }
    }
    if (number < COUNT_OF(OTHER_FORMATS) && OTHER_FORMATS[number] != NULL) {
        return error_set(error, STATUS_UNSUPPORTED, "format %s is not supported",
                         OTHER_FORMATS[number]);
    }
    return error_set(error, STATUS_UNSUPPORTED, "format %" PRIu64 " is unknown", number);
}

uint32_t gguf_number_of_format(Format format) {
    size_t i = 0;
    while (FORMATS[i].format != format) {
        i++;
        INVARIANT(i < COUNT_OF(FORMATS));
    }
    return FORMATS[i].number;
}

int32_t gguf_interleaved_row(int32_t row, int32_t head_size) {
    int32_t dimension = row % head_size;
    int32_t half = head_size / 2;
    return row - dimension + 2 * (dimension % half) + dimension / half;
}

int32_t gguf_plain_row(int32_t interleaved_row, int32_t head_size) {
    int32_t place = interleaved_row % head_size;
    return interleaved_row - place + place % 2 * (head_size / 2) + place / 2;
}
