// What the host tells the shaders, in the language that C and GLSL share. There are no descriptors:
// a shader reaches all memory through addresses in its arguments, which are push constants.
#ifndef PAGODA_VULKAN_ARGUMENTS_H
#define PAGODA_VULKAN_ARGUMENTS_H

#ifdef __STDC__
#include <stdint.h>
typedef uint64_t Address;
#define STRUCT(name)                                                                               \
    typedef struct name name;                                                                      \
    struct name
// The two languages lay a struct out alike as long as it has no padding.
#pragma GCC diagnostic push
#pragma GCC diagnostic error "-Wpadded"
#else
#define Address uint64_t
#define STRUCT(name) struct name
#endif

// The specialisation constants: each one's id, its name in C and its name in GLSL.
#define SPECIALISATIONS(X)                                                                         \
    X(0, threads, THREADS)                                                                         \
    X(1, subgroup_size, SUBGROUP_SIZE)                                                             \
    X(2, activation_format, ACTIVATION_FORMAT)                                                     \
    X(3, kind, KIND)         /* Which of its jobs a shader does. */                                \
    X(4, function, FUNCTION) /* An Activation or a Glu. */                                         \
    X(5, unroll, UNROLL)     /* How many of its items a thread holds at once. */                   \
    /* A matrix's encoding: see weights.glsl. */                                                   \
    X(6, levels, LEVELS)                                                                           \
    X(7, low_bits, LOW_BITS)                                                                       \
    X(8, high_bits, HIGH_BITS)                                                                     \
    X(9, slice_groups, SLICE_GROUPS)                                                               \
    X(10, has_mins, HAS_MINS)                                                                      \
    X(11, zero_code, ZERO_CODE)                                                                    \
    X(12, codebook_0, CODEBOOK_0)                                                                  \
    X(13, codebook_1, CODEBOOK_1)                                                                  \
    X(14, codebook_2, CODEBOOK_2)                                                                  \
    X(15, codebook_3, CODEBOOK_3)                                                                  \
    X(16, is_reordered, IS_REORDERED)                                                              \
    /* A product's rows, and what a workgroup and a subgroup compute of it. */                     \
    X(17, routing, ROUTING)                                                                        \
    X(18, tile_rows, TILE_ROWS)                                                                    \
    X(19, tile_outputs, TILE_OUTPUTS)                                                              \
    X(20, own_rows, OWN_ROWS)                                                                      \
    X(21, own_outputs, OWN_OUTPUTS)                                                                \
    /* The shape of a cooperative multiplication. */                                               \
    X(22, mma_m, MMA_M)                                                                            \
    X(23, mma_n, MMA_N)                                                                            \
    X(24, mma_k, MMA_K)                                                                            \
    /* Attention. */                                                                               \
    X(25, kv_format, KV_FORMAT)                                                                    \
    X(26, block_size, BLOCK_SIZE)                                                                  \
    X(27, head_size, HEAD_SIZE)                                                                    \
    X(28, value_size, VALUE_SIZE)                                                                  \
    X(29, tile_heads, TILE_HEADS)                                                                  \
    X(30, is_encoder, IS_ENCODER)

#define PANEL 16         // Outputs whose weights lie together.
#define SLICE 32         // Inputs whose weights one thread unpacks.
#define PANEL_HEAD 128   // Bytes before a panel's slices.
#define PROMPT_TILE 64   // The most rows of a ShaderTile.
#define FLASH_KEYS 32    // That flash_attention.comp takes at a time.
#define MOST_SPLITS 32   // Of a decode's keys.
#define MOST_MEMBERS 513 // Experts, with a shared one.
#define MOST_CHOSEN 32   // Of them, by one row.

#define LEVELS_PLAIN 0 // Numbers in the format of the activations.
#define LEVELS_LINEAR 1
#define LEVELS_CODEBOOK 2
#define LEVELS_FP8 3

// Items of one size, in as many buffers as they need. No item spans two.
STRUCT(ShaderPool) {
    Address base; // Of the first item, or with several buffers, of a table of their addresses.
    uint32_t item_bytes;
    uint32_t buffer_items; // 0 if there is one buffer.
};

STRUCT(ShaderRow) {
    int32_t token;
    int32_t position;
    int32_t tokens;   // Its sequence's, after this step.
    int32_t table;    // Where its sequence's block tables begin, one group's after another's.
    int32_t place[3]; // RoPE's time, row and column.
    int32_t ahead;
};

// A run of one sequence's rows.
STRUCT(ShaderTile) {
    int32_t first_row;
    int32_t row_count;
    int32_t position; // Of the first.
    int32_t tokens;   // Its sequence's, after this step.
    int32_t table;
    int32_t state_slot;
    int32_t sequence_row; // The first row of its sequence, and how many that has.
    int32_t sequence_rows;
};

STRUCT(ShaderNorm) {
    Address weight; // 0 if it is absent.
    Address bias;
    float epsilon;
    int32_t is_post;
};

// Rows of float32, each the sum of so many splits. Strides count numbers.
STRUCT(ShaderProduct) {
    Address sums;
    int32_t stride;
    int32_t width;
    int32_t splits;
    int32_t split_stride;
};

STRUCT(ShaderRope) {
    Address frequencies;
    uint64_t row_pairs;
    uint64_t column_pairs;
    float scale;
    int32_t pairs;
};

// One layer's keys and values.
STRUCT(ShaderCache) {
    ShaderPool pages;
    Address tables;
    int32_t first_page;
    int32_t group;
    int32_t offset;
    int32_t kv_heads;
};

// How a product's rows find their input and their matrix.
#define ROUTING_NONE 0
#define ROUTING_SAMPLES 1 // Row i takes the input that `rows` names.
#define ROUTING_HEADS 2   // Each member has a part of every row.
#define ROUTING_EXPERTS 3 // A row is a choice of an expert.

// What becomes of its sums.
#define FINISH_FLOATS 0
#define FINISH_ACTIVATION 1
#define FINISH_GLU 2

// The choices that a workgroup multiplies by one expert.
STRUCT(ExpertTile) {
    int32_t member;
    int32_t first; // Among the sorted choices.
    int32_t count;
};

STRUCT(GemmArguments) {
    ShaderPool panels; // [member][panel]
    Address source;
    Address target;
    Address order; // [member][inputs]
    Address rows;  // The samples' rows, or the sorted choices.
    Address tiles; // ExpertTiles, or where a tile is one choice, each one's member.
    int32_t inputs;
    int32_t outputs;
    int32_t row_count;
    int32_t source_stride;
    int32_t target_stride;
    int32_t target_head_stride;
    int32_t row_choices; // So many choices in turn have one row of the source.
    int32_t splits;
    int32_t split_stride;
    int32_t first_output;
    float scale;
    float cap;
};

STRUCT(EmbedArguments) {
    ShaderPool panels;
    Address order;
    Address rows;
    Address last_tokens;
    Address given;
    Address residual;
    int32_t width;
    int32_t pads_given;
    float scale;
    int32_t unused;
};

// Where norm.comp finds a row.
#define NORM_OF_FLOATS 0
#define NORM_OF_ACTIVATIONS 1
#define NORM_OF_PRODUCT 2
#define NORM_OF_UPDATE 3 // The floats, once the product has been added to them.

STRUCT(NormArguments) {
    ShaderProduct product;
    ShaderNorm output_norm;
    ShaderNorm norm;
    Address source;
    Address gain;
    Address normed;
    Address other_weights[2];
    Address other_normed[2];
    int32_t width;
    float scale;
};

#define POINTWISE_ACTIVATE 0
#define POINTWISE_GLU 1
#define POINTWISE_CLIP_PRODUCT 2
#define POINTWISE_CLIP_INPUT 3
#define POINTWISE_ADD_GIVEN 4
#define POINTWISE_ADD_POSITIONS 5

STRUCT(PointwiseArguments) {
    ShaderProduct product;
    Address target;
    Address rows;
    Address added;
    int32_t row_count;
    int32_t width;
    float bounds[6]; // Each part's least and greatest.
    int32_t part_width;
    int32_t given_offset;
};

STRUCT(ModulateArguments) {
    ShaderProduct product;
    ShaderNorm norm;
    Address embedded;
    Address projected;
    Address target;
    int32_t layers;
    int32_t layer;
};

STRUCT(RopeArguments) {
    ShaderProduct product;
    ShaderCache cache;
    ShaderRope rope;
    ShaderNorm query_norm;
    ShaderNorm key_norm;
    ShaderNorm value_norm;
    Address rows;
    Address queries;
    Address gates;
    int32_t query_heads;
    int32_t keys_are_values;
    float query_growth;
    int32_t growth_period;
};

#define LATENTS_KEY 0
#define LATENTS_QUERIES 1

STRUCT(LatentArguments) {
    ShaderProduct product;
    ShaderCache cache;
    ShaderRope rope;
    ShaderNorm norm;
    Address rows;
    Address own_parts; // [rows][heads][own_size]
    Address queries;   // [rows][heads][HEAD_SIZE]
    int32_t query_heads;
    int32_t own_size;
};

STRUCT(MoveArguments) {
    ShaderCache cache;
    ShaderRope rope;
    Address moves;
};

// What a row sees.
#define SEES_BEHIND 0
#define SEES_AHEAD 1
#define SEES_ALL 2
#define SEES_AROUND 3 // Its window, on both sides.

STRUCT(AttentionArguments) {
    ShaderCache cache;
    Address tiles;
    Address rows;
    Address queries;
    Address gates;
    Address sinks;
    Address target;
    Address partials; // [tile][head][split][VALUE_SIZE + 4]: sums, the best score and the total.
    int32_t query_heads;
    int32_t window;
    int32_t sight;
    int32_t splits;
    int32_t is_latent;
    float scale;
};

STRUCT(RouteArguments) {
    ShaderProduct logits;
    Address bias;
    Address expert_scales;
    Address members; // [rows][row_members]
    Address weights; // [rows][chosen + 1], of which the last is the shared expert's.
    int32_t experts;
    int32_t chosen;
    int32_t row_members;
    int32_t groups;
    int32_t chosen_groups;
    int32_t is_softmax;
    int32_t renormalizes;
    int32_t is_shared_gated;
    float epsilon;
    float scale;
};

STRUCT(SortArguments) {
    Address members;
    Address sorted;
    Address tiles;
    int32_t choices;
    int32_t member_count;
    int32_t tile_rows;
    int32_t tile_count;
};

STRUCT(CombineArguments) {
    ShaderProduct shared_product; // With no sums if there is none.
    ShaderNorm norm;
    ShaderNorm shared_norm;
    Address results; // [rows][row_members][width], of which a row's first becomes its sum.
    Address weights;
    int32_t width;
    int32_t chosen;
    int32_t row_members;
    int32_t unused;
};

// A LinearPlace, and how its numbers are cut into runs.
STRUCT(ShaderPlace) {
    int32_t first;
    int32_t stride;
    int32_t channel;
    int32_t run;
};

#define CONVOLVE_GATED 0
#define CONVOLVE_LINEAR 1

STRUCT(ConvolveArguments) {
    ShaderProduct product;
    ShaderPool states;
    ShaderPlace places[3];
    Address tiles;
    Address weights;
    Address bias;
    Address target;
    int32_t taps;
    int32_t width;
    int32_t state;
    int32_t groups;
};

// For both of linear attention's shaders. Their KIND is the LinearRule.
STRUCT(LinearArguments) {
    ShaderProduct steps; // Or for the norm, the product that has the gates.
    ShaderPool states;
    ShaderPlace places[2]; // Of the steps and the betas, or of the gates.
    ShaderNorm norm;
    Address tiles;
    Address convolved;
    Address kda_steps; // Or KDA's gates.
    Address kda_betas;
    Address step_biases;
    Address rates;
    Address skips;
    Address results; // [rows][heads][VALUE_SIZE] float32
    Address target;
    int32_t channels[3]; // Where the queries, keys and values begin in the convolution.
    int32_t width;       // The convolution's, or the norm's.
    int32_t heads;
    int32_t groups;
    int32_t is_tiled;
    int32_t state;
};

STRUCT(ShaderSample) {
    int32_t scored_token;
    int32_t top_logprobs;
    int32_t slot;
    int32_t first_ban;
    int32_t ban_count;
    int32_t first_bias;
    int32_t bias_count;
    int32_t mask; // Or -1.
    int32_t has_penalties;
    int32_t top_k;
    uint32_t draw; // The random number, in units of 2 ** -32.
    float temperature;
    float top_p;
    float min_p;
    float repetition_penalty;
    float presence_penalty;
    float frequency_penalty;
};

STRUCT(SampleArguments) {
    Address samples;
    Address logits;
    Address adjusted; // Scratch, shaped as the logits.
    Address bans;
    Address biases;
    Address masks;
    Address histories;
    Address last_tokens;
    Address results;
    int32_t vocabulary;
    int32_t unused;
};

STRUCT(PoolArguments) {
    Address pools;
    Address source;
    Address earlier;
    Address target;
    int32_t width;
    int32_t takes_max;
};

STRUCT(DenseArguments) {
    ShaderNorm norm;
    Address weights;
    Address bias;
    Address source;
    Address sums; // Scratch, shaped as the target.
    Address target;
    int32_t inputs;
    int32_t outputs;
};

#ifdef __STDC__
#pragma GCC diagnostic pop
#endif

#endif
