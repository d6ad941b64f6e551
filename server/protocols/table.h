#pragma once

#include "server/output/protocol.h"

// NULL if no protocol has that path.
const Protocol *protocols_find(const char *path);
// In the shape of the protocol whose path begins `path`, or else in OpenAI's.
void protocols_write_error(const char *path, const ApiError *error, Bytes *out);
