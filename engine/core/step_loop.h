// The engine's thread. It alone touches the schedulers and the device.
#pragma once

#include "engine/core/mailbox.h"

// Serves the mailbox until it is told to close.
void step_loop_run(Mailbox *mailbox, SharedDevices *shared, const Log *log);
