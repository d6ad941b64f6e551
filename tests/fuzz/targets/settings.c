// Input: a file of settings, and then arguments, with a NUL before each. The file is also
// read as a models file.
#include <stdlib.h>

#include "config/base/memory.h"
#include "config/models.h"
#include "tests/fuzz/input.h"

enum {
    MOST_ARGUMENTS = 32,
};

static void read_as_models(char *path) {
    char *arguments[] = {"--models", path, "--log-level=error", NULL};
    AUTO(settings_free) Settings settings = {0};
    INVARIANT(settings_read(arguments, (char *[]){"HF_TOKEN=none", NULL}, &settings, &(Error){0}) ==
              STATUS_OK);
    AUTO(models_free) ModelEntries entries = {0};
    Status status = models_read(&settings, &entries, &(Error){0});
    INVARIANT((status == STATUS_OK) == (entries.count > 0));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    Slice input = {(const char *)data, size};
    char *path = memory_format("%s", input_write("config.yaml", input_take(&input), 0));
    char *arguments[MOST_ARGUMENTS + 3] = {0};
    size_t count = 0;
    while (count < MOST_ARGUMENTS && input.length > 0) {
        Slice word = input_take(&input);
        arguments[count++] = memory_format("%.*s", (int)word.length, word.data);
    }
    // Last, so that no other file is read, and nothing is logged.
    arguments[count++] = memory_format("--config=%s", path);
    arguments[count++] = memory_format("--log-level=error");
    Settings settings;
    if (settings_read(arguments, (char *[]){"HF_TOKEN=none", NULL}, &settings, &(Error){0}) ==
        STATUS_OK) {
        INVARIANT(settings.models != NULL ||
                  (settings.model != NULL && settings.served_model_names[0] != NULL));
    }
    settings_free(&settings);
    read_as_models(path);
    while (count > 0) {
        free(arguments[--count]);
    }
    free(path);
    return 0;
}
