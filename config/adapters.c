#include "config/adapters.h"

#include <string.h>

#include "config/base/field.h"
#include "config/base/memory.h"
#include "config/spelling.h"
#include "config/tenants.h"

// A misspelt "tenant" would give the adapter to everyone.
static Status check_fields(const json_t *adapter, Error *error) {
    FOR_EACH_MEMBER(key, value, adapter) {
        if (strcmp(key, "path") != 0 && strcmp(key, "tenant") != 0) {
            SpellingHint spelling = {.typed = key};
            spelling_offer(&spelling, "path");
            spelling_offer(&spelling, "tenant");
            return spelling_refuse(&spelling, "field", error);
        }
    }
    return STATUS_OK;
}

static Status add(json_t *adapters, const char *name, const json_t *adapter, Error *error) {
    TRY(error_wrap(error, tenants_check_name(name, error), "its name"));
    if (json_object_get(adapters, name) != NULL) {
        return error_set(error, STATUS_INVALID, "it is named twice");
    }
    if (json_object_size(adapters) == ADAPTERS_MAX) {
        return error_set(error, STATUS_TOO_LARGE, "a server has at most %d", ADAPTERS_MAX);
    }
    const char *path = json_string_value(adapter);
    const char *tenant = NULL;
    TRY(check_fields(adapter, error));
    TRY(field_string(adapter, "path", &path, error));
    TRY(field_string(adapter, "tenant", &tenant, error));
    if (path == NULL || *path == '\0') {
        return error_set(error, STATUS_INVALID,
                         "it needs a path: a folder, or org/name on the hub");
    }
    if (tenant != NULL) {
        TRY(error_wrap(error, tenants_check_name(tenant, error), "tenant"));
    }
    json_object_set_new(adapters, name, json_pack("{ss ss*}", "path", path, "tenant", tenant));
    return STATUS_OK;
}

Status adapters_add(json_t *adapters, const char *name, const json_t *adapter, Error *error) {
    return error_wrap(error, add(adapters, name, adapter, error), "adapter '%s'", name);
}

static Status add_pair(json_t *adapters, const char *text, Error *error) {
    const char *equals = strchr(text, '=');
    json_auto_t *path = equals != NULL ? json_string(equals + 1) : NULL;
    if (path == NULL) {
        return error_set(error, STATUS_INVALID, "must be NAME=PATH, or JSON, not '%s'", text);
    }
    AUTO_FREE char *name = memory_format("%.*s", (int)(equals - text), text);
    return adapters_add(adapters, name, path, error);
}

// vLLM's base_model_name only describes the one model that the setting belongs to.
static Status add_module(json_t *adapters, json_t *module, Error *error) {
    if (json_is_string(module)) {
        return add_pair(adapters, json_string_value(module), error);
    }
    const char *name = "";
    TRY(field_string(module, "name", &name, error));
    json_auto_t *adapter = json_copy(module);
    json_object_del(adapter, "name");
    json_object_del(adapter, "base_model_name");
    return adapters_add(adapters, name, adapter, error);
}

Status adapters_parse_next(const Option *option, const char *text, void *field, Error *error) {
    (void)option;
    json_t *adapters = *(json_t **)field;
    json_auto_t *modules = json_loads(text, JSON_REJECT_DUPLICATES, NULL);
    if (modules == NULL) {
        return add_pair(adapters, text, error);
    }
    for (size_t i = 0; i < json_array_size(modules); i++) {
        TRY(add_module(adapters, json_array_get(modules, i), error));
    }
    return json_is_array(modules) ? STATUS_OK : add_module(adapters, modules, error);
}

Status adapters_parse_first(const Option *option, const char *text, void *field, Error *error) {
    json_object_clear(*(json_t **)field);
    return adapters_parse_next(option, text, field, error);
}
