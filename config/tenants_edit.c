#include "config/tenants_edit.h"

#include <errno.h>
#include <gnutls/gnutls.h>
#include <string.h>
#include <sys/stat.h>

#include "config/base/random.h"
#include "config/spelling.h"
#include "config/stored.h"

enum {
    ID_DIGITS = 12,
    SECRET_DIGITS = 48,
};

static json_t *keys_of(const TenantsFile *file, size_t tenant) {
    json_t *tenants = json_object_get(file->document, "tenants");
    return json_object_get(json_array_get(tenants, tenant), "keys");
}

static Status read_or_begin(const char *path, TenantsFile *file, Error *error) {
    struct stat details;
    bool blank = stat(path, &details) == 0 ? S_ISREG(details.st_mode) && details.st_size == 0
                                           : errno == ENOENT;
    if (!blank) {
        return tenants_read(path, file, error);
    }
    *file = (TenantsFile){.document = json_pack("{sis[]}", "version", TENANTS_VERSION, "tenants")};
    return STATUS_OK;
}

static void note_new_tenant(const TenantsFile *file, const char *name, NewKey *key) {
    SpellingHint spelling = {.typed = name};
    for (size_t i = 0; i < file->count; i++) {
        spelling_offer(&spelling, file->tenants[i].name);
    }
    key->has_new_tenant = true;
    if (spelling.nearest != NULL) {
        snprintf(key->nearest_tenant, sizeof key->nearest_tenant, "%s", spelling.nearest);
    }
}

static void add_key(const TenantsFile *file, const char *name, Role role, NewKey *key) {
    size_t tenant = 0;
    while (tenant < file->count && strcmp(file->tenants[tenant].name, name) != 0) {
        tenant++;
    }
    if (tenant == file->count) {
        note_new_tenant(file, name, key);
        json_array_append_new(json_object_get(file->document, "tenants"),
                              json_pack("{sss[]}", "name", name, "keys"));
    }
    KeyDigest digest = tenants_digest(slice_of(key->secret));
    char digits[2 * sizeof digest + 1];
    gnutls_datum_t bytes = {digest.bytes, sizeof digest};
    INVARIANT(gnutls_hex_encode(&bytes, digits, &(size_t){sizeof digits}) == 0);
    json_array_append_new(
        keys_of(file, tenant),
        json_pack("{ssssss}", "id", key->id, "sha256", digits, "role", tenants_roles[role].word));
}

Status tenants_add_key(const char *path, const char *tenant, Role role, NewKey *key, Error *error) {
    TRY(error_wrap(error, tenants_check_name(tenant, error), "the tenant's name"));
    *key = (NewKey){0};
    random_word(RANDOM_HEX_DIGITS, stpcpy(key->id, "key-"), ID_DIGITS + 1);
    random_word(RANDOM_HEX_DIGITS, stpcpy(key->secret, "pagoda-"), SECRET_DIGITS + 1);
    AUTO(stored_unlock) StoredLock lock = {0};
    TRY(stored_lock(path, &lock, error));
    AUTO(tenants_free) TenantsFile file = {0};
    TRY(read_or_begin(lock.path, &file, error));
    add_key(&file, tenant, role, key);
    return stored_replace(&lock, file.document, error);
}

static bool is_named(const KeyEntry *key, const char *name) {
    KeyDigest digest = tenants_digest(slice_of(name));
    return strcmp(key->id, name) == 0 || memcmp(&key->digest, &digest, sizeof digest) == 0;
}

static Status revoke_key(const TenantsFile *file, const char *name, const char *id, Error *error) {
    const char *holder = NULL;
    for (size_t i = 0; i < file->count; i++) {
        const TenantEntry *tenant = &file->tenants[i];
        if (name != NULL && strcmp(tenant->name, name) != 0) {
            continue;
        }
        size_t key = 0;
        while (key < tenant->key_count && !is_named(&tenant->keys[key], id)) {
            key++;
        }
        if (key == tenant->key_count) {
            continue;
        }
        if (holder != NULL) {
            return error_set(error, STATUS_INVALID,
                             "'%s' and '%s' both have a key '%s': choose with --tenant", holder,
                             tenant->name, id);
        }
        holder = tenant->name;
        json_array_remove(keys_of(file, i), key);
    }
    if (holder == NULL) {
        return error_set(error, STATUS_NOT_FOUND,
                         "no key has the id '%.24s'; `pagoda key list` shows the ids", id);
    }
    return STATUS_OK;
}

Status tenants_revoke_key(const char *path, const char *tenant, const char *id, Error *error) {
    AUTO(stored_unlock) StoredLock lock = {0};
    TRY(stored_lock(path, &lock, error));
    AUTO(tenants_free) TenantsFile file = {0};
    TRY(tenants_read(lock.path, &file, error));
    TRY(error_wrap(error, revoke_key(&file, tenant, id, error), "%s", path));
    return stored_replace(&lock, file.document, error);
}
