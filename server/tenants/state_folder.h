// The folder for what a server must keep and has no other place for: --state-dir, or its default.
#pragma once

#include "config/settings.h"

// The caller frees it. It may not exist yet.
char *state_folder_choose(const Settings *settings);
// Makes a folder and those above it. Sets errno if it cannot.
bool state_folder_make(const char *path);
