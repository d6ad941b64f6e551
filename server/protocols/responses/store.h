// The responses that can be read again or continued. They are in memory alone, and a tenant reaches
// only its own. Any thread may use the store.
#pragma once

#include <stdint.h>

#include "config/base/bytes.h"

typedef struct ResponseStore ResponseStore;

// A response holds only its own turn of a conversation, so that none is held twice.
typedef enum {
    STORED_ID,
    STORED_PREVIOUS, // The id of the response that it continues, or nothing.
    STORED_INPUT,    // Items as JSON, with commas between them.
    STORED_OUTPUT,   // Likewise.
    STORED_BODY,     // As its client got it.
    STORED_PART_COUNT,
} StoredPart;

ResponseStore *response_store_create(int64_t capacity);
void response_store_free(ResponseStore *store);

// Copies the parts, and makes room by dropping the least recently used responses of whichever
// tenant holds most. Returns whether this one is kept. One of over a quarter of the capacity is
// not, and drops none.
bool response_store_add(ResponseStore *store, int32_t tenant, const Slice parts[STORED_PART_COUNT]);
// Appends the part to `out`, and counts as a use. Returns false if there is no such response.
bool response_store_read(ResponseStore *store, int32_t tenant, Slice id, StoredPart part,
                         Bytes *out);
bool response_store_delete(ResponseStore *store, int32_t tenant, Slice id);
// Frees the responses that have been unused for too long.
void response_store_expire(ResponseStore *store);
