// Input: config.json, generation_config.json, preprocessor_config.json, the index and a file's
// header, with NULs between. Its last byte is how many KiB of zeros follow, as the weights.
#include <endian.h>

#include "tests/fuzz/exercise.h"
#include "tests/fuzz/input.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    Slice input = {(const char *)data, size};
    size_t zeros = (size_t)input_take_last(&input) << 10;
    input_write("config.json", input_take(&input), 0);
    input_write("generation_config.json", input_take(&input), 0);
    input_write("preprocessor_config.json", input_take(&input), 0);
    Slice index = input_take(&input);
    input_write("model.safetensors.index.json", index, 0);

    // A header is given its length, which few mutations would keep right. The rest is a whole file.
    Bytes file = {0};
    if (input.length > 0 && input.data[0] == '{') {
        bytes_append(&file, &(uint64_t){htole64(input.length)}, sizeof(uint64_t));
    }
    bytes_append(&file, input.data, input.length);
    input_write(index.length > 0 ? "model.safetensors" : "shard", slice_of(""), 0);
    input_write(index.length > 0 ? "shard" : "model.safetensors", bytes_slice(&file), zeros);
    bytes_free(&file);
    exercise_model(input_folder());
    exercise_encoder(input_folder(), NULL);
    return 0;
}
