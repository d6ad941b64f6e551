#include "config/models.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "config/adapters.h"
#include "config/base/field.h"
#include "config/spelling.h"
#include "config/stored.h"
#include "config/tenants.h"

// A relative path means what is beside the file. If nothing is, it means what it would as a flag.
static const char *locate(const char *path, Settings *settings) {
    const char *slash = strrchr(settings->models, '/');
    if (path == NULL || *path == '/' || slash == NULL) {
        return path;
    }
    char *beside =
        memory_format("%.*s/%s", (int)(slash - settings->models), settings->models, path);
    text_pool_keep(&settings->strings, beside);
    return access(beside, F_OK) == 0 ? beside : path;
}

static void locate_paths(const Settings *server, Settings *settings) {
    settings->model = locate(settings->model, settings);
    if (settings->chat_template != server->chat_template) {
        settings->chat_template = locate(settings->chat_template, settings);
    }
    if (settings->draft_model != server->draft_model) {
        settings->draft_model = locate(settings->draft_model, settings);
    }
    if (settings->mmproj != server->mmproj) {
        settings->mmproj = locate(settings->mmproj, settings);
    }
    FOR_EACH_MEMBER(name, adapter, settings->adapters) {
        json_t *path = json_object_get(adapter, "path");
        json_string_set_nocheck(path, locate(json_string_value(path), settings));
    }
}

static Status add_name(const json_t *name, Settings *settings, Error *error) {
    if (!json_is_string(name)) {
        return error_set(error, STATUS_INVALID, "must be text, in quotes");
    }
    TRY(tenants_check_name(json_string_value(name), error));
    char *kept = memory_format("%s", json_string_value(name));
    return option_parse_next(NULL, text_pool_keep(&settings->strings, kept),
                             settings->served_model_names, error);
}

// The name goes before any in served_model_name, which are then aliases too.
static Status read_names(const json_t *object, Settings *settings, Error *error) {
    const json_t *name = field_get(object, "name");
    if (name != NULL) {
        OptionValues given;
        memcpy(given, settings->served_model_names, sizeof given);
        memset(settings->served_model_names, 0, sizeof given);
        TRY(error_wrap(error, add_name(name, settings, error), "name"));
        // That very string is the default, and not a name that was given.
        for (size_t i = 0; given[i] != NULL && given[i] != settings->model; i++) {
            TRY(option_parse_next(NULL, given[i], settings->served_model_names, error));
        }
    }
    const json_t *aliases = field_get(object, "aliases");
    size_t count = json_is_array(aliases) ? json_array_size(aliases) : aliases != NULL;
    for (size_t i = 0; i < count; i++) {
        const json_t *alias = json_is_array(aliases) ? json_array_get(aliases, i) : aliases;
        TRY(error_wrap(error, add_name(alias, settings, error), "aliases"));
    }
    return STATUS_OK;
}

static Status read_adapters(const json_t *adapters, Settings *settings, Error *error) {
    if (adapters != NULL && !json_is_object(adapters)) {
        return error_set(error, STATUS_INVALID, "adapters: must be as in {\"NAME\": \"PATH\"}");
    }
    FOR_EACH_MEMBER(name, adapter, adapters) {
        TRY(adapters_add(settings->adapters, name, adapter, error));
        settings->enable_lora = true;
    }
    return STATUS_OK;
}

static Status read_entry(const Settings *server, json_t *object, ModelEntry *entry, Error *error) {
    if (!json_is_object(object)) {
        return error_set(error, STATUS_INVALID, "must be an object, with a name and a model");
    }
    static const char *const own_keys[] = {"--name", "--aliases", "--adapters", NULL};
    Settings *settings = &entry->settings;
    TRY(settings_read_entry(server, object, own_keys, settings, error));
    TRY(read_names(object, settings, error));
    TRY(read_adapters(field_get(object, "adapters"), settings, error));
    locate_paths(server, settings);
    entry->recipe = json_copy(object);
    json_object_del(entry->recipe, "aliases");
    json_object_del(entry->recipe, "adapters");
    json_object_set_new(entry->recipe, "enable_lora", json_boolean(settings->enable_lora));
    return STATUS_OK;
}

static Status read_entries(const Settings *server, const json_t *file, ModelEntries *entries,
                           Error *error) {
    FOR_EACH_MEMBER(key, value, file) {
        if (strcmp(key, "version") != 0 && strcmp(key, "models") != 0) {
            SpellingHint spelling = {.typed = key};
            spelling_offer(&spelling, "version");
            spelling_offer(&spelling, "models");
            return spelling_refuse(&spelling, "field", error);
        }
    }
    const json_t *list = field_get(file, "models");
    if (json_array_size(list) == 0 || json_array_size(list) > MODELS_MAX) {
        return error_set(error, STATUS_INVALID, "models: must be a list of 1 to %d", MODELS_MAX);
    }
    for (size_t i = 0; i < json_array_size(list); i++) {
        json_t *object = json_array_get(list, i);
        const char *name = json_string_value(field_get(object, "name"));
        ARRAY_APPEND(entries, (ModelEntry){0});
        Status status = read_entry(server, object, &entries->items[i], error);
        bool is_named = name != NULL && tenants_check_name(name, &(Error){0}) == STATUS_OK;
        TRY(is_named ? error_wrap(error, status, "model '%s'", name)
                     : error_wrap(error, status, "models[%zu]", i));
    }
    return STATUS_OK;
}

// `owner` is what the name stands for, which may repeat it.
static Status take_name(json_t *taken, const char *name, json_t *owner, Error *error) {
    const json_t *earlier = json_object_get(taken, name);
    if (earlier != NULL && earlier != owner) {
        return error_set(error, STATUS_INVALID,
                         "'%s' is the name of two models, aliases or adapters", name);
    }
    json_object_set_nocheck(taken, name, owner);
    return STATUS_OK;
}

static Status check_names(const ModelEntries *entries, Error *error) {
    json_auto_t *taken = json_object();
    size_t adapter_count = 0;
    for (size_t i = 0; i < entries->count; i++) {
        const Settings *settings = &entries->items[i].settings;
        for (const char *const *name = settings->served_model_names; *name != NULL; name++) {
            TRY(take_name(taken, *name, entries->items[i].recipe, error));
        }
        FOR_EACH_MEMBER(name, adapter, settings->adapters) {
            TRY(take_name(taken, name, adapter, error));
            if (++adapter_count > ADAPTERS_MAX) {
                return error_set(error, STATUS_TOO_LARGE, "a server has at most %d adapters",
                                 ADAPTERS_MAX);
            }
        }
    }
    return STATUS_OK;
}

static Status read_all(const Settings *server, ModelEntries *entries, Error *error) {
    if (server->models == NULL) {
        ARRAY_APPEND(entries, (ModelEntry){settings_copy(server), json_object()});
        return check_names(entries, error);
    }
    json_auto_t *file = NULL;
    TRY(stored_read_settings(server->models, MODELS_VERSION, &file, error));
    Status status = read_entries(server, file, entries, error);
    status = status == STATUS_OK ? check_names(entries, error) : status;
    return error_wrap(error, status, "%s", server->models);
}

Status models_read(const Settings *server, ModelEntries *entries, Error *error) {
    *entries = (ModelEntries){0};
    Status status = read_all(server, entries, error);
    if (status != STATUS_OK) {
        models_free(entries);
    }
    return status;
}

void model_entry_free(ModelEntry *entry) {
    settings_free(&entry->settings);
    json_decref(entry->recipe);
}

void models_free(ModelEntries *entries) {
    for (size_t i = 0; i < entries->count; i++) {
        model_entry_free(&entries->items[i]);
    }
    free(entries->items);
    *entries = (ModelEntries){0};
}
