// Rotary position embedding: how fast each pair of a head's dimensions turns.
#pragma once

#include <jansson.h>

#include "engine/models/model.h"

typedef struct {
    float frequencies[BACKEND_MAX_HEAD_SIZE / 2]; // Radians a position.
    int32_t pairs;
    float scale;     // Of the rotated queries and keys.
    int32_t context; // The positions that the model can take, once scaled.
} Rope;

// `context` is max_position_embeddings.
Status rope_read(const json_t *config, int32_t head_size, int32_t context, Rope *rope,
                 Error *error);

// Slows each pair by its own divisor.
Status rope_divide(Rope *rope, const HostTensor *divisors, Error *error);
