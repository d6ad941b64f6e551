// Decides whether a model pools, and how: by --runner, --convert and --pooler-config, then by the
// files of sentence-transformers, and then by its configuration.
#pragma once

#include "engine/architecture/architecture.h"

// Fills in the architecture's `pooler` and `head`, and may shorten its context.
Status pooling_read(const char *path, const Checkpoint *checkpoint, const Settings *settings,
                    Architecture *architecture, Error *error);
// Whether or not that succeeded.
void pooling_free(Architecture *architecture);

// As in "MEAN, to an embedding of 384 dimensions, normalised".
void pooling_describe(const Pooler *pooler, Bytes *text);
