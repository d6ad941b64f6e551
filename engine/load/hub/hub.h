// Finds a model's files, and downloads them into the Hugging Face cache when it must.
#pragma once

#include "config/settings.h"
#include "engine/load/gguf/gguf.h"

// Judges a model by a folder that has its small files, or by a GGUF file's first bytes. No weights
// are fetched unless it passes.
typedef struct {
    Status (*folder)(const char *folder, const Settings *settings, Error *error);
    GgufCheck *gguf;
} HubCheck;

// The settings' model is a folder, a GGUF file, "org/name" or "org/name:TAG". The caller frees
// `*path`, a folder or a GGUF file. A model that is in the cache is used as it stands there, so a
// restart neither needs the network nor changes the weights. For LOAD_FORMAT_DUMMY a folder may
// lack them.
Status hub_resolve(const Settings *settings, LoadFormat format, const HubCheck *check, char **path,
                   Error *error);

// As hub_resolve, but it fetches no safetensors, and says whether the cache lacks those of a model
// from the hub.
Status hub_survey(const Settings *settings, const HubCheck *check, char **path, bool *lacks_weights,
                  Error *error);

// As hub_resolve with the weights, but unless offline it asks the hub for the revision's newest
// commit, and fetches again any file whose size is not the hub's.
Status hub_pull(const Settings *settings, const HubCheck *check, char **path, Error *error);

// As hub_resolve, for a LoRA adapter in a folder, "org/name" or "org/name@REVISION". The message
// does not repeat the source.
Status hub_resolve_adapter(const Settings *settings, const char *source, const HubCheck *check,
                           char **path, Error *error);
