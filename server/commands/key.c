// pagoda key add | list | set | revoke
#include <stdio.h>

#include "config/base/field.h"
#include "config/base/memory.h"
#include "server/commands/editing.h"

static Status run_add(Invocation *invocation, Error *error) {
    AUTO(editing_free)
    EditArguments given = {.edit = {EDIT_ADD_KEY, .begins = true, .makes_tenant = true}};
    TRY(editing_run(&command_key_add, invocation, &given, &given.edit.tenant, error));
    editing_mention_new_tenant(&given.edit, "with no limits");
    puts(given.edit.secret);
    return STATUS_OK;
}

static Status run_set(Invocation *invocation, Error *error) {
    AUTO(editing_free) EditArguments given = {.edit.kind = EDIT_SET_KEY};
    return editing_run(&command_key_set, invocation, &given, &given.edit.key, error);
}

static Status run_revoke(Invocation *invocation, Error *error) {
    AUTO(editing_free) EditArguments given = {.edit.kind = EDIT_REVOKE_KEY};
    return editing_run(&command_key_revoke, invocation, &given, &given.edit.key, error);
}

// All tenants' keys, each with its `tenant`.
static json_t *keys_of(const json_t *tenants) {
    json_t *all = json_array();
    for (size_t i = 0; i < json_array_size(tenants); i++) {
        const json_t *tenant = json_array_get(tenants, i);
        json_t *keys = json_object_get(tenant, "keys");
        for (size_t j = 0; j < json_array_size(keys); j++) {
            json_object_set(json_array_get(keys, j), "tenant", json_object_get(tenant, "name"));
        }
        json_array_extend(all, keys);
    }
    return all;
}

static bool has_any(const json_t *keys, const char *field) {
    for (size_t i = 0; i < json_array_size(keys); i++) {
        if (field_get(json_array_get(keys, i), field) != NULL) {
            return true;
        }
    }
    return false;
}

static Status run_list(Invocation *invocation, Error *error) {
    static const char *const if_any[] = {"label", "expires", "limits"};
    EditArguments given = {0};
    json_auto_t *tenants = NULL;
    TRY(editing_list(&command_key_list, invocation, &given, &tenants, error));
    json_auto_t *keys = keys_of(tenants);
    json_auto_t *fields = json_pack("[sss]", "id", "role", "tenant");
    for (size_t i = 0; i < COUNT_OF(if_any); i++) {
        if (has_any(keys, if_any[i])) {
            json_array_append_new(fields, json_string(if_any[i]));
        }
    }
    if (given.usage_db != NULL) {
        json_array_append_new(fields, json_string("last_used"));
    }
    editing_print(&given, keys, fields);
    return STATUS_OK;
}

static Status parse_role(const Option *option, const char *text, void *field, Error *error) {
    Role role = ROLE_USER;
    TRY(option_parse_enum(option, text, &role, error));
    json_object_set_new(*(json_t **)field, "role", json_string(tenants_roles[role].word));
    return STATUS_OK;
}

// clang-format off
#define KEY_FIELDS \
    {"--role", .placeholder = "ROLE", EDITING_FIELD(parse_role), .choices = tenants_roles, \
     .help = "user, admin or gateway. A new key is a user's."}, \
    {"--label", .placeholder = "TEXT", EDITING_FIELD(editing_parse_text), .choices = no_label, \
     .help = "What it is for."}, \
    {"--expires", .placeholder = "DATE", EDITING_FIELD(editing_parse_text), .choices = no_expiry, \
     .help = "The day, as YYYY-MM-DD in UTC, or the time from which it is refused, or never."}, \
    EDITING_QUOTAS
#define OWNER \
    {"--tenant", .placeholder = "NAME", EDITING_ARGUMENT(option_parse_text, edit.tenant), \
     .help = "Whose key it is, if several tenants use the id."}

static const OptionChoice no_label[] = {{"", 0}, {0}};
static const OptionChoice no_expiry[] = {{"never", 0}, {"none", 0}, {0}};

static const Option add_options[] = {EDITING_TENANTS, KEY_FIELDS};
static const Option list_options[] = {EDITING_TENANTS, EDITING_USAGE_DB, EDITING_FORMAT};
static const Option set_options[] = {EDITING_TENANTS, OWNER, KEY_FIELDS};
static const Option revoke_options[] = {EDITING_TENANTS, OWNER};

const Command command_key_add = {
    "key add", "TENANT --tenants FILE [flags]",
    "Print a new key, creating the file and the tenant if need be",
    &(const OptionTable){add_options, COUNT_OF(add_options)}, run_add};
const Command command_key_list = {
    "key list", "--tenants FILE [flags]", "Check the tenants file, and list its keys",
    &(const OptionTable){list_options, COUNT_OF(list_options)}, run_list};
const Command command_key_set = {
    "key set", "KEY_ID --tenants FILE [flags]", "Change a key's role, label, expiry or limits",
    &(const OptionTable){set_options, COUNT_OF(set_options)}, run_set};
const Command command_key_revoke = {
    "key revoke", "KEY_ID --tenants FILE", "Remove a key, given its id or itself",
    &(const OptionTable){revoke_options, COUNT_OF(revoke_options)}, run_revoke};
// clang-format on
