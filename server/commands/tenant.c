// pagoda tenant list | set | remove | changes
#include <string.h>

#include "config/base/memory.h"
#include "server/commands/editing.h"
#include "server/tenants/tenants_store.h"

static Status run_list(Invocation *invocation, Error *error) {
    EditArguments given = {0};
    json_auto_t *tenants = NULL;
    TRY(editing_list(&command_tenant_list, invocation, &given, &tenants, error));
    for (size_t i = 0; !given.is_json && i < json_array_size(tenants); i++) {
        json_t *tenant = json_array_get(tenants, i);
        size_t key_count = json_array_size(json_object_get(tenant, "keys"));
        json_object_set_new(tenant, "keys", json_integer((json_int_t)key_count));
    }
    json_auto_t *fields = json_pack("[sssss]", "name", "weight", "keys", "models", "limits");
    editing_print(&given, tenants, fields);
    return STATUS_OK;
}

static Status run_set(Invocation *invocation, Error *error) {
    AUTO(editing_free)
    EditArguments given = {.edit = {EDIT_SET_TENANT, .begins = true, .makes_tenant = true}};
    TRY(editing_run(&command_tenant_set, invocation, &given, &given.edit.tenant, error));
    editing_mention_new_tenant(&given.edit, "with no keys");
    return STATUS_OK;
}

static Status run_remove(Invocation *invocation, Error *error) {
    AUTO(editing_free) EditArguments given = {.edit.kind = EDIT_REMOVE_TENANT};
    return editing_run(&command_tenant_remove, invocation, &given, &given.edit.tenant, error);
}

static Status run_changes(Invocation *invocation, Error *error) {
    EditArguments given = {0};
    TRY(command_read(&command_tenant_changes, invocation, &given, NULL, error));
    // A misspelt path must not look like a file that nobody has changed.
    AUTO(tenants_free) TenantsFile file = {0};
    TRY(tenants_store_read(given.location, &file, error));
    json_auto_t *changes = NULL;
    TRY(tenants_store_changes(given.location, &changes, error));
    json_auto_t *fields =
        json_pack("[sssssss]", "time", "by", "action", "tenant", "key", "model", "after");
    editing_print(&given, changes, fields);
    return STATUS_OK;
}

static Status parse_models(const Option *option, const char *text, void *field, Error *error) {
    (void)option;
    json_t *fields = *(json_t **)field;
    if (!json_is_array(json_object_get(fields, "models"))) {
        json_object_set_new(fields, "models", json_array());
    }
    while (*(text += strspn(text, ", ")) != '\0') {
        size_t length = strcspn(text, ",");
        if (json_array_append_new(json_object_get(fields, "models"), json_stringn(text, length))) {
            return error_set(error, STATUS_INVALID, "must be UTF-8");
        }
        text += length;
    }
    return STATUS_OK;
}

static Status parse_all_models(const Option *option, const char *text, void *field, Error *error) {
    bool all = false;
    TRY(option_parse_bool(option, text, &all, error));
    if (all) {
        json_object_set_new(*(json_t **)field, "models", json_null());
    }
    return STATUS_OK;
}

// clang-format off
static const Option list_options[] = {EDITING_TENANTS, EDITING_USAGE_DB, EDITING_FORMAT};
static const Option set_options[] = {
    EDITING_TENANTS,
    {"--weight", .placeholder = "N", EDITING_FIELD(editing_parse_number),
     .help = "Its share of the device, against the others' weights."},
    {"--models", .placeholder = "NAME...", EDITING_FIELD(parse_models), .parse_more = parse_models,
     .help = "The only models that it may use."},
    {"--all-models", EDITING_FIELD(parse_all_models), .help = "Let it use every model."},
    EDITING_QUOTAS,
    EDITING_LIMIT("--max-running", "Its most sequences in the batch"),
    EDITING_LIMIT("--max-queued", "Its most sequences that wait"),
    EDITING_LIMIT("--max-kv-share", "The part of the KV pool that it may hold"),
};
static const Option remove_options[] = {EDITING_TENANTS};
static const Option changes_options[] = {EDITING_TENANTS, EDITING_FORMAT};

const Command command_tenant_list = {
    "tenant list", "--tenants FILE [flags]", "List the tenants, with their weights and limits",
    &(const OptionTable){list_options, COUNT_OF(list_options)}, run_list};
const Command command_tenant_set = {
    "tenant set", "NAME --tenants FILE [flags]",
    "Change what the flags name, creating the file and the tenant if need be",
    &(const OptionTable){set_options, COUNT_OF(set_options)}, run_set};
const Command command_tenant_remove = {
    "tenant remove", "NAME --tenants FILE", "Remove a tenant and its keys; its usage stays",
    &(const OptionTable){remove_options, COUNT_OF(remove_options)}, run_remove};
const Command command_tenant_changes = {
    "tenant changes", "--tenants FILE [flags]", "Show who changed tenants, keys and prices",
    &(const OptionTable){changes_options, COUNT_OF(changes_options)}, run_changes};
// clang-format on
