// --hf-overrides: an operator's changes to a model's configuration.
#pragma once

#include <jansson.h>

// A member of `overrides`, which may be NULL, replaces that of `config`. One that is the
// configuration of a part, such as text_config, is changed in the same way and not replaced.
void overrides_apply(json_t *config, const json_t *overrides);
