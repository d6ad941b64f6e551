// Makes the host tier's copies while steps go on. Each direction has a *lane*: devices of its own,
// and a thread for each batch. A MESSAGE_WAKE follows whatever lets more be done.
//
// With no host tier it is NULL, and each of these does nothing.
#pragma once

#include "engine/core/mailbox.h"

typedef struct Offloader Offloader;

// Gives the dispatcher its tier. That must have no models yet.
Offloader *offloader_open(SharedDevices *shared, Dispatcher *dispatcher, Mailbox *mailbox,
                          const Log *log);
// Once the dispatcher has no models.
void offloader_close(Offloader *offloader);

// Gives each idle lane a batch. The devices must have been given all that has been decided.
void offloader_begin(Offloader *offloader);
// Ends those that are done, after which the dispatcher must plan. It fails only if a device has.
Status offloader_end(Offloader *offloader, Error *error);
// Waits for the copies of a model whose blocks are about to move, or with NULL for all that read.
void offloader_make_way(Offloader *offloader, const EngineModel *model);
