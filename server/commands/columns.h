#pragma once

#include <jansson.h>

// Prints a list of rows as aligned columns. Each row is a list of strings and integers, and the
// first holds the headings.
void columns_print(const json_t *rows);
