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

const HubCheck adapter_hub_check = {.folder = check_folder};

static Status read_adapter(const EngineModel *model, const char *source, Adapter *adapter,
                           Error *error) {
    if (model->rules.info.max_loras == 0) {
        return error_set(error, STATUS_UNSUPPORTED, "adapters need --enable-lora");
    }
    AUTO_FREE char *folder = NULL;
    TRY(hub_resolve_adapter(model->settings, source, &adapter_hub_check, &folder, error));
    return runner_read_adapter(&model->parts.runner, folder, adapter, error);
}

Status adapter_load(EngineModel *model, const char *source, Adapter **adapter, Error *error) {
    Adapter *loaded = memory_allocate(1, sizeof *loaded);
    Status status = read_adapter(model, source, loaded, error);
    if (status != STATUS_OK) {
        adapter_free(loaded);
        return error_wrap(error, status, "%s", source);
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
