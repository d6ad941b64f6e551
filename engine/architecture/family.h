// What a family's file in engine/models/ holds: tables of its keys and of its tensors, and a
// function that lists its layers. Whatever reads or writes a model's files goes by these.
#pragma once

#include "engine/architecture/keys.h"
#include "engine/architecture/tensors.h"

typedef struct VisionFamily VisionFamily;

// How llama.cpp's converter writes the family.
typedef struct {
    const char *name;     // general.architecture
    const char *marker;   // Where families share a name, the key that is not 0 in this one's files.
    const char *moe_name; // If a model with experts has another.
    // In a hybrid, the word in layer_types for a layer whose count of KV heads is 0.
    const char *recurrent_type;
    bool interleaves_pairs; // In the rows of queries and keys: see gguf_tensors.h.
    bool takes_divisors;    // Whether llama.cpp reads GGUF_ROPE_DIVISORS.
    bool joins_gate_up;     // Gates and ups are one tensor, as in transformers.
    bool tiles_heads;       // As LinearLayout.is_tiled says.
    bool has_mtp;           // The last layers may be an MTP head, which is passed over.
    bool keeps_lists;       // A key whose layers differ reaches `read` as a list.
    bool untruncated_yarn;  // YaRN's `truncate` is false unless the file says otherwise.
    double yarn_unit; // GGUF_YARN_WEIGHT for an mscale_all_dim of 1, or 0 if the files have none.
    // Completes the configuration with what no key of the tables gives. May be NULL.
    Status (*read)(const Checkpoint *checkpoint, Error *error);
    // The other way, on what gguf_config_write is about to take. May be NULL.
    void (*describe)(const Architecture *architecture, json_t *fields, json_t *entries);
    // Refuses a model that the file could not describe. May be NULL.
    Status (*check)(const Architecture *architecture, Error *error);
} GgufFamily;

// Where a family's safetensors have the head that predicts a further token (MTP).
typedef struct {
    // If NULL, the head is one more layer after the model's last, as it always is in GGUF. Or else
    // its names begin with this, and only its layer's own have a number, 0.
    const char *prefix;
    const TensorSpec *tensors; // Besides its layer's.
} MtpLayout;

struct Family {
    const char *name;         // model_type
    const char *other_name;   // Of the very same architecture. May be NULL.
    ModelShape defaults;      // What transformers gives the keys that are absent.
    bool is_tied;             // The default of tie_word_embeddings.
    const char *activation;   // The one hidden_act that it takes, if that is not silu.
    bool reads_layer_configs; // list_layers judges per_layer_config.
    bool is_encoder;          // It can only pool, and list_layers judges its activation.
    // How its rerankers that answer by a token are asked, as a Jinja template. May be NULL.
    const char *pair_template;
    KeyTables keys;
    TensorTables tensors;
    const TensorAlias *aliases; // May be NULL.
    const char *layer_prefix;   // Before a layer's number, if that is not "layers".
    // Fills in `layers`, once the keys have been read.
    Status (*list_layers)(const json_t *config, Architecture *architecture, Error *error);
    GgufFamily gguf;
    const MtpLayout *mtp; // May be NULL.

    // A wrapper has another family inside it, under text_config, whose tables and layers these are.
    // It has only a name, `is_tied` and the following.
    const char *text_type;      // If text_config does not say.
    const VisionFamily *vision; // NULL if its encoder is not supported: it is then served as text.
};

static inline const char *family_layer_prefix(const Family *family) {
    return family->layer_prefix != NULL ? family->layer_prefix : "layers";
}
