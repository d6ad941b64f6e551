#include "config/tenants_edit.h"

#include <gnutls/gnutls.h>
#include <string.h>

#include "config/base/calendar.h"
#include "config/base/date.h"
#include "config/base/field.h"
#include "config/base/memory.h"
#include "config/base/random.h"
#include "config/spelling.h"

enum {
    ID_DIGITS = 12,
    SECRET_DIGITS = 48,
};

typedef struct {
    TenantsEdit *edit;
    const TenantsFile *file; // As it was. Its places are those of the draft, until that changes.
    json_t *document;        // A copy of its own.
    json_t *tenants;         // That copy's.
    json_t *record;
} TenantsDraft;

json_t *tenants_without_digests(const json_t *object) {
    json_t *copy = json_deep_copy(object);
    json_object_del(copy, "sha256");
    const json_t *keys = json_object_get(copy, "keys");
    for (size_t i = 0; i < json_array_size(keys); i++) {
        json_object_del(json_array_get(keys, i), "sha256");
    }
    return copy;
}

static void note_key(TenantsDraft *draft, const json_t *key) {
    json_t *id = json_object_get(key, "id");
    json_object_set(draft->record, "key", id);
    snprintf(draft->edit->key_id, sizeof draft->edit->key_id, "%s",
             json_is_string(id) ? json_string_value(id) : "");
}

// Either may be NULL. Keys that a tenant's change leaves alone are left out.
static void note_change(TenantsDraft *draft, const json_t *before, const json_t *after) {
    bool keeps_keys = json_equal(json_object_get(before, "keys"), json_object_get(after, "keys"));
    const json_t *objects[] = {before, after};
    for (size_t i = 0; i < COUNT_OF(objects); i++) {
        json_t *shown = objects[i] != NULL ? tenants_without_digests(objects[i]) : json_null();
        if (keeps_keys) {
            json_object_del(shown, "keys");
        }
        json_object_set_new(draft->record, i == 0 ? "before" : "after", shown);
    }
}

// As in RFC 7396.
static void merge(json_t *target, const json_t *patch) {
    FOR_EACH_MEMBER(name, value, patch) {
        if (json_is_null(value)) {
            json_object_del(target, name);
        } else if (json_is_object(value)) {
            if (!json_is_object(json_object_get(target, name))) {
                json_object_set_new(target, name, json_object());
            }
            merge(json_object_get(target, name), value);
        } else {
            json_object_set_new(target, name, json_deep_copy(value));
        }
    }
}

// What takes the place of `old`, which may be NULL. It starts from `kept`, which it takes over.
static json_t *changed(const TenantsEdit *edit, const json_t *old, json_t *kept) {
    if (edit->merges && old != NULL) {
        json_decref(kept);
        kept = json_deep_copy(old);
    }
    merge(kept, edit->fields);
    return kept;
}

// Tenants.

static Status find_tenant(const TenantsDraft *draft, size_t *place, Error *error) {
    const TenantEntry *entry = tenants_find(draft->file, draft->edit->tenant);
    if (entry == NULL) {
        return error_set(error, STATUS_NOT_FOUND, "there is no tenant '%s'", draft->edit->tenant);
    }
    *place = (size_t)(entry - draft->file->tenants);
    return STATUS_OK;
}

static Status find_or_make_tenant(TenantsDraft *draft, size_t *place, Error *error) {
    TenantsEdit *edit = draft->edit;
    Status status = find_tenant(draft, place, error);
    if (status == STATUS_OK || !edit->makes_tenant) {
        return status;
    }
    SpellingHint spelling = {.typed = edit->tenant};
    for (size_t i = 0; i < draft->file->count; i++) {
        spelling_offer(&spelling, draft->file->tenants[i].name);
    }
    edit->has_new_tenant = true;
    if (spelling.nearest != NULL) {
        snprintf(edit->nearest_tenant, sizeof edit->nearest_tenant, "%s", spelling.nearest);
    }
    json_array_append_new(draft->tenants, json_pack("{sss[]}", "name", edit->tenant, "keys"));
    *place = draft->file->count;
    return STATUS_OK;
}

// So that what was shown of a tenant, which has no digests, can be changed and sent back.
static void restore_digests(const json_t *keys, const json_t *old_keys) {
    json_auto_t *digests = json_object();
    for (size_t i = 0; i < json_array_size(old_keys); i++) {
        const json_t *key = json_array_get(old_keys, i);
        json_object_set(digests, json_string_value(json_object_get(key, "id")),
                        json_object_get(key, "sha256"));
    }
    for (size_t i = 0; i < json_array_size(keys); i++) {
        json_t *key = json_array_get(keys, i);
        if (field_get(key, "sha256") == NULL) {
            const char *id = json_string_value(json_object_get(key, "id"));
            json_object_set(key, "sha256", json_object_get(digests, id));
        }
    }
}

static Status set_tenant(TenantsDraft *draft, Error *error) {
    const TenantsEdit *edit = draft->edit;
    const json_t *name = field_get(edit->fields, "name");
    if (name != NULL && !field_is_text(name, edit->tenant)) {
        return error_set(error, STATUS_INVALID, "name: must be '%s', since usage is kept under it",
                         edit->tenant);
    }
    size_t place = 0;
    TRY(find_or_make_tenant(draft, &place, error));
    const json_t *old = json_array_get(draft->tenants, place);
    json_t *tenant = changed(edit, old, json_pack("{ss}", "name", edit->tenant));
    json_object_set(tenant, "name", json_object_get(old, "name"));
    if (field_get(tenant, "keys") == NULL) {
        json_object_set(tenant, "keys", json_object_get(old, "keys"));
    }
    restore_digests(json_object_get(tenant, "keys"), json_object_get(old, "keys"));
    note_change(draft, edit->has_new_tenant ? NULL : old, tenant);
    json_array_set_new(draft->tenants, place, tenant);
    return STATUS_OK;
}

static Status remove_tenant(TenantsDraft *draft, Error *error) {
    size_t place = 0;
    TRY(find_tenant(draft, &place, error));
    note_change(draft, json_array_get(draft->tenants, place), NULL);
    json_array_remove(draft->tenants, place);
    return STATUS_OK;
}

// Keys.

static json_t *keys_of(const TenantsDraft *draft, size_t tenant) {
    return json_object_get(json_array_get(draft->tenants, tenant), "keys");
}

static json_t *make_key(TenantsEdit *edit) {
    char id[sizeof "key-" + ID_DIGITS];
    random_word(RANDOM_HEX_DIGITS, stpcpy(id, "key-"), ID_DIGITS + 1);
    random_word(RANDOM_HEX_DIGITS, stpcpy(edit->secret, "pagoda-"), SECRET_DIGITS + 1);
    KeyDigest digest = tenants_digest(slice_of(edit->secret));
    char digits[2 * sizeof digest + 1];
    gnutls_datum_t bytes = {digest.bytes, sizeof digest};
    INVARIANT(gnutls_hex_encode(&bytes, digits, &(size_t){sizeof digits}) == 0);
    return json_pack("{ssssss}", "id", id, "sha256", digits, "role", tenants_roles[ROLE_USER].word);
}

static Status add_key(TenantsDraft *draft, Error *error) {
    TenantsEdit *edit = draft->edit;
    size_t tenant = 0;
    TRY(find_or_make_tenant(draft, &tenant, error));
    json_t *key = make_key(edit);
    json_auto_t *made = json_copy(key);
    merge(key, edit->fields);
    json_object_update_missing(key, made);
    if (field_get(edit->fields, "sha256") != NULL) {
        edit->secret[0] = '\0'; // The key was made elsewhere.
    }
    note_key(draft, key);
    note_change(draft, NULL, key);
    json_array_append_new(keys_of(draft, tenant), key);
    return STATUS_OK;
}

typedef struct {
    size_t tenant;
    size_t key;
} KeyPlace;

// The tenant's count of keys if it has none of that id or digest.
static size_t find_own_key(const TenantEntry *tenant, const char *id, const KeyDigest *digest) {
    size_t place = 0;
    while (place < tenant->key_count && strcmp(tenant->keys[place].id, id) != 0 &&
           memcmp(&tenant->keys[place].digest, digest, sizeof *digest) != 0) {
        place++;
    }
    return place;
}

static Status find_key(TenantsDraft *draft, KeyPlace *place, Error *error) {
    const TenantsEdit *edit = draft->edit;
    KeyDigest digest = tenants_digest(slice_of(edit->key));
    const TenantEntry *holder = NULL;
    for (size_t i = 0; i < draft->file->count; i++) {
        const TenantEntry *tenant = &draft->file->tenants[i];
        size_t key = find_own_key(tenant, edit->key, &digest);
        if (key == tenant->key_count ||
            (edit->tenant != NULL && strcmp(tenant->name, edit->tenant) != 0)) {
            continue;
        }
        if (holder != NULL) {
            return error_set(error, STATUS_INVALID,
                             "'%s' and '%s' both have a key '%s': choose with --tenant",
                             holder->name, tenant->name, holder->keys[place->key].id);
        }
        holder = tenant;
        *place = (KeyPlace){i, key};
    }
    if (holder == NULL) {
        return error_set(error, STATUS_NOT_FOUND,
                         "no key has the id '%.24s'; `pagoda key list` shows the ids", edit->key);
    }
    json_object_set_new(draft->record, "tenant", json_string(holder->name));
    note_key(draft, json_array_get(keys_of(draft, place->tenant), place->key));
    return STATUS_OK;
}

static Status set_key(TenantsDraft *draft, Error *error) {
    KeyPlace place = {0};
    TRY(find_key(draft, &place, error));
    json_t *key = json_array_get(keys_of(draft, place.tenant), place.key);
    json_auto_t *old = json_deep_copy(key);
    merge(key, draft->edit->fields);
    if (!json_equal(json_object_get(key, "id"), json_object_get(old, "id"))) {
        return error_set(error, STATUS_INVALID, "id: cannot change, since usage is kept under it");
    }
    note_change(draft, old, key);
    return STATUS_OK;
}

static Status revoke_key(TenantsDraft *draft, Error *error) {
    KeyPlace place = {0};
    TRY(find_key(draft, &place, error));
    json_t *keys = keys_of(draft, place.tenant);
    note_change(draft, json_array_get(keys, place.key), NULL);
    json_array_remove(keys, place.key);
    return STATUS_OK;
}

// Prices.

static Status set_price(TenantsDraft *draft, Error *error) {
    (void)error;
    if (field_get(draft->document, "prices") == NULL) {
        json_object_set_new(draft->document, "prices", json_object());
    }
    json_t *prices = json_object_get(draft->document, "prices");
    const json_t *old = field_get(prices, draft->edit->model);
    json_t *price = changed(draft->edit, old, json_object());
    note_change(draft, old, price);
    json_object_set_new(prices, draft->edit->model, price);
    return STATUS_OK;
}

static Status remove_price(TenantsDraft *draft, Error *error) {
    json_t *prices = json_object_get(draft->document, "prices");
    const json_t *old = field_get(prices, draft->edit->model);
    if (old == NULL) {
        return error_set(error, STATUS_NOT_FOUND, "'%s' has no price", draft->edit->model);
    }
    note_change(draft, old, NULL);
    json_object_del(prices, draft->edit->model);
    return STATUS_OK;
}

static const struct {
    const char *action;
    Status (*apply)(TenantsDraft *draft, Error *error);
} kinds[] = {
    [EDIT_SET_TENANT] = {"set_tenant", set_tenant},
    [EDIT_REMOVE_TENANT] = {"remove_tenant", remove_tenant},
    [EDIT_ADD_KEY] = {"add_key", add_key},
    [EDIT_SET_KEY] = {"set_key", set_key},
    [EDIT_REVOKE_KEY] = {"revoke_key", revoke_key},
    [EDIT_SET_PRICE] = {"set_price", set_price},
    [EDIT_REMOVE_PRICE] = {"remove_price", remove_price},
};

bool tenants_edit_may_begin(const TenantsEdit *edit) {
    return edit->begins;
}

static Status check_subject(const TenantsEdit *edit, Error *error) {
    if (edit->tenant != NULL) {
        TRY(error_wrap(error, tenants_check_name(edit->tenant, error), "the tenant's name"));
    }
    json_auto_t *model = edit->model != NULL ? json_string(edit->model) : NULL;
    if (edit->model != NULL && json_string_length(model) == 0) {
        return error_set(error, STATUS_INVALID, "the model's name: must be UTF-8, and not empty");
    }
    return STATUS_OK;
}

Status tenants_edit_apply(TenantsEdit *edit, TenantsFile *file, Error *error) {
    edit->is_refused = true;
    TRY(check_subject(edit, error));
    json_auto_t *document = file->document != NULL
                                ? json_deep_copy(file->document)
                                : json_pack("{sis[]}", "version", TENANTS_VERSION, "tenants");
    json_auto_t *record = json_pack(
        "{ssssssss*ss*}", "time", date_format_time(calendar_seconds()).text, "by", edit->by,
        "action", kinds[edit->kind].action, "tenant", edit->tenant, "model", edit->model);
    INVARIANT(record != NULL);
    TenantsDraft draft = {edit, file, document, json_object_get(document, "tenants"), record};
    TRY(kinds[edit->kind].apply(&draft, error));
    TenantsFile result;
    TRY(tenants_parse(json_incref(document), &result, error));
    edit->is_refused = false;
    json_decref(edit->record);
    edit->record = json_equal(document, file->document) ? NULL : json_incref(record);
    tenants_free(file);
    *file = result;
    return STATUS_OK;
}

void tenants_edit_free(TenantsEdit *edit) {
    json_decref(edit->fields);
    json_decref(edit->record);
}
