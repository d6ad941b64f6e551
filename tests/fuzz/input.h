// Turns a fuzzer's input into what a parser reads: texts, and files.
#pragma once

#include <stdint.h>

#include "config/base/bytes.h"

// Each file in targets/ defines this.
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

// Takes the bytes up to the next NUL, or all that are left, and skips the NUL.
Slice input_take(Slice *input);
// Takes the last byte, or gives 0.
uint8_t input_take_last(Slice *input);

// Writes a file of `contents` and `zeros` more bytes, or removes it if there would be none. Returns
// its path, which lasts until the next call.
const char *input_write(const char *name, Slice contents, size_t zeros);
// Where those files are.
const char *input_folder(void);
