// The LoRA adapters that settings name. They are kept as a JSON object, which has for each name an
// object with its "path" and, if it belongs to one, its "tenant".
#pragma once

#include <jansson.h>

#include "config/options.h"

enum {
    ADAPTERS_MAX = 1024, // Of a server.
};

// Adds one, which is given as a path or as such an object.
Status adapters_add(json_t *adapters, const char *name, const json_t *adapter, Error *error);

// The `parse` and `parse_more` of --lora-modules.
OptionParser adapters_parse_first, adapters_parse_next;
