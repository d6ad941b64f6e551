// Mends what JSON allows, and other servers take, but jansson refuses.
#pragma once

#include "config/base/bytes.h"

// Half of a surrogate pair, as a client leaves when it cuts a string short, becomes U+FFFD. An
// integer past 64 bits keeps 15 digits, or if it is a seed becomes a smaller one that depends on
// them all. No byte moves. Returns whether anything changed.
bool json_repair(Bytes *text);
