// A YAML file of settings, as vLLM takes one.
#pragma once

#include <jansson.h>

#include "config/base/bytes.h"
#include "config/base/status.h"

// Gives the one mapping in `text` as a JSON object, which the caller releases. A setting's own
// value keeps its spelling, so that a key such as 0123 or a revision such as 1.10 stays what was
// typed. Within a nested mapping, numbers and truth values become JSON's.
Status yaml_file_parse(Slice text, json_t **object, Error *error);
