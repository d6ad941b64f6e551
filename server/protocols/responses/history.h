// What requests take from the store: earlier turns, single items, and whole responses.
#pragma once

#include "server/output/protocol.h"

#define RESPONSE_ID_PREFIX "resp_"

// Whether the rest of a path could be a response's id, and not another of OpenAI's routes.
bool history_is_id(const char *text);
// An item's id says which response has it, and where.
void history_write_item_id(const char *prefix, const char *response_id, size_t index, Bytes *out);

// Appends to the list `earlier` the items that `previous_response_id` stands for, and to `own`
// those of `input`, with each reference replaced by its item.
Status history_gather(ParseContext context, const json_t *body, json_t *earlier, json_t *own,
                      ApiError *error);

// GET and DELETE /v1/responses/ID. Each appends its reply to `out`.
Status history_get(struct ResponseStore *store, int32_t tenant, const char *id, Bytes *out,
                   ApiError *error);
Status history_delete(struct ResponseStore *store, int32_t tenant, const char *id, Bytes *out,
                      ApiError *error);
