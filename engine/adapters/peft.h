// A LoRA adapter as PEFT saves it: a folder with adapter_config.json and
// adapter_model.safetensors. It is read without regard to any model.
#pragma once

#include "config/base/memory.h"
#include "engine/load/checkpoint.h"

enum {
    PEFT_MAX_PATTERNS = 2048, // In rank_pattern, and in alpha_pattern.
};

typedef struct PeftPatterns PeftPatterns;

// One adapted linear layer.
typedef struct {
    char *name;   // As in the model that was trained, such as model.layers.0.mlp.up_proj.
    HostTensor a; // [rank][inputs]
    HostTensor b; // [outputs][rank]
    bool is_taken;
    float scale; // Once it is taken.
} PeftModule;

// Zeroed, it is closed.
typedef struct {
    Checkpoint checkpoint;
    PeftPatterns *ranks;
    PeftPatterns *alphas;
    bool uses_rslora;
    ARRAY_OF(PeftModule) modules;
    json_t *places; // The index of each module, by its peft_short_name.
    // Beside an adapter of the head, PEFT saves the base's own head and embedding. Here is the name
    // of each such tensor, by its module's short name.
    json_t *copies;
} Peft;

// Refuses every variant whose result is not weights * x + scale * B * A * x. The caller closes it
// even if this fails, and confirms the checkpoint once it has read the tensors.
Status peft_open(const char *folder, Peft *peft, Error *error);
void peft_close(Peft *peft);
// Judges the configuration alone.
Status peft_check_folder(const char *folder, Error *error);

// Less all that depends on the class that held the text model: layers.0.mlp.up_proj, or lm_head.
const char *peft_short_name(const char *name);
// NULL if the adapter has no module of that short name.
PeftModule *peft_find(const Peft *peft, const char *short_name);
// Finds its scale, and checks its rank against the configuration.
Status peft_take(const Peft *peft, PeftModule *module, Error *error);
