// A family's table of tensors. A layer asks for a tensor by its role, and the table gives its names
// and its shape.
#pragma once

#include <stdbool.h>

// The parts of one matrix are neighbours, in order.
typedef enum {
    ROLE_EMBEDDING,
    ROLE_HEAD,
    ROLE_FINAL_NORM,
    ROLE_MIXER_NORM,
    ROLE_FEED_FORWARD_NORM,
    ROLE_MIXER_OUTPUT_NORM,
    ROLE_FEED_FORWARD_OUTPUT_NORM,
    ROLE_GAIN,
    // Attention.
    ROLE_QUERY,
    ROLE_KEY,
    ROLE_VALUE,
    ROLE_QKV, // GGUF may hold those three in one tensor, rows after rows.
    ROLE_QUERY_NORM,
    ROLE_KEY_NORM,
    ROLE_SINKS,
    ROLE_OUTPUT,
    // MLA. Each head's maps from the latent are in one tensor, or in two.
    ROLE_MLA_QUERY,
    ROLE_MLA_QUERY_DOWN, // Queries of a low rank have these three instead.
    ROLE_MLA_QUERY_NORM,
    ROLE_MLA_QUERY_UP,
    ROLE_MLA_LATENT,
    ROLE_MLA_NORM,
    ROLE_MLA_MAPS,
    ROLE_MLA_KEY_MAPS,
    ROLE_MLA_VALUE_MAPS,
    // The short convolution.
    ROLE_CONV_INPUT,
    ROLE_CONV,
    ROLE_CONV_BIAS,
    ROLE_CONV_OUTPUT,
    // KDA. Its convolution is in one tensor, or in three.
    ROLE_KDA_CONV,
    ROLE_KDA_QUERY_CONV,
    ROLE_KDA_KEY_CONV,
    ROLE_KDA_VALUE_CONV,
    ROLE_KDA_DECAY_IN,
    ROLE_KDA_DECAY_OUT,
    ROLE_KDA_DECAY_BIAS,
    ROLE_KDA_RATES,
    ROLE_KDA_BETA,
    ROLE_KDA_GATE_IN,
    ROLE_KDA_GATE_OUT,
    ROLE_KDA_NORM,
    // Linear attention. Its inputs are in one tensor, or in the two after that. So are Gated
    // DeltaNet's betas and steps.
    ROLE_LINEAR_INPUTS,
    ROLE_LINEAR_QKV,
    ROLE_LINEAR_GATES,
    ROLE_LINEAR_BETAS_STEPS,
    ROLE_LINEAR_BETAS,
    ROLE_LINEAR_STEPS,
    ROLE_LINEAR_CONV,
    ROLE_LINEAR_CONV_BIAS,
    ROLE_LINEAR_STEP_BIAS,
    ROLE_LINEAR_RATES,
    ROLE_LINEAR_SKIPS,
    ROLE_LINEAR_NORM,
    ROLE_LINEAR_OUTPUT,
    // An MLP, and the shared experts. The gates and the ups may be in one tensor.
    ROLE_GATE,
    ROLE_UP,
    ROLE_DOWN,
    ROLE_GATE_UP,
    ROLE_SHARED_GATE,
    ROLE_SHARED_UP,
    ROLE_SHARED_DOWN,
    ROLE_SHARED_GATE_UP,
    // MoE. Each expert has tensors of its own, or they are stacked.
    ROLE_ROUTER,
    ROLE_SHARED_ROUTER, // The shared experts' gate.
    ROLE_ROUTER_BIAS,
    ROLE_ROUTER_NORM,
    ROLE_EXPERTS_NORM,
    ROLE_EXPERTS_OUTPUT_NORM,
    ROLE_SHARED_OUTPUT_NORM,
    ROLE_EXPERT_SCALES,
    ROLE_TO_LATENT, // The maps around experts that work in a narrower space.
    ROLE_FROM_LATENT,
    ROLE_GATE_BIASES, // Of all the experts, as the next three are.
    ROLE_UP_BIASES,
    ROLE_DOWN_BIASES,
    ROLE_GATE_UP_BIASES, // Each gate's is followed by its up's.
    ROLE_EXPERT_GATE,
    ROLE_EXPERT_UP,
    ROLE_EXPERT_DOWN,
    ROLE_STACKED_GATE,
    ROLE_STACKED_UP,
    ROLE_STACKED_DOWN,
    ROLE_STACKED_GATE_UP,
    // Per-layer embeddings: the model's, and then a layer's.
    ROLE_PLE_TABLE,
    ROLE_PLE_PROJECTION,
    ROLE_PLE_NORM,
    ROLE_PLE_GATE,
    ROLE_PLE_OUTPUT,
    ROLE_PLE_OUTPUT_NORM,
    // A text encoder, which may have ROLE_POSITIONS too.
    ROLE_TOKEN_TYPES,
    ROLE_EMBEDDING_NORM,
    ROLE_POST_NORM, // After the feed-forward.
    // A classifier, which may lack the first two.
    ROLE_CLASSIFIER_DENSE,
    ROLE_CLASSIFIER_NORM,
    ROLE_CLASSIFIER,
    // A draft head, which takes a token's embedding and a hidden state side by side.
    ROLE_DRAFT_EMBEDDING_NORM,
    ROLE_DRAFT_HIDDEN_NORM,
    ROLE_DRAFT_PROJECTION, // To the hidden size: of those two in MTP, and of the features in
                           // EAGLE-3.
    ROLE_DRAFT_FINAL_NORM,
    ROLE_FEATURES_NORM, // Over all of EAGLE-3's features.
    ROLE_FEATURE_NORM,  // Over one of them.
    // An image encoder.
    ROLE_PATCHES,
    ROLE_LATER_PATCHES, // If a patch has two frames, GGUF keeps the second's weights apart.
    ROLE_PATCH_NORM,
    ROLE_POSITIONS,
    ROLE_AXIS_POSITIONS, // A table for a patch's column, and one for its row.
    ROLE_POOLED_BIAS,    // These two standardise the means of patches.
    ROLE_POOLED_SCALE,
    ROLE_POOLED_NORM,
    ROLE_PROJECTOR_NORM,
    ROLE_PROJECTOR_UP,
    ROLE_PROJECTOR,
} TensorRole;

// A size in a shape, which depends on the model and the layer.
typedef enum {
    DIM_NONE,
    DIM_ONE,
    DIM_TWO,
    DIM_THREE,
    DIM_HIDDEN,
    DIM_VOCABULARY,
    DIM_HEADS,
    DIM_KV_HEADS,
    DIM_QKV_HEADS, // Those of queries, keys and values together.
    DIM_HEAD,      // A head's size. In MLA, the latent and the shared key.
    DIM_QUERY,     // A head's size, and as much again if it has a gate.
    DIM_MIXED,     // All that a mixer gives its output matrix.
    DIM_LATENT,
    DIM_OWN_KEY,   // MLA's key, without the shared part.
    DIM_MLA_QUERY, // With it.
    DIM_QUERY_RANK,
    DIM_VALUE,
    DIM_KEY_VALUE, // DIM_OWN_KEY and DIM_VALUE.
    DIM_TAPS,
    DIM_CONVOLVED, // Linear attention's queries, keys and values.
    DIM_INPUTS,    // All of its inputs that are in the tensor.
    DIM_GROUP,     // The outputs of one of its groups.
    DIM_MLP,       // An MLP's width, or all the shared experts'.
    DIM_EXPERTS,
    DIM_EXPERT,       // An expert's width.
    DIM_EXPERT_INPUT, // The hidden size, or the experts' latent.
    DIM_PLE,          // A per-layer embedding's size.
    DIM_ALL_PLE,      // That of all the layers' together.
    DIM_PATCH,        // A patch's numbers.
    DIM_POSITIONS,
    DIM_TOKEN_TYPES,
    DIM_LABELS,
    DIM_MERGED, // The patches that become one row, side by side.
    DIM_PROJECTOR,
    DIM_TEXT,     // To an image encoder, the text model's hidden size.
    DIM_PAIR,     // Twice the hidden size.
    DIM_FEATURES, // The hidden states that an EAGLE-3 head takes, side by side.
    DIM_FEATURE,  // One of those.
    DIM_DRAFT_VOCABULARY,
    DIM_COUNT,
} Dimension;

typedef enum {
    // It has a bias: always, if the file holds one, or as the LayerShape says. In GGUF the last
    // three also go by the file.
    TENSOR_BIAS = 1 << 0,
    TENSOR_STORED_BIAS = 1 << 1,
    TENSOR_INPUT_BIAS = 1 << 2,
    TENSOR_OUTPUT_BIAS = 1 << 3,
    TENSOR_MLP_BIAS = 1 << 4,
    TENSOR_PAIRED = 1 << 5,    // Its rows are in RoPE's pairs, which GGUF may interleave.
    TENSOR_UNROUNDED = 1 << 6, // Too small to be worth rounding to FP8, though it may come so.
    TENSOR_NEVER_FP8 = 1 << 7,
    TENSOR_ANY_SHAPE = 1 << 8, // Files differ in its shape, but not in the order of its numbers.
    TENSOR_AT_TOP = 1 << 9,    // Its names lack the prefix of the model's body.
    // A stack of experts that safetensors hold in another order: each gate's row is followed by its
    // up's, and unless it is quantised each expert's matrix is transposed.
    TENSOR_WOVEN = 1 << 10,
    TENSOR_BY_GROUP = 1 << 11, // Linear attention's inputs are in a run of rows for each group.
    // A stack of experts whose matrices safetensors may hold transposed, as its shape then shows.
    // It counts as woven, though all of an expert's gates come before its ups.
    TENSOR_MAY_BE_TRANSPOSED = 1 << 12,
    TENSOR_TRANSPOSED = 1 << 13, // A projector that every file holds as [inputs][outputs].
    TENSOR_OFFSET = 1 << 14,     // A norm whose weights safetensors hold less 1.
    // Each half of a head turns by itself under RoPE: the first with a patch's column, and the
    // second with its row.
    TENSOR_AXIAL = 1 << 15,
    TENSOR_CLIPPED = 1 << 16,  // The file may give bounds for its inputs and outputs.
    TENSOR_CENTERED = 1 << 17, // It is a LayerNorm, even with no bias.
} TensorFlag;

// A name is less the model's prefix and the layer. One that ends in a dot is followed by "weight"
// or "bias", and # stands for an expert's number. A table ends with a zeroed row.
typedef struct {
    TensorRole role;
    const char *name; // As transformers has it in memory.
    const char *gguf;
    Dimension shape[4]; // The last is the columns, and the others together are the rows.
    Dimension cut;      // The axis along which ranks would share it out. DIM_NONE if each has all.
    unsigned flags;
} TensorSpec;

// Up to the first NULL. The first row that has a role is taken.
typedef const TensorSpec *TensorTables[8];

// How a family's published files begin a name, within a layer. The first that matches is taken, and
// a list ends with a zeroed one.
typedef struct {
    const char *usual;
    const char *own;
} TensorAlias;

static inline bool role_is_expert(TensorRole role) {
    return role >= ROLE_EXPERT_GATE && role <= ROLE_STACKED_GATE_UP;
}

static inline bool role_may_be_offset(TensorRole role) {
    return (role >= ROLE_FINAL_NORM && role <= ROLE_FEED_FORWARD_OUTPUT_NORM) ||
           role == ROLE_QUERY_NORM || role == ROLE_KEY_NORM;
}

// NULL if the family has no such tensor.
const TensorSpec *tensors_find(const TensorTables tables, TensorRole role);
