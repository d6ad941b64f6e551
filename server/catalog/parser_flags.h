// --tool-call-parser and --reasoning-parser may name a parser of vLLM's, or of a plugin, that is
// not among Pagoda's. Most such are other names for a syntax that Pagoda finds in the template. So
// the template decides, and the name is refused only where that shows no syntax that Pagoda has.
#pragma once

#include "server/chat/dialect.h"

// Each is NULL unless it is such a name.
typedef struct {
    const char *calls;
    const char *reasoning;
} ParserFlags;

// Moves such names out of `settings`, and refuses any other that is not Pagoda's.
Status parser_flags_defer(Settings *settings, ParserFlags *deferred, Error *error);
Status parser_flags_confirm(const ParserFlags *deferred, const Dialect *dialect, Error *error);
