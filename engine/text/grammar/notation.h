// Some models write a tool's arguments in a notation of their own, in which names and strings stand
// between markup, with no escapes.
#pragma once

#include <stdbool.h>

// Each member is markup, as rule_markup takes it.
typedef struct {
    const char *before_name;
    const char *after_name;
    const char *before_string;
    const char *after_value; // Where it `nests`, only a string has this.
    const char *reserved;    // What no string may hold, as words. `after_value` holds one of them.
    // If so, it is JSON at any depth but for its names and strings. If not, it is for the outermost
    // object alone, which has no brackets or commas, and in which any value but a string is JSON.
    bool nests;
} Notation;
