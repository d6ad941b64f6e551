#include "server/protocols/responses/store.h"

#include <pthread.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

#include "config/base/clock.h"
#include "config/base/memory.h"
#include "config/base/status.h"
#include "server/base/limits.h"

typedef struct StoredResponse {
    Slice parts[STORED_PART_COUNT]; // Their bytes follow the struct.
    size_t size;
    double last_used;
    TAILQ_ENTRY(StoredResponse) link;
} StoredResponse;

typedef struct TenantResponses {
    int32_t tenant;
    size_t size;
    void *by_id;                         // A tree of tsearch's.
    TAILQ_HEAD(, StoredResponse) by_use; // The least recent first.
    LIST_ENTRY(TenantResponses) link;
} TenantResponses;

struct ResponseStore {
    pthread_mutex_t lock;
    size_t capacity;
    size_t size;
    LIST_HEAD(, TenantResponses) tenants; // Those that hold any.
};

static int compare_ids(const void *left, const void *right) {
    return slice_compare(((const StoredResponse *)left)->parts[STORED_ID],
                         ((const StoredResponse *)right)->parts[STORED_ID]);
}

static TenantResponses *find_tenant(const ResponseStore *store, int32_t tenant) {
    TenantResponses *owner = LIST_FIRST(&store->tenants);
    while (owner != NULL && owner->tenant != tenant) {
        owner = LIST_NEXT(owner, link);
    }
    return owner;
}

static TenantResponses *find_largest_tenant(const ResponseStore *store) {
    TenantResponses *largest = LIST_FIRST(&store->tenants);
    TenantResponses *owner;
    LIST_FOREACH(owner, &store->tenants, link) {
        largest = owner->size > largest->size ? owner : largest;
    }
    return largest;
}

static bool has_expired(const StoredResponse *response, double now) {
    return now - response->last_used > LIMIT_STORED_RESPONSE_SECONDS;
}

// `owner` may be NULL.
static StoredResponse *find_response(const TenantResponses *owner, Slice id) {
    StoredResponse key = {.parts[STORED_ID] = id};
    StoredResponse **found = owner != NULL ? tfind(&key, &owner->by_id, compare_ids) : NULL;
    return found != NULL && !has_expired(*found, clock_seconds()) ? *found : NULL;
}

// The owner goes with its last response. Returns whether it remains.
static bool drop(ResponseStore *store, TenantResponses *owner, StoredResponse *response) {
    tdelete(response, &owner->by_id, compare_ids);
    TAILQ_REMOVE(&owner->by_use, response, link);
    owner->size -= response->size;
    store->size -= response->size;
    free(response);
    if (owner->size > 0) {
        return true;
    }
    LIST_REMOVE(owner, link);
    free(owner);
    return false;
}

static void shrink(ResponseStore *store, size_t size) {
    while (store->size > size) {
        TenantResponses *owner = find_largest_tenant(store);
        drop(store, owner, TAILQ_FIRST(&owner->by_use));
    }
}

ResponseStore *response_store_create(int64_t capacity) {
    ResponseStore *store = memory_allocate(1, sizeof *store);
    pthread_mutex_init(&store->lock, NULL);
    store->capacity = (size_t)capacity;
    return store;
}

void response_store_free(ResponseStore *store) {
    shrink(store, 0);
    pthread_mutex_destroy(&store->lock);
    free(store);
}

static StoredResponse *copy_parts(const Slice *parts, size_t size) {
    StoredResponse *response = memory_allocate(1, size);
    response->size = size;
    char *room = (char *)(response + 1);
    for (StoredPart part = 0; part < STORED_PART_COUNT; part++) {
        response->parts[part] = (Slice){room, parts[part].length};
        room = mempcpy(room, parts[part].data, parts[part].length);
    }
    return response;
}

bool response_store_add(ResponseStore *store, int32_t tenant,
                        const Slice parts[STORED_PART_COUNT]) {
    size_t size = sizeof(StoredResponse);
    for (StoredPart part = 0; part < STORED_PART_COUNT; part++) {
        size += parts[part].length;
    }
    if (size > store->capacity / 4) {
        return false;
    }
    StoredResponse *response = copy_parts(parts, size);
    pthread_mutex_lock(&store->lock);
    TenantResponses *owner = find_tenant(store, tenant);
    if (owner == NULL) {
        owner = memory_allocate(1, sizeof *owner);
        owner->tenant = tenant;
        TAILQ_INIT(&owner->by_use);
        LIST_INSERT_HEAD(&store->tenants, owner, link);
    }
    response->last_used = clock_seconds();
    INVARIANT(tsearch(response, &owner->by_id, compare_ids) != NULL);
    TAILQ_INSERT_TAIL(&owner->by_use, response, link);
    owner->size += size;
    store->size += size;
    shrink(store, store->capacity);
    bool is_kept = find_response(find_tenant(store, tenant), parts[STORED_ID]) != NULL;
    pthread_mutex_unlock(&store->lock);
    return is_kept;
}

bool response_store_read(ResponseStore *store, int32_t tenant, Slice id, StoredPart part,
                         Bytes *out) {
    pthread_mutex_lock(&store->lock);
    TenantResponses *owner = find_tenant(store, tenant);
    StoredResponse *response = find_response(owner, id);
    if (response != NULL) {
        response->last_used = clock_seconds();
        TAILQ_REMOVE(&owner->by_use, response, link);
        TAILQ_INSERT_TAIL(&owner->by_use, response, link);
        bytes_append(out, response->parts[part].data, response->parts[part].length);
    }
    pthread_mutex_unlock(&store->lock);
    return response != NULL;
}

bool response_store_delete(ResponseStore *store, int32_t tenant, Slice id) {
    pthread_mutex_lock(&store->lock);
    TenantResponses *owner = find_tenant(store, tenant);
    StoredResponse *response = find_response(owner, id);
    bool is_found = response != NULL;
    if (is_found) {
        drop(store, owner, response);
    }
    pthread_mutex_unlock(&store->lock);
    return is_found;
}

void response_store_expire(ResponseStore *store) {
    double now = clock_seconds();
    pthread_mutex_lock(&store->lock);
    TenantResponses *next = LIST_FIRST(&store->tenants);
    while (next != NULL) {
        TenantResponses *owner = next;
        next = LIST_NEXT(owner, link);
        for (bool remains = true; remains && has_expired(TAILQ_FIRST(&owner->by_use), now);) {
            remains = drop(store, owner, TAILQ_FIRST(&owner->by_use));
        }
    }
    pthread_mutex_unlock(&store->lock);
}
