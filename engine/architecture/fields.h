// What the readers of a model's configuration share, beyond config/base/field.h.
#pragma once

#include "config/base/field.h"

// Where most fields take null to mean the default, a few take it to mean "none".
bool field_is_null(const json_t *config, const char *name);

// The name under which `config` has a field that goes by two.
const char *field_either(const json_t *config, const char *preferred, const char *otherwise);

// A copy of `config`, for the caller to release, with `value` for the field if that is absent.
// Takes over `value`.
json_t *field_default(const json_t *config, const char *name, json_t *value);

// A positive number, where 0 means that it is absent.
Status field_option(const json_t *config, const char *name, double *value, Error *error);

// A width that a backend can take. The default is checked too, since it may have been worked out
// from other fields.
Status field_width(const json_t *config, const char *name, int32_t most, int32_t *width,
                   Error *error);

// A count from `least` to `most`. The message for a higher one says that the limit is Pagoda's.
Status field_count(const json_t *config, const char *name, int32_t least, int32_t most,
                   int32_t *count, Error *error);

// Refuses a field that is there, unless it is false.
Status field_off(const json_t *config, const char *name, Error *error);

// Refuses any word but `only`, which is also the default.
Status field_only(const json_t *config, const char *name, const char *only, Error *error);
