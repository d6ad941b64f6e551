// How GGUF's tensors differ from transformers': in format and in the order of some rows.
#pragma once

#include "config/base/status.h"
#include "kernels/quant/format.h"

// Llama 3's RoPE scaling, as a divisor for each frequency. transformers has no such tensor.
#define GGUF_ROPE_DIVISORS "rope_freqs.weight"
// LongRoPE's, which transformers has in its configuration.
#define GGUF_SHORT_DIVISORS "rope_factors_short.weight"
#define GGUF_LONG_DIVISORS "rope_factors_long.weight"

typedef struct {
    char text[128];
} TensorName;

Status gguf_format_of_number(uint64_t number, Format *format, Error *error);
uint32_t gguf_number_of_format(Format format);

// RoPE turns dimension i of a head with i + head_size / 2. Some architectures store the rows of
// queries and keys with each such pair side by side. These give a row's place in the other order.
int32_t gguf_interleaved_row(int32_t row, int32_t head_size);
int32_t gguf_plain_row(int32_t interleaved_row, int32_t head_size);
