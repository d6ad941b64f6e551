// Rotary position embedding (RoPE): how fast each pair of a head's dimensions turns.
#pragma once

#include <jansson.h>

#include "engine/architecture/shape.h"

// YaRN's beta_fast and beta_slow, unless they are given.
enum {
    YARN_BETA_FAST = 32,
    YARN_BETA_SLOW = 1,
};

// LongRoPE has frequencies for sequences that fit the trained context, and others for longer ones.
typedef enum {
    ROPE_SHORT,
    ROPE_LONG,
    ROPE_LENGTH_COUNT,
} RopeLength;

extern const char *const ROPE_DIVISOR_FIELDS[ROPE_LENGTH_COUNT];

// What the frequencies were made from.
typedef struct {
    const char *type; // As rope_type.
    double theta;
    double share;                                                 // partial_rotary_factor
    double factor;                                                // 0 if absent.
    int32_t trained_context;                                      // Before the scaling.
    double beta_fast;                                             // YaRN's.
    double beta_slow;                                             // YaRN's.
    bool whole_pairs;                                             // YaRN's `truncate`.
    double all_weight;                                            // YaRN's mscale_all_dim, or 0.
    float divisors[ROPE_LENGTH_COUNT][BACKEND_MAX_HEAD_SIZE / 2]; // LongRoPE's.
} RopeRecipe;

typedef struct {
    RopeRecipe recipe;
    float frequencies[BACKEND_MAX_HEAD_SIZE / 2]; // Radians a position.
    int32_t pairs;
    int32_t sections[3]; // M-RoPE: how many take turns to follow the time, the row and the column.
    float scale;         // Of the rotated queries and keys.
    int32_t context;     // The positions that the model can take, once scaled.
} Rope;

// `shape` gives max_position_embeddings, and what absent fields mean.
Status rope_read(const json_t *config, const ModelShape *shape, int32_t head_size, Rope *rope,
                 Error *error);

// Chooses LongRoPE's frequencies for a server whose sequences have at most `length` tokens.
void rope_fit(Rope *rope, int32_t length);

bool rope_has_type(const Rope *rope, const char *type);
float rope_unscaled_frequency(const Rope *rope, int32_t pair);
// How much YaRN sharpens a query or a key, at this weight. 1 for any other type.
double rope_yarn_gain(const Rope *rope, double weight);

// Slows each pair by its own divisor.
Status rope_divide(Rope *rope, const HostTensor *divisors, Error *error);
