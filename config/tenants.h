// The tenants file: who may use the server, with which keys, and within which limits.
#pragma once

#include <jansson.h>
#include <stdint.h>

#include "config/options.h"

enum {
    TENANTS_VERSION = 1,
    TENANTS_NAME_SIZE = 129, // Of a tenant's name or a key's id, with its NUL.
};

typedef enum {
    ROLE_USER,
    ROLE_ADMIN,   // Sees every tenant's usage and metrics.
    ROLE_GATEWAY, // May act for another tenant.
} Role;

// Indexed by Role.
extern const OptionChoice tenants_roles[];

typedef enum {
    LIMIT_REQUESTS_PER_MINUTE,
    LIMIT_TOKENS_PER_MINUTE,
    LIMIT_TOKENS_PER_DAY,
    LIMIT_MAX_RUNNING,
    LIMIT_MAX_QUEUED,
    LIMIT_MAX_KV_SHARE,
    LIMIT_COUNT,
} Limit;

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
} KeyEntry;

typedef struct {
    const char *name;
    TenantPolicy policy;
    KeyEntry *keys;
    size_t key_count;
} TenantEntry;

// Tenants and keys are in the file's order. Names and digests are unique, and so are the ids of one
// tenant's keys.
typedef struct {
    json_t *document; // Owns the strings.
    TenantEntry *tenants;
    size_t count;
} TenantsFile;

// Leaves `file` empty if it fails.
Status tenants_read(const char *path, TenantsFile *file, Error *error);
void tenants_free(TenantsFile *file);

// A name is any printable text that a header can carry.
Status tenants_check_name(const char *name, Error *error);
