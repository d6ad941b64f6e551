// A list of web origins, such as https://chat.example: in JSON as for vLLM, or with commas between.
#pragma once

#include "config/options.h"

// Checks each origin, and stores the list's text.
OptionParser origins_parse;
// `list` may be NULL, which has none. `*` in it stands for any.
bool origins_include(const char *list, const char *origin);
