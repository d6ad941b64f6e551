// The list of modules by which sentence-transformers describes a model.
#pragma once

#include <jansson.h>

#include "config/base/status.h"

#define MODULES_FILE "modules.json"
#define MODULES_WHOLE_FILE "config_sentence_transformers.json"
#define MODULES_TRANSFORMER_FILE "sentence_bert_config.json"

// An array of objects, each with a `type` and a `path`, which is empty or names a folder in
// `folder`. The caller releases it. It is NULL if there is no such file.
Status modules_read(const char *folder, json_t **modules, Error *error);
