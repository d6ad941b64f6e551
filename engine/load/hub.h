// Finds a model's files, and downloads them into the Hugging Face cache when it must.
#pragma once

#include "config/settings.h"

// Before the program has a second thread.
void hub_start(void);

// The settings' model is a folder, a GGUF file, "org/name" or "org/name:TAG". The caller frees
// `*path`, a folder or a GGUF file. A model that is in the cache is used as it stands there, so a
// restart neither needs the network nor changes the weights. For LOAD_FORMAT_DUMMY a folder may
// lack them.
Status hub_resolve(const Settings *settings, LoadFormat format, char **path, Error *error);

// The same, with the weights, but unless offline it asks the hub for the revision's newest commit.
Status hub_pull(const Settings *settings, char **path, Error *error);
