#include "server/catalog/deployment.h"

#include <dirent.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "engine/core/open.h"
#include "server/catalog/parser_flags.h"

static void add_stamp(const char *path, Bytes *stamps) {
    struct stat details;
    if (stat(path, &details) == 0 && S_ISREG(details.st_mode)) {
        bytes_format(stamps, "%jd %jd.%ld ", (intmax_t)details.st_size,
                     (intmax_t)details.st_mtim.tv_sec, details.st_mtim.tv_nsec);
    }
}

// Where a local path leads, and the sizes and times of the weights there. Empty for the hub's.
static json_t *describe_files(const char *path) {
    AUTO_FREE char *real = realpath(path, NULL);
    if (real == NULL) {
        return json_string("");
    }
    AUTO_FREE Bytes stamps = {0};
    bytes_format(&stamps, "%s ", real);
    add_stamp(real, &stamps);
    struct dirent **files = NULL;
    int count = scandir(real, &files, NULL, alphasort);
    for (int i = 0; i < count; i++) {
        if (fnmatch("*.safetensors", files[i]->d_name, 0) == 0) {
            AUTO_FREE char *file = memory_format("%s/%s", real, files[i]->d_name);
            add_stamp(file, &stamps);
        }
        free(files[i]);
    }
    free(files);
    return json_string_nocheck(stamps.data);
}

void deployment_complete_recipe(ModelEntry *entry) {
    json_object_set_new(entry->recipe, "files", describe_files(entry->settings.model));
}

json_t *deployment_adapter_recipe(const char *name, const char *path) {
    return json_pack("{ss so so}", "name", name, "path", json_string_nocheck(path), "files",
                     describe_files(path));
}

static bool is_remote(const char *path) {
    return path != NULL && access(path, F_OK) != 0;
}

static const char *adapter_path(const Deployment *adapter) {
    return json_string_value(json_object_get(adapter->recipe, "path"));
}

Deployment *deployment_of_model(ModelEntry *entry) {
    Deployment *deployment = memory_allocate(1, sizeof *deployment);
    deployment->settings = entry->settings;
    deployment->name = deployment->settings.served_model_names[0];
    deployment->recipe = entry->recipe;
    *entry = (ModelEntry){0};
    bool fetches =
        is_remote(deployment->settings.model) || is_remote(deployment->settings.draft_model);
    deployment->state = fetches ? DEPLOYMENT_REMOTE : DEPLOYMENT_QUEUED;
    return deployment;
}

Deployment *deployment_of_adapter(Deployment *base, json_t *recipe) {
    Deployment *deployment = memory_allocate(1, sizeof *deployment);
    deployment->name = json_string_value(json_object_get(recipe, "name"));
    deployment->base = deployment_hold(base);
    deployment->recipe = json_incref(recipe);
    deployment->state = is_remote(adapter_path(deployment)) ? DEPLOYMENT_REMOTE : DEPLOYMENT_QUEUED;
    return deployment;
}

static Status fetch_model(const Settings *settings, Error *error) {
    AUTO_FREE char *path = NULL;
    AUTO_FREE char *drafter = NULL;
    TRY(hub_resolve(settings, settings->load_format, &engine_hub_check, &path, error));
    return engine_fetch_drafter(settings, &drafter, error);
}

static Status fetch_adapter(const Deployment *adapter, Error *error) {
    AUTO_FREE char *folder = NULL;
    return adapter_fetch(&adapter->base->settings, adapter_path(adapter), &folder, error);
}

void deployment_fetch(Deployment *deployment, Engine *engine) {
    (void)engine;
    deployment->status = deployment->base != NULL
                             ? fetch_adapter(deployment, &deployment->error)
                             : fetch_model(&deployment->settings, &deployment->error);
}

static Status load_model(Deployment *deployment, Engine *engine) {
    ParserFlags parsers;
    TRY(parser_flags_defer(&deployment->settings, &parsers, &deployment->error));
    TRY(served_model_check_settings(&deployment->settings, &deployment->error));
    EngineModel *loaded = NULL;
    TRY(engine_load(engine, &deployment->settings, &loaded, &deployment->error));
    deployment->served = served_model_describe(&deployment->settings, engine_info(loaded));
    deployment->served.engine_model = loaded;
    return parser_flags_confirm(&parsers, &deployment->served.dialect, &deployment->error);
}

static Status load_adapter(Deployment *deployment) {
    ServedModel *served = &deployment->served;
    const char *path = adapter_path(deployment);
    *served = deployment->base->served;
    served->name = served->adapter_name = deployment->name;
    served->root = is_remote(path) ? path : deployment->name;
    served->loaded = time(NULL);
    return adapter_load(served->engine_model, path, &served->adapter, &deployment->error);
}

void deployment_load(Deployment *deployment, Engine *engine) {
    deployment->status =
        deployment->base != NULL ? load_adapter(deployment) : load_model(deployment, engine);
}

Deployment *deployment_hold(Deployment *deployment) {
    deployment->holders++;
    return deployment;
}

void deployment_release(Deployment *deployment) {
    deployment->holders--;
}

void deployment_unload(Deployment *deployment) {
    ServedModel *served = &deployment->served;
    if (served->adapter != NULL) {
        adapter_free(served->adapter);
    } else if (deployment->base == NULL && served->engine_model != NULL) {
        deployment_count(deployment);
        engine_unload(served->engine_model);
    }
    *served = (ServedModel){0};
}

void deployment_free(Deployment *deployment) {
    deployment_unload(deployment);
    if (deployment->base != NULL) {
        deployment_release(deployment->base);
    }
    model_metrics_release(deployment->metrics);
    settings_free(&deployment->settings);
    json_decref(deployment->recipe);
    free(deployment);
}

const Deployment *deployment_model(const Deployment *deployment) {
    return deployment->base != NULL ? deployment->base : deployment;
}

bool deployment_is_settled(const Deployment *deployment) {
    return deployment->state >= DEPLOYMENT_READY;
}

void deployment_count(Deployment *deployment) {
    if (deployment->base == NULL && deployment->state == DEPLOYMENT_READY) {
        ModelStats stats = engine_model_stats(deployment->served.engine_model);
        metrics_count_engine(deployment->metrics, &deployment->counted, &stats);
        deployment->counted = stats;
    }
}
