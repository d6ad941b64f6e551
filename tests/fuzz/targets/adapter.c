// Input: adapter_config.json and the header of adapter_model.safetensors, with a NUL between. Its
// last byte is how many KiB of zeros follow, as the weights. The base is a small Llama.
#include <endian.h>

#include "engine/executor/adapters.h"
#include "engine/load/safetensors.h"
#include "tests/fuzz/input.h"

static Settings settings;
static Runner runner;

static void open_model(void) {
    static char *arguments[] = {"m",
                                "--device=cpu",
                                "--threads=1",
                                "--load-format=dummy",
                                "--enable-lora",
                                "--kv-cache-tokens=64",
                                "--log-level=error",
                                NULL};
    input_write(
        "config.json",
        slice_of("{\"model_type\": \"llama\", \"hidden_size\": 16, \"vocab_size\": 8,"
                 " \"num_attention_heads\": 1, \"num_hidden_layers\": 1, \"rms_norm_eps\": 1e-5,"
                 " \"intermediate_size\": 8, \"max_position_embeddings\": 64}"),
        0);
    Error error;
    INVARIANT(settings_read(arguments, (char *[]){NULL}, &settings, &error) == STATUS_OK);
    INVARIANT(runner_open(&runner, input_folder(), &settings, &error) == STATUS_OK);
    INVARIANT(runner_load(&runner, &settings, &error) == STATUS_OK);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (runner.model == NULL) {
        open_model();
    }
    Slice input = {(const char *)data, size};
    size_t zeros = (size_t)input_take_last(&input) << 10;
    input_write(ADAPTER_CONFIG_FILE, input_take(&input), 0);
    AUTO_FREE Bytes file = {0};
    bytes_append(&file, &(uint64_t){htole64(input.length)}, sizeof(uint64_t));
    bytes_append(&file, input.data, input.length);
    input_write(ADAPTER_FILE, bytes_slice(&file), zeros);

    Adapter adapter = {0};
    Error error = {0};
    Status status = runner_read_adapter(&runner, input_folder(), &adapter, &error);
    INVARIANT(status == STATUS_OK ? adapter.stages[0].length <= runner.limits.adapter_bytes
                                  : error.message[0] != '\0');
    bytes_free(&adapter.stages[0]);
    return 0;
}
