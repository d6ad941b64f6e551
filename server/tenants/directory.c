#include "server/tenants/directory.h"

#include <gnutls/gnutls.h>
#include <stdlib.h>
#include <string.h>

#include "config/base/memory.h"

struct Directory {
    ARRAY_OF(Tenant *) tenants;
    json_t *places; // In `tenants`, by name.
    int32_t next_id;
    ARRAY_OF(KeyState *) keys;
    json_t *key_places; // In `keys`, by the name of the account.
    ARRAY_OF(Account) accounts;

    Key *slots; // An open-addressed table, at most half full. An empty slot has no tenant.
    size_t slot_count;
};

Directory *directory_create(void) {
    Directory *directory = memory_allocate(1, sizeof *directory);
    directory->places = json_object();
    directory->key_places = json_object();
    directory_load(directory, NULL, 0);
    return directory;
}

void directory_free(Directory *directory) {
    for (size_t i = 0; i < directory->tenants.count; i++) {
        json_decref(directory->tenants.items[i]->models);
        json_decref(directory->tenants.items[i]->refusals);
        free(directory->tenants.items[i]);
    }
    for (size_t i = 0; i < directory->keys.count; i++) {
        free(directory->keys.items[i]);
    }
    free(directory->keys.items);
    json_decref(directory->key_places);
    free(directory->accounts.items);
    free(directory->tenants.items);
    json_decref(directory->places);
    free(directory->slots);
    free(directory);
}

static Tenant *find_any(const Directory *directory, const char *name) {
    const json_t *place = json_object_get(directory->places, name);
    return place != NULL ? directory->tenants.items[json_integer_value(place)] : NULL;
}

Tenant *directory_find_tenant(const Directory *directory, const char *name) {
    Tenant *tenant = find_any(directory, name);
    return tenant != NULL && tenant->listed ? tenant : NULL;
}

bool directory_is_former(const Directory *directory, const char *name) {
    const Tenant *tenant = find_any(directory, name);
    return tenant != NULL && !tenant->listed;
}

Tenant *directory_remember(Directory *directory, const char *name) {
    Tenant *tenant = find_any(directory, name);
    if (tenant != NULL) {
        return tenant;
    }
    tenant = memory_allocate(1, sizeof *tenant);
    *tenant = (Tenant){.policy = tenants_default_policy(),
                       .counts = metrics_tenant_counts(),
                       .refusals = json_object()};
    snprintf(tenant->name, sizeof tenant->name, "%s", name);
    work_account_init(&tenant->work);
    json_object_set_new(directory->places, name,
                        json_integer((json_int_t)directory->tenants.count));
    ARRAY_APPEND(&directory->tenants, tenant);
    ARRAY_APPEND(&directory->accounts, tenant_account(tenant));
    return tenant;
}

static KeyState *remember_key(Directory *directory, const char *name) {
    const json_t *place = json_object_get(directory->key_places, name);
    if (place != NULL) {
        return directory->keys.items[json_integer_value(place)];
    }
    KeyState *key = memory_allocate(1, sizeof *key);
    key->policy = tenants_default_policy();
    snprintf(key->name.text, sizeof key->name.text, "%s", name);
    json_object_set_new(directory->key_places, name,
                        json_integer((json_int_t)directory->keys.count));
    ARRAY_APPEND(&directory->keys, key);
    ARRAY_APPEND(&directory->accounts, key_account(key));
    return key;
}

Account directory_account(Directory *directory, const char *name) {
    return account_key_id(name) != NULL ? key_account(remember_key(directory, name))
                                        : tenant_account(directory_remember(directory, name));
}

size_t directory_accounts(const Directory *directory, const Account **accounts) {
    *accounts = directory->accounts.items;
    return directory->accounts.count;
}

// The digest's slot, or the empty one where it would go. Each comparison takes constant time.
static Key *find_slot(const Directory *directory, const KeyDigest *digest) {
    size_t place = 0;
    memcpy(&place, digest->bytes, sizeof place);
    for (;; place++) {
        Key *slot = &directory->slots[place % directory->slot_count];
        if (slot->tenant == NULL || gnutls_memcmp(&slot->digest, digest, sizeof *digest) == 0) {
            return slot;
        }
    }
}

const Key *directory_find_key(const Directory *directory, const KeyDigest *digest) {
    const Key *slot = find_slot(directory, digest);
    return slot->tenant != NULL ? slot : NULL;
}

static void load_entry(Directory *directory, const TenantEntry *entry) {
    Tenant *tenant = directory_remember(directory, entry->name);
    tenant->listed = true;
    tenant->policy = entry->policy;
    json_decref(tenant->models);
    tenant->models = json_incref(entry->models);
    tenant->work.weight = entry->policy.weight;
    for (size_t i = 0; i < entry->key_count; i++) {
        const KeyEntry *key = &entry->keys[i];
        Key *slot = find_slot(directory, &key->digest);
        KeyState *state = remember_key(directory, account_name_of_key(entry->name, key->id).text);
        state->policy = key->policy;
        *slot = (Key){tenant, key->role, .digest = key->digest, key->expires, state};
        snprintf(slot->id, sizeof slot->id, "%s", key->id);
    }
}

void directory_load(Directory *directory, const TenantEntry *entries, size_t count) {
    for (size_t i = 0; i < count; i++) {
        Tenant *tenant = directory_remember(directory, entries[i].name);
        if (!tenant->listed) {
            tenant->id = directory->next_id++;
        }
    }
    for (size_t i = 0; i < directory->tenants.count; i++) {
        directory->tenants.items[i]->listed = false;
    }
    for (size_t i = 0; i < directory->keys.count; i++) {
        directory->keys.items[i]->policy = tenants_default_policy();
    }
    directory->slot_count = 1;
    for (size_t i = 0; i < count; i++) {
        directory->slot_count += 2 * entries[i].key_count;
    }
    free(directory->slots);
    directory->slots = memory_allocate(directory->slot_count, sizeof *directory->slots);
    for (size_t i = 0; i < count; i++) {
        load_entry(directory, &entries[i]);
    }
}

size_t directory_tenants(const Directory *directory, Tenant *const **tenants) {
    *tenants = directory->tenants.items;
    return directory->tenants.count;
}
