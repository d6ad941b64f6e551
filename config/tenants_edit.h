// Changes to the tenants' document. Each keeps all else that it says, and leaves it valid.
#pragma once

#include "config/tenants.h"

typedef enum {
    EDIT_SET_TENANT,
    EDIT_REMOVE_TENANT,
    EDIT_ADD_KEY,
    EDIT_SET_KEY,
    EDIT_REVOKE_KEY,
    EDIT_SET_PRICE,
    EDIT_REMOVE_PRICE,
} TenantsEditKind;

typedef struct {
    TenantsEditKind kind;
    const char *by; // Who asks for it, for the record.
    // To set or revoke a key it may be NULL, unless several tenants have a key with that id.
    const char *tenant;
    // An id, or the key itself, which is all that is known of one that has leaked.
    const char *key;
    const char *model;
    // Of the tenant, key or price, as the file has them, or NULL. Those of a tenant may leave out
    // its keys, or the digest of a key that it has, and then it keeps them.
    json_t *fields;
    bool begins;       // It may begin the document, where there is none.
    bool merges;       // Fields that are not given stay as they are, and null removes one.
    bool makes_tenant; // To set one or to add a key, if there is none of that name.

    // What came of it.
    bool is_refused; // It failed through a fault of its own, and not of the store's.
    bool has_new_tenant;
    char nearest_tenant[TENANTS_NAME_SIZE]; // That a new one's name may be a slip for, or empty.
    char key_id[TENANTS_NAME_SIZE];         // Of the key that was added or set.
    char secret[64];                        // Of a new key. The document keeps only its digest.
    // When, by whom, and what: all but the digests. NULL if it changed nothing.
    json_t *record;
} TenantsEdit;

// Whether it may begin a document where there is none.
bool tenants_edit_may_begin(const TenantsEdit *edit);
// Replaces `*file` with the changed one, if it succeeds. `(TenantsFile){0}` is one with no tenants.
Status tenants_edit_apply(TenantsEdit *edit, TenantsFile *file, Error *error);
// Releases `fields` and `record`.
void tenants_edit_free(TenantsEdit *edit);

// A copy of a tenant's or a key's object, with no digest in it.
json_t *tenants_without_digests(const json_t *object);
