// Rewrites text before it is cut into words.
#pragma once

#include "engine/text/tokenizer/description.h"

// Runs the normalizers in turn on `text`, which is valid UTF-8 and not empty. Whatever is made
// from an untrusted byte is untrusted.
void normalizer_run(const Normalizer *normalizers, size_t count, MarkedText *text);
