#include "engine/executor/adapters.h"

#include "engine/adapters/fit.h"

static Status fit_stages(const Runner *runner, const char *folder, Peft *peft, Adapter *adapter,
                         Error *error) {
    TRY(peft_open(folder, peft, error));
    for (int32_t i = 0; i < runner->stage_count; i++) {
        const Stage *stage = &runner->stages[i];
        AdapterBase base = {stage->architecture, stage->instance, &stage->weights};
        TRY(fit_adapter(&base, peft, &adapter->stages[i], error));
    }
    return fit_check_rest(peft, runner->vision != NULL, error);
}

Status runner_read_adapter(const Runner *runner, const char *folder, Adapter *adapter,
                           Error *error) {
    AUTO(peft_close) Peft peft = {0};
    Status status = fit_stages(runner, folder, &peft, adapter, error);
    return checkpoint_confirm(&peft.checkpoint, status, error);
}

void runner_load_adapter(Runner *runner, int32_t slot, const Adapter *adapter) {
    if (runner->slot_adapters[slot] == adapter->id) {
        return;
    }
    runner->slot_adapters[slot] = adapter->id;
    for (int32_t i = 0; i < runner->stage_count; i++) {
        const Bytes *own = &adapter->stages[i];
        op_load_adapter(runner->stages[i].instance, slot, own->data, own->length);
    }
}

size_t runner_adapter_bytes(const Runner *runner) {
    size_t bytes = 0;
    for (int32_t i = 0; i < runner->stage_count; i++) {
        bytes += runner->limits.adapters * runner->stages[i].limits.adapter_bytes;
    }
    return bytes;
}
