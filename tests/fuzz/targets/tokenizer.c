// Input: tokenizer.json, tokenizer_config.json, tiktoken.model and a text, with NULs between.
#include "tests/fuzz/exercise.h"
#include "tests/fuzz/input.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    Slice input = {(const char *)data, size};
    input_write("tokenizer.json", input_take(&input), 0);
    input_write("tokenizer_config.json", input_take(&input), 0);
    input_write("tiktoken.model", input_take(&input), 0);
    exercise_tokenizer(input_folder(), input);
    return 0;
}
