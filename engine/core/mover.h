// Carries out the dispatcher's transfers, each on a thread of its own, while steps go on.
#pragma once

#include "engine/core/mailbox.h"

// Start with the first three set.
typedef struct {
    SharedDevices *shared;
    Mailbox *mailbox;
    const Log *log;
    bool is_busy;
    pthread_t thread;
    MemoryTransfer transfer;
    Status status;
    Error error;
    int32_t grown;
    size_t pinned_bytes;
    bool *is_backed; // By slab.
} Mover;

// No queued work may touch what it is to move. A MESSAGE_MOVED follows.
void mover_begin(Mover *mover, const MemoryTransfer *transfer);
// Once that has come. The outcome is then in `status`, `error` and `grown`.
void mover_end(Mover *mover);
// Gives up the slabs that still have memory.
void mover_close(Mover *mover);
