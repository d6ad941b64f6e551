// A one-layer Llama in the test's scratch folder, for a test to alter and then open.
#pragma once

#include <jansson.h>

#include "config/base/bytes.h"
#include "engine/models/model.h"
#include "tests/unit/quoted_json.h"
#include "tests/unit/scratch.h"

typedef struct {
    json_t *config;
    json_t *header; // Of model.safetensors.
    Bytes data;
} ModelFolder;

// Writes config.json and model.safetensors.
ModelFolder model_folder_create(void);
void model_folder_destroy(ModelFolder *folder);

// Each of these changes one file. They take JSON as quoted_json.h does.
void model_folder_configure(ModelFolder *folder, const char *changes);
void model_folder_alter_header(ModelFolder *folder, const char *changes);
// In bf16, with every byte `fill`.
void model_folder_add_tensor(ModelFolder *folder, const char *name, int rows, int columns,
                             char fill);
void model_folder_write_json(const char *name, const char *text);

// The bytes of model.safetensors.
Bytes model_folder_weights(const ModelFolder *folder);

ModelShape model_folder_expect_shape(void);
// The model must fail to open, with `words` in the message.
void model_folder_expect_refusal(const char *words);
