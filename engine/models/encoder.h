// What the families of text encoders share.
#pragma once

#include "engine/architecture/family.h"
#include "engine/architecture/fields.h"

enum {
    ENCODER_MAX_CONTEXT = 1 << 16, // A step must hold a whole input.
};

extern const ConfigKey ENCODER_KEYS[];

// Makes every layer like `layer`, with attention that sees both ways.
Status encoder_repeat(LayerShape layer, Architecture *architecture, Error *error);
