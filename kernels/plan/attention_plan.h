// Divides a step's attention among the GPU's workers: once a step, for all the layers
// that have the same heads and window.
//
// A sequence with one row is a decode, whose cost is the KV bytes that it reads. All decodes' keys
// are laid end to end and cut into equal shares, one for each team of warps, so ragged lengths keep
// every multiprocessor busy. A sequence that a cut passes through leaves partial results to merge.
//
// Decodes that share a prefix attend to it together, as the rows of a prompt would, and each then
// reads only its own keys (cascade attention). That leaves partial results too.
//
// Any other sequence is a prefill chunk, whose cost is arithmetic. It is cut into tiles of queries.
#pragma once

#include "kernels/batch.h"
#include "kernels/spec.h"

enum {
    ATTENTION_KEY_GROUP = 16,    // Keys that load together. They never straddle a block.
    ATTENTION_WARP_QUERIES = 16, // A tensor-core tile's rows.
    ATTENTION_WARP_HEAD = 256,   // The most dimensions of a head that one warp has.
    ATTENTION_TILE_QUERIES = 128,
    ATTENTION_LATENT_QUERIES = 32, // Heads that share one reading of the latents.
    ATTENTION_MERGED_AT_ONCE = 8,  // Partial results that a thread reads together.
    ATTENTION_NO_PARTIAL = -1,
};

// Under GQA, the queries that share a KV head are numbered row * group_size + (head within the
// group).
typedef struct {
    int32_t group_size;
    int32_t padded_head_size; // 64, 128, 256 or 512.
    int32_t team_warps;       // One for each KV head or half, and more if a group outgrows a tile.
    int32_t teams;
    int32_t block_warps; // Of the decode kernel.
    int32_t window;
    // Every query takes in its keys one group at a time, first to last, so no decode is cut.
    bool is_ordered;
    int32_t filling_tiles; // So many tiles of queries give each multiprocessor one KV head's.
    // A bit for each cache group of the layers, if their decodes may share prefixes; or else 0.
    uint32_t sharing_groups;
    int32_t block_size;
} AttentionShape;

typedef struct {
    int32_t first_row;
    int32_t row_count;
    int32_t length;
    int32_t first_block; // In the step's joined block tables.
    int32_t state_slot;
} AttentionSequence;

typedef struct {
    AttentionSequence sequence;
    int32_t first_group; // Of keys.
    int32_t end_group;
    int32_t partial; // Where the result goes, or ATTENTION_NO_PARTIAL for the output itself.
} DecodeSpan;

// Many partials are merged in narrow slices of the head, so that more threads read them at once.
typedef struct {
    int32_t row;
    int32_t first_partial;
    int32_t partial_count; // 0 in an unused entry.
    int32_t slice;
    int32_t slices; // A power of two.
} DecodeMerge;

typedef struct {
    AttentionSequence sequence;
    int32_t first_query;
    int32_t visible_end; // One past the last key that it sees, and so a measure of its cost.
} PrefillTile;

// Some of a shared prefix's keys, for some of its decodes. The tile's rows are places among the
// sharers, its length is where its keys end, and an unused one has no rows.
typedef struct {
    PrefillTile tile;
    int32_t first_key;
    int32_t part; // Among each sharer's partial results.
} SharedPrefixTile;

typedef struct {
    int32_t row;
    int32_t first_partial;
} PrefixSharer;

typedef struct {
    DecodeSpan *spans;              // [decodes + teams]
    int32_t *team_starts;           // [teams + 1], into `spans`.
    DecodeMerge *merges;            // [attention_merge_count]
    PrefillTile *tiles;             // [attention_tile_capacity], costliest first.
    SharedPrefixTile *shared_tiles; // [attention_shared_capacity]
    PrefixSharer *sharers;          // [decodes]
    int32_t span_count;
    int32_t tile_count;
    int32_t fresh_keys; // The most keys before its own that the step writes for any decode.
    bool shares;        // Whether any prefix is shared.
} AttentionPlan;

// Whether two warps share each head, and add up their halves' scores.
static inline bool attention_is_halved(const AttentionSpec *spec) {
    return spec->latent_size == 0 && spec->head_size > ATTENTION_WARP_HEAD;
}

AttentionShape attention_shape(const AttentionSpec *spec, int32_t block_size,
                               int32_t multiprocessors, bool is_ordered);
// For each layer of the shape. It does nothing with a window, under MLA, or where keys are ordered.
void attention_allow_sharing(AttentionShape *shape, const AttentionSpec *spec);

// The most that a batch of so many decodes, or rows and sequences, can need.
int32_t attention_partial_count(const AttentionShape *shape, int32_t decodes);
int32_t attention_merge_count(const AttentionShape *shape, int32_t decodes, bool shares);
int32_t attention_shared_capacity(const AttentionShape *shape, int32_t decodes);
int32_t attention_tile_capacity(const AttentionShape *shape, int32_t rows, int32_t sequences);

// Fills the arrays of `plan`, which have room for so many decodes. `sequences` are the batch's.
void attention_plan(const AttentionShape *shape, const StepBatch *batch,
                    const AttentionSequence *sequences, int32_t decodes, AttentionPlan *plan);
