// Sets a runner up for the speculation that the settings ask for.
#pragma once

#include "engine/executor/runner.h"

// Once the devices are open. Drafts change only how fast a reply comes, so where a method cannot be
// used with this model or device, it logs why and the model is served without.
Status speculation_open(Runner *runner, const Settings *settings, Error *error);
// Once the runner knows its rows and sequences. `is_on_card` is of its slowest device.
void speculation_choose_limits(Runner *runner, const Settings *settings, bool is_on_card);
void speculation_log(const Runner *runner, const Log *log);
