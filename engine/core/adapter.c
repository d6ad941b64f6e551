// From an adapter's name to its weights in host memory.
#include <stdlib.h>

#include "engine/adapters/peft.h"
#include "engine/core/model.h"
#include "engine/core/open.h"
#include "engine/executor/adapters.h"

static Status check_folder(const char *folder, const Settings *settings, Error *error) {
    (void)settings;
    return peft_check_folder(folder, error);
}

Status adapter_fetch(const Settings *settings, const char *source, char **path, Error *error) {
    static const HubCheck check = {.folder = check_folder};
    return error_wrap(error, hub_resolve_adapter(settings, source, &check, path, error), "%s",
                      source);
}

static Status read_adapter(const EngineModel *model, const char *source, Adapter *adapter,
                           Error *error) {
    if (model->rules.info.max_loras == 0) {
        return error_set(error, STATUS_UNSUPPORTED, "adapters need --enable-lora");
    }
    AUTO_FREE char *folder = NULL;
    TRY(adapter_fetch(model->settings, source, &folder, error));
    return error_wrap(error, runner_read_adapter(&model->parts.runner, folder, adapter, error),
                      "%s", source);
}

Status adapter_load(EngineModel *model, const char *source, Adapter **adapter, Error *error) {
    Adapter *loaded = memory_allocate(1, sizeof *loaded);
    Status status = read_adapter(model, source, loaded, error);
    if (status != STATUS_OK) {
        adapter_free(loaded);
        return status;
    }
    loaded->id = ++model->adapters_loaded;
    loaded->key = block_key_random();
    *adapter = loaded;
    return STATUS_OK;
}

void adapter_free(Adapter *adapter) {
    for (size_t i = 0; adapter != NULL && i < COUNT_OF(adapter->stages); i++) {
        bytes_free(&adapter->stages[i]);
    }
    free(adapter);
}

size_t adapter_bytes(const Adapter *adapter) {
    size_t bytes = 0;
    for (size_t i = 0; i < COUNT_OF(adapter->stages); i++) {
        bytes += adapter->stages[i].length;
    }
    return bytes;
}
