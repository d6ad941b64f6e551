// The tenants file: who may use the server, with which keys, within which limits, and at what
// prices.
#pragma once

#include <jansson.h>
#include <stdint.h>

#include "config/money.h"
#include "config/options.h"

enum {
    TENANTS_VERSION = 1,
    TENANTS_NAME_SIZE = 129, // Of a tenant's name, or a key's id or label, with its NUL.
};

typedef enum {
    ROLE_USER,
    ROLE_ADMIN,   // Sees every tenant's usage and metrics, and may change tenants and prices.
    ROLE_GATEWAY, // May act for another tenant.
} Role;

// Indexed by Role.
extern const OptionChoice tenants_roles[];

typedef enum {
    LIMIT_REQUESTS_PER_MINUTE,
    LIMIT_TOKENS_PER_MINUTE,
    LIMIT_TOKENS_PER_DAY,
    LIMIT_COST_PER_MONTH,
    LIMIT_MAX_RUNNING,
    LIMIT_MAX_QUEUED,
    LIMIT_MAX_KV_SHARE,
    LIMIT_COUNT,
} Limit;

// The limits before this one count use over time, and a key may have them too.
#define LIMIT_QUOTA_COUNT LIMIT_MAX_RUNNING

// As the file spells it.
const char *tenants_limit_name(Limit limit);

typedef struct {
    double weight;
    double limits[LIMIT_COUNT]; // Infinite where there is none.
} TenantPolicy;

// That of a tenant with only a name and keys.
TenantPolicy tenants_default_policy(void);

typedef struct {
    uint8_t bytes[32];
} KeyDigest;

KeyDigest tenants_digest(Slice key);

typedef struct {
    const char *id;
    KeyDigest digest;
    Role role;
    double expires; // The first moment at which it is refused, since 1970. May be infinite.
    TenantPolicy policy;
} KeyEntry;

typedef struct {
    const char *name;
    TenantPolicy policy;
    KeyEntry *keys;
    size_t key_count;
    json_t *models; // An object whose keys name those that it may use. NULL for all.
} TenantEntry;

// Tenants and keys are in the file's order. Names and digests are unique, and so are the ids of one
// tenant's keys.
typedef struct {
    json_t *document; // Owns the strings.
    TenantEntry *tenants;
    size_t count;
    json_t *prices; // The document's, or NULL. For tenants_find_price.
} TenantsFile;

// Leaves `file` empty if it fails.
Status tenants_read(const char *path, TenantsFile *file, Error *error);
// Likewise, from a document, which it takes over.
Status tenants_parse(json_t *document, TenantsFile *file, Error *error);
void tenants_free(TenantsFile *file);

// NULL if there is none of that name.
const TenantEntry *tenants_find(const TenantsFile *file, const char *name);
// False if `model` has no price.
bool tenants_find_price(const json_t *prices, const char *model, Price *price);

// A name is any printable text that a header can carry.
Status tenants_check_name(const char *name, Error *error);
