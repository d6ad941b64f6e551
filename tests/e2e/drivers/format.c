// Converts standard input for test_formats.py: `unpack FORMAT` writes its float32 numbers.
#include <stdio.h>
#include <string.h>

#include "config/base/status.h"
#include "kernels/formats/block.h"

int main(int count, char **arguments) {
    INVARIANT(count == 3 && strcmp(arguments[1], "unpack") == 0);
    Format format = 0;
    while (strcmp(format_name(format), arguments[2]) != 0) {
        format++;
        INVARIANT((int)format < FORMAT_COUNT);
    }
    size_t size = format_block_size(format);
    float values[BLOCK_MAX_SIZE];
    char packed[sizeof values];
    while (fread(packed, format_bytes(format, size), 1, stdin) == 1) {
        format_unpack(format, packed, size, values);
        fwrite(values, sizeof *values, size, stdout);
    }
    return 0;
}
