#include "server/commands/columns.h"

#include <stdbool.h>
#include <stdlib.h>
#include <utf8proc.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"

static char *cell_text(const json_t *rows, size_t row, size_t column) {
    const json_t *cell = json_array_get(json_array_get(rows, row), column);
    return json_is_string(cell) ? memory_format("%s", json_string_value(cell))
                                : json_dumps(cell, JSON_ENCODE_ANY);
}

// On a terminal. jansson's strings are valid UTF-8.
static int width_of(const char *text) {
    int width = 0;
    for (utf8proc_int32_t character = 0; *text != '\0'; width += utf8proc_charwidth(character)) {
        text += utf8proc_iterate((const utf8proc_uint8_t *)text, -1, &character);
    }
    return width;
}

void columns_print(const json_t *rows) {
    size_t columns = json_array_size(json_array_get(rows, 0));
    int *widths = memory_allocate(columns, sizeof *widths);
    for (size_t cell = 0; cell < json_array_size(rows) * columns; cell++) {
        char *text = cell_text(rows, cell / columns, cell % columns);
        widths[cell % columns] = MAX(widths[cell % columns], width_of(text));
        free(text);
    }
    for (size_t cell = 0; cell < json_array_size(rows) * columns; cell++) {
        size_t column = cell % columns;
        bool last = column + 1 == columns;
        char *text = cell_text(rows, cell / columns, column);
        int padding = widths[column] - width_of(text);
        if (json_is_integer(json_array_get(json_array_get(rows, 1), column))) {
            printf("%*s%s", padding, "", text);
        } else {
            printf("%s%*s", text, last ? 0 : padding, "");
        }
        fputs(last ? "\n" : "  ", stdout);
        free(text);
    }
    free(widths);
}
