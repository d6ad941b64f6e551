// Keeps track of untrusted bytes while text is cut up and rewritten.
#pragma once

#include "engine/text/text.h"

// Whether any byte in `range` is untrusted. Takes logarithmic time.
bool marks_touch(const MarkedText *text, ByteRange range);
// Moves `range` on to the next place after it where trusted text spells `word`, if there is one.
bool marks_find_trusted(const MarkedText *text, Slice word, ByteRange *range);
// Appends a range of `from` to `to`, with its marks.
void marks_copy(const MarkedText *from, ByteRange range, MarkedText *to);
