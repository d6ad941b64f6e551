// Decides which files a model needs, and when the hub must be asked for them.
#include "engine/load/hub/hub.h"

#include <errno.h>
#include <fnmatch.h>
#include <string.h>
#include <unistd.h>

#include "config/base/field.h"
#include "config/base/memory.h"
#include "engine/load/hub/download.h"
#include "engine/load/hub/tag.h"
#include "engine/load/model_json.h"
#include "engine/load/modules.h"
#include "engine/load/safetensors.h"

// Everything but the weights. They come first, so that a model of no use fails before those do.
static const struct {
    const char *name;
    bool required;
    const char *substitute; // Will do in its place.
} small_files[] = {
    {"config.json", true, NULL},
    {"tokenizer.json", true, "tiktoken.model"},
    {"hf_quant_config.json", false, NULL},
    {"generation_config.json", false, NULL},
    {"tokenizer_config.json", false, NULL},
    {"special_tokens_map.json", false, NULL},
    {"added_tokens.json", false, NULL},
    {"chat_template.jinja", false, NULL},
    {"chat_template.json", false, NULL},
    {"additional_chat_templates/tool_use.jinja", false, NULL},
    {"preprocessor_config.json", false, NULL},
    {"processor_config.json", false, NULL},
    {MODULES_FILE, false, NULL},
    {SAFETENSORS_INDEX, false, NULL},
};

typedef struct {
    const char *model;  // org/name
    const char *tag;    // NULL for safetensors.
    json_t *parts;      // The GGUF files that the tag has picked.
    bool needs_weights; // In safetensors. A GGUF file is always fetched whole.
    bool is_adapter;
    bool updates; // It asks for the newest commit, and for the sizes of cached files.
    const HubCheck *check;
    const Settings *settings;
    HubCache cache;
    char commit[HUB_COMMIT_LENGTH + 1];
    HubClient *client;
} ModelSource;

typedef enum {
    CACHED_UNUSABLE,
    CACHED_USABLE,   // Another program fetched it, and may have left out a file that matters.
    CACHED_COMPLETE, // Each file is either there or known not to exist.
} Cached;

static bool has(const ModelSource *source, const char *name) {
    return hub_cache_has(&source->cache, source->commit, name);
}

// Adds a name to those that the hub is to be asked about.
static void want(const ModelSource *source, const char *name, json_t *wanted) {
    if (source->updates || !has(source, name)) {
        json_array_append_new(wanted, json_string(name));
    }
}

static bool is_shard_name(const char *name) {
    return name != NULL && hub_is_file_name(name) && fnmatch("*.safetensors", name, 0) == 0;
}

// Wants, once each, the files that the cached index points at.
static Status want_shards(const ModelSource *source, json_t *wanted, Error *error) {
    HubPath snapshot = hub_cache_snapshot(&source->cache, source->commit);
    json_auto_t *index = NULL;
    TRY(model_json_read_in(snapshot.text, SAFETENSORS_INDEX, SAFETENSORS_MAX_JSON_BYTES, &index,
                           error));
    json_auto_t *seen = json_object();
    FOR_EACH_MEMBER(tensor, shard, json_object_get(index, "weight_map")) {
        const char *name = json_string_value(shard);
        if (!is_shard_name(name)) {
            return error_set(error, STATUS_INVALID,
                             SAFETENSORS_INDEX ": %s is not in a safetensors file beside it",
                             tensor);
        }
        if (json_object_get(seen, name) == NULL) {
            json_object_set_new(seen, name, json_true());
            want(source, name, wanted);
        }
    }
    return json_object_size(seen) > 0
               ? STATUS_OK
               : error_set(error, STATUS_INVALID, SAFETENSORS_INDEX ": weight_map names no file");
}

static bool has_shards(const ModelSource *source) {
    ModelSource as_it_is = *source;
    as_it_is.updates = false;
    json_auto_t *lacking = json_array();
    return want_shards(&as_it_is, lacking, &(Error){0}) == STATUS_OK &&
           json_array_size(lacking) == 0;
}

// Those that the cached list of modules may need. A fault in that list is for its reader to report.
static json_t *list_module_files(const ModelSource *source) {
    json_auto_t *modules = NULL;
    modules_read(hub_cache_snapshot(&source->cache, source->commit).text, &modules, &(Error){0});
    json_t *names =
        modules != NULL ? json_pack("[ss]", MODULES_WHOLE_FILE, MODULES_TRANSFORMER_FILE) : NULL;
    for (size_t i = 0; i < json_array_size(modules); i++) {
        const char *folder = json_string_value(field_get(json_array_get(modules, i), "path"));
        if (hub_is_file_name(folder)) {
            json_array_append_new(names, json_sprintf("%s/config.json", folder));
            json_array_append_new(names, json_sprintf("%s/" SAFETENSORS_FILE, folder));
        }
    }
    return names;
}

static bool knows_module_files(const ModelSource *source) {
    json_auto_t *names = list_module_files(source);
    bool knows = true;
    for (size_t i = 0; i < json_array_size(names); i++) {
        const char *name = json_string_value(json_array_get(names, i));
        knows = knows &&
                (has(source, name) || hub_cache_is_absent(&source->cache, source->commit, name));
    }
    return knows;
}

// Without the hub's list, a file that the cache lacks might suit the tag better than one that it
// has.
static Cached examine_parts(const ModelSource *source) {
    json_t *listing = hub_cache_read_listing(&source->cache, source->commit);
    Cached cached = listing != NULL ? CACHED_COMPLETE : CACHED_USABLE;
    json_auto_t *names =
        listing != NULL ? listing : hub_cache_list_gguf(&source->cache, source->commit);
    bool complete = hub_tag_choose(source->tag, names, source->parts, &(Error){0}) == STATUS_OK;
    for (size_t i = 0; i < json_array_size(source->parts); i++) {
        complete = complete && has(source, json_string_value(json_array_get(source->parts, i)));
    }
    return complete ? cached : CACHED_UNUSABLE;
}

static Cached examine_cache(ModelSource *source) {
    if (!hub_cache_read_ref(&source->cache, source->settings->hub.revision, source->commit)) {
        return CACHED_UNUSABLE;
    }
    if (source->tag != NULL) {
        return examine_parts(source);
    }
    if (source->is_adapter) {
        return has(source, ADAPTER_CONFIG_FILE) && has(source, ADAPTER_FILE) ? CACHED_COMPLETE
                                                                             : CACHED_UNUSABLE;
    }
    if (source->needs_weights && !has(source, SAFETENSORS_FILE) && !has_shards(source)) {
        return CACHED_UNUSABLE;
    }
    Cached cached = knows_module_files(source) ? CACHED_COMPLETE : CACHED_USABLE;
    for (size_t i = 0; i < COUNT_OF(small_files); i++) {
        const char *name = small_files[i].name;
        const char *substitute = small_files[i].substitute;
        if (has(source, name) || (substitute != NULL && has(source, substitute))) {
            continue;
        }
        if (small_files[i].required) {
            return CACHED_UNUSABLE;
        }
        if (!hub_cache_is_absent(&source->cache, source->commit, name)) {
            cached = CACHED_USABLE;
        }
    }
    return cached;
}

static bool is_listed(const json_t *files, const char *name) {
    for (size_t i = 0; i < json_array_size(files); i++) {
        if (field_is_text(json_array_get(files, i), name)) {
            return true;
        }
    }
    return false;
}

// Leaves `wanted` empty.
static Status fetch_wanted(const ModelSource *source, json_t *wanted, Error *error) {
    HubTransfer transfer = {source->client, &source->cache, source->commit, &source->settings->log,
                            source->check->gguf};
    Status status = hub_download(&transfer, wanted, error);
    json_array_clear(wanted);
    return status;
}

static Status fetch_small_files(const ModelSource *source, const json_t *files, json_t *wanted,
                                Error *error) {
    for (size_t i = 0; i < COUNT_OF(small_files); i++) {
        const char *name = small_files[i].name;
        const char *substitute = small_files[i].substitute;
        if (is_listed(files, name)) {
            want(source, name, wanted);
        } else if (substitute != NULL && is_listed(files, substitute)) {
            want(source, substitute, wanted);
        } else if (small_files[i].required) {
            return error_set(error, STATUS_UNSUPPORTED, "the model has no %s", name);
        } else {
            TRY(hub_cache_mark_absent(&source->cache, source->commit, name, error));
        }
    }
    return fetch_wanted(source, wanted, error);
}

static Status fetch_module_files(const ModelSource *source, const json_t *files, json_t *wanted,
                                 Error *error) {
    json_auto_t *names = list_module_files(source);
    for (size_t i = 0; i < json_array_size(names); i++) {
        const char *name = json_string_value(json_array_get(names, i));
        if (is_listed(files, name)) {
            want(source, name, wanted);
        } else {
            TRY(hub_cache_mark_absent(&source->cache, source->commit, name, error));
        }
    }
    return fetch_wanted(source, wanted, error);
}

static Status fetch_safetensors(const ModelSource *source, const json_t *files, json_t *wanted,
                                Error *error) {
    bool is_dummy = !source->needs_weights && source->settings->load_format == LOAD_FORMAT_DUMMY;
    if (!is_dummy && !is_listed(files, SAFETENSORS_INDEX) && !is_listed(files, SAFETENSORS_FILE)) {
        error_set(error, STATUS_UNSUPPORTED,
                  "the model has neither " SAFETENSORS_FILE " nor " SAFETENSORS_INDEX);
        return hub_tag_offer(files, STATUS_UNSUPPORTED, error);
    }
    TRY(fetch_small_files(source, files, wanted, error));
    TRY(fetch_module_files(source, files, wanted, error));
    if (!source->needs_weights) {
        return STATUS_OK;
    }
    if (is_listed(files, SAFETENSORS_FILE)) {
        want(source, SAFETENSORS_FILE, wanted);
    } else {
        TRY(want_shards(source, wanted, error));
    }
    if (json_array_size(wanted) > 0) {
        HubPath snapshot = hub_cache_snapshot(&source->cache, source->commit);
        TRY(source->check->folder(snapshot.text, source->settings, error));
    }
    return fetch_wanted(source, wanted, error);
}

static Status fetch_gguf(const ModelSource *source, const json_t *files, json_t *wanted,
                         Error *error) {
    json_array_clear(source->parts);
    TRY(hub_tag_choose(source->tag, files, source->parts, error));
    // It comes first, so that a model in the cache never lacks it.
    const char *encoder =
        hub_tag_choose_encoder(files, json_string_value(json_array_get(source->parts, 0)));
    if (encoder != NULL) {
        want(source, encoder, wanted);
    }
    for (size_t i = 0; i < json_array_size(source->parts); i++) {
        want(source, json_string_value(json_array_get(source->parts, i)), wanted);
    }
    TRY(fetch_wanted(source, wanted, error));
    return hub_cache_write_listing(&source->cache, source->commit, files, error);
}

static Status fetch_adapter(const ModelSource *source, const json_t *files, json_t *wanted,
                            Error *error) {
    if (!is_listed(files, ADAPTER_CONFIG_FILE) || !is_listed(files, ADAPTER_FILE)) {
        return error_set(error, STATUS_UNSUPPORTED,
                         "an adapter must have " ADAPTER_CONFIG_FILE " and " ADAPTER_FILE);
    }
    want(source, ADAPTER_CONFIG_FILE, wanted);
    TRY(fetch_wanted(source, wanted, error));
    HubPath snapshot = hub_cache_snapshot(&source->cache, source->commit);
    TRY(source->check->folder(snapshot.text, source->settings, error));
    want(source, ADAPTER_FILE, wanted);
    return fetch_wanted(source, wanted, error);
}

static Status fetch_record(ModelSource *source, const char *revision, const json_t *record,
                           Error *error) {
    const char *commit = json_string_value(json_object_get(record, "sha"));
    if (commit == NULL || !hub_is_digest(commit, HUB_COMMIT_LENGTH)) {
        return error_set(error, STATUS_INVALID, "the hub named no commit");
    }
    memcpy(source->commit, commit, sizeof source->commit);
    json_auto_t *files = json_array();
    const json_t *siblings = json_object_get(record, "siblings");
    for (size_t i = 0; i < json_array_size(siblings); i++) {
        json_array_append(files, json_object_get(json_array_get(siblings, i), "rfilename"));
    }
    json_auto_t *wanted = json_array();
    TRY(source->tag != NULL  ? fetch_gguf(source, files, wanted, error)
        : source->is_adapter ? fetch_adapter(source, files, wanted, error)
                             : fetch_safetensors(source, files, wanted, error));
    // Last, so that an update that fails leaves the older commit in force.
    return hub_cache_write_ref(&source->cache, revision, commit, error);
}

static Status fetch(ModelSource *source, const char *revision, HubPatience patience, Error *error) {
    TRY(hub_client_open(&source->settings->hub, source->model, patience, &source->settings->log,
                        &source->client, error));
    json_auto_t *record = NULL;
    Status status = hub_client_list(source->client, revision, &record, error);
    if (status == STATUS_OK) {
        status = fetch_record(source, revision, record, error);
    }
    hub_client_close(source->client);
    return status;
}

static void complete_if_possible(const ModelSource *source) {
    ModelSource attempt = *source;
    attempt.parts = json_array();
    Error error;
    if (fetch(&attempt, source->commit, HUB_HURRIED, &error) == STATUS_OK) {
        json_array_clear(source->parts);
        json_array_extend(source->parts, attempt.parts);
    } else {
        log_warning(&source->settings->log,
                    "%s: using the cached files, which may lack an optional one: %s", source->model,
                    error.message);
    }
    json_decref(attempt.parts);
}

static Status fill_cache(ModelSource *source, Error *error) {
    const HubSettings *hub = &source->settings->hub;
    if (!hub_is_revision(hub->revision)) {
        return error_set(error, STATUS_INVALID, "--revision %s is no branch, tag or commit",
                         hub->revision);
    }
    TRY(hub_cache_locate(hub->cache, source->model, &source->cache, error));
    Cached cached = examine_cache(source);
    if (hub->offline && cached == CACHED_UNUSABLE) {
        return error_set(error, STATUS_NOT_FOUND,
                         "no such folder, not complete in %s, and HF_HUB_OFFLINE is set",
                         hub->cache);
    }
    if (hub->offline) {
        return STATUS_OK;
    }
    if (source->updates || cached == CACHED_UNUSABLE) {
        return fetch(source, hub->revision, HUB_PATIENT, error);
    }
    if (cached == CACHED_USABLE) {
        complete_if_possible(source);
    }
    return STATUS_OK;
}

static Status find_in_hub(ModelSource *source, char **path, Error *error) {
    if (!hub_is_model_name(source->model)) {
        return error_set(error, STATUS_NOT_FOUND,
                         "no such folder or file, nor a name of the form org/name");
    }
    if (source->tag != NULL && !hub_is_file_path(source->tag)) {
        return error_set(error, STATUS_INVALID, "a tag such as Q4_K_M must follow the colon");
    }
    TRY(fill_cache(source, error));
    HubPath snapshot = hub_cache_snapshot(&source->cache, source->commit);
    const char *first_part = json_string_value(json_array_get(source->parts, 0));
    *path = first_part != NULL ? memory_format("%s/%s", snapshot.text, first_part)
                               : memory_format("%s", snapshot.text);
    return STATUS_OK;
}

static Status resolve(const Settings *settings, LoadFormat format, bool update,
                      const HubCheck *check, char **path, Error *error) {
    const char *model = settings->model;
    if (access(model, F_OK) == 0) {
        if (update && gguf_is_file(model)) {
            json_auto_t *metadata = NULL;
            TRY(gguf_read_metadata(model, &metadata, error));
        }
        *path = memory_format("%s", model);
        return STATUS_OK;
    }
    // A mistyped path such as models/llama.gguf is not sent to the hub.
    bool is_file_name = fnmatch("*.gguf", model, 0) == 0 && strchr(model, ':') == NULL;
    if (is_file_name || (errno != ENOENT && !hub_is_model_name(model))) {
        return error_set(error, errno == ENOENT ? STATUS_NOT_FOUND : STATUS_SYSTEM, "%s",
                         strerror(errno));
    }
    AUTO_FREE char *name = memory_format("%s", model);
    char *tag = name;
    strsep(&tag, ":");
    json_auto_t *parts = json_array();
    ModelSource source = {
        .model = name,
        .tag = tag,
        .parts = parts,
        .needs_weights = format != LOAD_FORMAT_DUMMY,
        .updates = update,
        .check = check,
        .settings = settings,
    };
    return find_in_hub(&source, path, error);
}

Status hub_resolve(const Settings *settings, LoadFormat format, const HubCheck *check, char **path,
                   Error *error) {
    return error_wrap(error, resolve(settings, format, false, check, path, error), "%s",
                      settings->model);
}

Status hub_survey(const Settings *settings, const HubCheck *check, char **path, bool *lacks_weights,
                  Error *error) {
    TRY(hub_resolve(settings, LOAD_FORMAT_DUMMY, check, path, error));
    Settings offline = *settings;
    offline.hub.offline = true;
    char *whole = NULL;
    *lacks_weights = hub_resolve(&offline, LOAD_FORMAT_AUTO, check, &whole, error) != STATUS_OK;
    free(whole);
    return STATUS_OK;
}

Status hub_pull(const Settings *settings, const HubCheck *check, char **path, Error *error) {
    Status status = resolve(settings, LOAD_FORMAT_AUTO, true, check, path, error);
    return error_wrap(error, status, "%s", settings->model);
}

Status hub_resolve_adapter(const Settings *settings, const char *source, const HubCheck *check,
                           char **path, Error *error) {
    if (access(source, F_OK) == 0) {
        *path = memory_format("%s", source);
        return STATUS_OK;
    }
    if (errno != ENOENT && !hub_is_model_name(source)) {
        return error_set(error, STATUS_INVALID, "%s", strerror(errno));
    }
    AUTO_FREE char *name = memory_format("%s", source);
    char *revision = name;
    strsep(&revision, "@");
    Settings own = *settings;
    own.hub.revision = revision != NULL ? revision : "main";
    if (!hub_is_revision(own.hub.revision)) {
        return error_set(error, STATUS_INVALID, "a branch, tag or commit must follow the @");
    }
    ModelSource adapter = {.model = name, .is_adapter = true, .check = check, .settings = &own};
    return find_in_hub(&adapter, path, error);
}
