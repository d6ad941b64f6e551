// The models that a server is to have: those of the models file, or else the one that it was given.
#pragma once

#include "config/settings.h"

enum {
    MODELS_VERSION = 1,
    MODELS_MAX = 256,
};

typedef struct {
    // The server's, and the entry's over them. `served_model_names` has its name, then its aliases.
    Settings settings;
    // All that the entry says but its aliases and adapters. Equal recipes load the same model.
    json_t *recipe;
} ModelEntry;

// In the file's order. No two models, aliases or adapters have one name.
typedef ARRAY_OF(ModelEntry) ModelEntries;

// `server` must outlive the entries. Leaves them empty if it fails, and else with one at least.
Status models_read(const Settings *server, ModelEntries *entries, Error *error);
void models_free(ModelEntries *entries);
// An entry that is zeroed needs none, so one may be moved out of its list.
void model_entry_free(ModelEntry *entry);
