// How the devices' memory is spent: on which layers, on state, and on the KV pool. Stages that
// share a card, or the host, draw on one budget. A model whose weights can move is sized as if it
// were alone on its card, since the others can make way.
#pragma once

#include "engine/executor/runner.h"

// Gives each stage its layers, before any are loaded.
void runner_place_layers(Runner *runner, const Settings *settings);
// Refuses at once weights that could only fill a device, and fail after that.
Status runner_check_weights(const Runner *runner, const Settings *settings, Error *error);
// Has the engine make room for them all at once, if they are movable.
Status runner_expect_weights(const Runner *runner, Error *error);
// Once the weights are loaded: sets the slots of state, and may lower the default for sequences.
Status runner_size_state(Runner *runner, const Settings *settings, Error *error);
// Once everything else has its memory: sets the blocks and the longest sequence.
Status runner_size_kv(Runner *runner, const Settings *settings, Error *error);

// Once it is loaded: tells later models what it has taken of the host.
void runner_count_host_bytes(Runner *runner);

// A card or the host, with the sums over the stages that are on it.
typedef struct {
    bool is_accelerator;
    bool shares_host_memory;
    DeviceMemory memory;
    size_t usable; // What is free, less what --gpu-memory-utilization leaves to others.
    int32_t stage_count;
    size_t weight_bytes;
    size_t token_bytes;
    size_t state_bytes;
    size_t slab_bytes; // Once the runner has its `slab_blocks`.
} DeviceLoad;

// The one that `stage` is on, as it is now.
DeviceLoad runner_device(const Runner *runner, const Settings *settings, int32_t stage);

// Once the layers are placed, gives each its cache group and its row of the pool.
void runner_choose_groups(Runner *runner, const Settings *settings);
