// The values of --device and --layer-split. Each parser's field is the whole of the Settings, since
// it stores a list and its length.
#pragma once

#include "config/settings.h"

OptionParser devices_parse, devices_parse_split;

// Whether the two lists agree.
Status devices_check(const Settings *settings, Error *error);
