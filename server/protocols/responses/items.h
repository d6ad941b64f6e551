// Translates a conversation's items to the chat form's messages. What an item becomes never depends
// on a later turn, so a conversation's prompt only grows.
#pragma once

#include "server/protocols/responses/toolbox.h"

// Adds to the chat form's `messages`, its `reasoning_effort` if an item sets that, and the toolbox.
// A message names an item by its index in `own`.
Status items_translate(const json_t *earlier, const json_t *own, Toolbox *toolbox, json_t *chat,
                       Error *error);
