// How hard a model is asked to reason, as variables of its template.
#pragma once

#include <jansson.h>

enum {
    EFFORT_COUNT = 7,
    EFFORTS_USUAL = 7 << 2, // Low, medium and high.
};

typedef unsigned Efforts; // A bit for each of effort_names.

// From the least to the most.
extern const char *const effort_names[EFFORT_COUNT];

// `effort` is a boolean or a name, and anything else sets nothing. Of the names above, one that is
// not `known` becomes the nearest that is.
void effort_set(json_t *variables, json_t *effort, Efforts known);
