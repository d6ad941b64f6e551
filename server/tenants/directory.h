// The tenants and keys in force. A tenant is known by its name, and a key by that and its id. Both
// last as long as the directory, so that loading another file disturbs no request or quota.
#pragma once

#include "server/tenants/account.h"
#include "server/tenants/tenant.h"

typedef struct Directory Directory;

// What a key keeps from one load to the next.
typedef struct {
    AccountName name;
    TenantPolicy policy;
    Quota quota;
} KeyState;

static inline Account tenant_account(Tenant *tenant) {
    return (Account){tenant->name, &tenant->policy, &tenant->quota};
}

static inline Account key_account(KeyState *key) {
    return (Account){key->name.text, &key->policy, &key->quota};
}

typedef struct {
    Tenant *tenant;
    Role role;
    char id[TENANTS_NAME_SIZE];
    KeyDigest digest;
    double expires;
    KeyState *state; // NULL where the server has no keys.
} Key;

Directory *directory_create(void);
void directory_free(Directory *directory);

// Replaces every policy and key. If two entries have one name or one digest, the later counts.
void directory_load(Directory *directory, const TenantEntry *entries, size_t count);

// NULL if there is no such key. The result lasts until the next load.
const Key *directory_find_key(const Directory *directory, const KeyDigest *digest);
// NULL if no tenant of that name is listed.
Tenant *directory_find_tenant(const Directory *directory, const char *name);
// Whether a tenant of that name is known, but not listed.
bool directory_is_former(const Directory *directory, const char *name);
// Adds the tenant, unlisted, if it is new.
Tenant *directory_remember(Directory *directory, const char *name);

// Every tenant, listed or not.
size_t directory_tenants(const Directory *directory, Tenant *const **tenants);

// A tenant's or a key's, by the account's name. Either is added, unlisted, if it is new.
Account directory_account(Directory *directory, const char *name);
// Every one, listed or not. The list lasts until the next is added.
size_t directory_accounts(const Directory *directory, const Account **accounts);
