// Input: the files that sentence-transformers keeps beside a small BERT, with NULs between.
#include <sys/stat.h>

#include "config/base/memory.h"
#include "engine/load/modules.h"
#include "engine/models/model.h"
#include "tests/fuzz/input.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    Slice input = {(const char *)data, size};
    input_write("config.json",
                slice_of("{\"model_type\": \"bert\", \"hidden_size\": 16, \"vocab_size\": 8,"
                         " \"num_attention_heads\": 1, \"num_hidden_layers\": 1}"),
                0);
    input_write(MODULES_FILE, input_take(&input), 0);
    input_write(MODULES_WHOLE_FILE, input_take(&input), 0);
    input_write(MODULES_TRANSFORMER_FILE, input_take(&input), 0);
    for (int module = 1; module <= 2; module++) {
        AUTO_FREE char *folder = memory_format("%s/%d", input_folder(), module);
        AUTO_FREE char *name = memory_format("%d/config.json", module);
        mkdir(folder, S_IRWXU);
        input_write(name, input_take(&input), 0);
    }
    Model *model = NULL;
    Error error = {0};
    Status status = model_open_with(input_folder(), "BF16", &(Settings){0}, &model, &error);
    INVARIANT(status == STATUS_OK ? model->architecture.pooler.width > 0
                                  : error.message[0] != '\0');
    model_free(model);
    return 0;
}
