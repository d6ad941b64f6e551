// Reads the model of tokenizer.json: its vocabulary, and how a word is spelt with it.
#pragma once

#include <jansson.h>

#include "engine/text/tokenizer/description.h"

// What a description borrows, beside the file's JSON. It is empty when zeroed.
typedef struct {
    json_t *ids; // By spelling.
    Slice *spellings;
    Merge *merges;
    double *scores;
} ModelTables;

Status tokenizer_read_model(const json_t *model, ModelTables *tables,
                            TokenizerDescription *description, Error *error);
// Takes the spellings from `tables->ids`, which the caller has filled.
Status tokenizer_read_spellings(ModelTables *tables, TokenizerDescription *description,
                                Error *error);
void model_tables_free(ModelTables *tables);
