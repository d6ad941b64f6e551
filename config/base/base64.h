#pragma once

#include "config/base/bytes.h"

// Appends what `text` stands for. False if it is empty, or not base64 with its padding. White space
// is passed over.
bool base64_decode(Slice text, Bytes *bytes);
// Appends `data`, which is not empty, with padding and on one line.
void base64_encode(Slice data, Bytes *text);
