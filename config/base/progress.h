// How far a long job has got: a bar on a terminal, and elsewhere a log line now and then.
#pragma once

#include "config/base/log.h"

// Whether to show it again, this many seconds after the last time.
bool progress_is_due(const Log *log, double elapsed, bool finished);

// `share` is from 0 to 1. `figures` follow the percentage.
void progress_show(const Log *log, const char *job, double share, const char *figures);

// Takes the bar off the terminal.
void progress_clear(const Log *log);
