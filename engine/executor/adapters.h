// A runner's LoRA adapters. Each waits in host memory, and is copied to a slot on every stage's
// device when a step needs it there.
#pragma once

#include "engine/executor/runner.h"
#include "kvcache/block_key.h"

typedef struct Adapter Adapter;

struct Adapter {
    uint64_t id;  // From 1. No other of its model has had it.
    BlockKey key; // Random, so that no other adapter or version has its blocks' keys.
    Bytes stages[SETTINGS_MAX_DEVICES]; // As kernels/lora.h lays them out.
};

// Fills in the zeroed `stages`, which the caller frees even if this fails. Any thread may call it,
// while the runner is in use.
Status runner_read_adapter(const Runner *runner, const char *folder, Adapter *adapter,
                           Error *error);
// Before a plan. It does nothing if the slot has the adapter already.
void runner_load_adapter(Runner *runner, int32_t slot, const Adapter *adapter);
// Of all the slots, on all the devices.
size_t runner_adapter_bytes(const Runner *runner);
