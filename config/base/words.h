// Short lists of words, each written as one string with a space between every two.
#pragma once

#include "config/base/bytes.h"

bool words_have(const char *words, Slice word);
