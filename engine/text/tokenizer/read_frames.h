// Reads a post-processor of tokenizer.json: the tokens that go around one text, and around a pair.
#pragma once

#include <jansson.h>

#include "engine/text/tokenizer/description.h"

// Each sets `before`, `after` and `pair`.
Status frames_read_template(const json_t *step, TokenizerDescription *description, Error *error);
Status frames_read_bert(const json_t *step, TokenizerDescription *description, Error *error);
Status frames_read_roberta(const json_t *step, TokenizerDescription *description, Error *error);
