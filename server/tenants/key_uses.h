// When each key was last used, on any route. A thread of its own writes that to the ledger at once,
// and then at most every ten seconds.
#pragma once

#include <jansson.h>

#include "config/base/log.h"
#include "config/base/status.h"

typedef struct KeyUses KeyUses;

// With no ledger, `location` is NULL, and the times are only remembered. It and `log` must outlive
// the result.
KeyUses *key_uses_open(const char *location, const Log *log);
// Saves what remains.
void key_uses_close(KeyUses *uses);

// `account` is the name of the key's. Never waits for the database.
void key_uses_note(KeyUses *uses, const char *account, double time);

// Each adds to `times`, an object that has a time in ISO 8601 for the name of each key's account.
// The later of two counts. Any thread may call them, but the second waits for the database.
void key_uses_recall(KeyUses *uses, json_t *times);
Status key_uses_read(const char *location, json_t *times, Error *error);
