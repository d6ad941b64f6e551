#include "engine/load/hub/cache.h"

#include <errno.h>
#include <glob.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "config/base/file.h"

#define SNAPSHOTS "/snapshots/"
#define HEX_DIGITS "0123456789abcdef"

enum {
    MAX_NAME_LENGTH = 200,
    MAX_ROOT_LENGTH = PATH_MAX / 2
};

// The number of names between slashes, or 0 if any is not a plain name.
static int count_plain_names(const char *text) {
    static const char plain[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-";
    if (strlen(text) > MAX_NAME_LENGTH) {
        return 0;
    }
    for (int count = 1;; count++) {
        size_t length = strspn(text, plain);
        if (length == 0 || text[0] == '.') {
            return 0;
        }
        if (text[length] != '/') {
            return text[length] == '\0' ? count : 0;
        }
        text += length + 1;
    }
}

bool hub_is_model_name(const char *text) {
    return count_plain_names(text) == 2 && strstr(text, "--") == NULL;
}

bool hub_is_file_name(const char *text) {
    return count_plain_names(text) == 1;
}

bool hub_is_file_path(const char *text) {
    return hub_is_file_name(text) || count_plain_names(text) == 2;
}

bool hub_is_revision(const char *text) {
    return count_plain_names(text) > 0;
}

bool hub_is_digest(const char *text, size_t length) {
    return strspn(text, HEX_DIGITS) == length && text[length] == '\0';
}

HubPath hub_path(const char *format, ...) {
    HubPath path;
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(path.text, sizeof path.text, format, arguments);
    va_end(arguments);
    INVARIANT(length >= 0 && length < (int)sizeof path.text);
    return path;
}

Status hub_path_failure(const HubPath *path, Error *error) {
    bool full = errno == ENOSPC || errno == EDQUOT;
    return error_set(error, STATUS_SYSTEM, "%s: %s%s", path->text, strerror(errno),
                     full ? " (free some, or set HF_HOME to a larger disk)" : "");
}

Status hub_path_make_parents(const HubPath *path, Error *error) {
    HubPath parent = *path;
    for (char *end = strchr(parent.text + 1, '/'); end != NULL; end = strchr(end + 1, '/')) {
        *end = '\0';
        if (mkdir(parent.text, 0777) != 0 && errno != EEXIST) {
            return hub_path_failure(&parent, error);
        }
        *end = '/';
    }
    return STATUS_OK;
}

Status hub_cache_locate(const char *root, const char *model, HubCache *cache, Error *error) {
    if (strlen(root) > MAX_ROOT_LENGTH) {
        return error_set(error, STATUS_INVALID, "the cache's path is over %d bytes long",
                         MAX_ROOT_LENGTH);
    }
    const char *slash = strchr(model, '/');
    HubPath name = hub_path("models--%.*s--%s", (int)(slash - model), model, slash + 1);
    cache->folder = hub_path("%s/%s", root, name.text);
    cache->locks = hub_path("%s/.locks/%s", root, name.text);
    return STATUS_OK;
}

HubPath hub_cache_snapshot(const HubCache *cache, const char *commit) {
    return hub_path("%s" SNAPSHOTS "%s", cache->folder.text, commit);
}

Slice hub_cache_snapshot_of(const char *path) {
    for (const char *found = path; (found = strstr(found, SNAPSHOTS)) != NULL; found++) {
        const char *commit = found + strlen(SNAPSHOTS);
        if (strspn(commit, HEX_DIGITS) == HUB_COMMIT_LENGTH && commit[HUB_COMMIT_LENGTH] == '/') {
            return (Slice){path, (size_t)(commit - path) + HUB_COMMIT_LENGTH + 1};
        }
    }
    return (Slice){path, 0};
}

// Makes an entry under a name of this thread's own, then moves it to `path` in one step.
static Status replace(const HubPath *path, int (*make)(const char *content, const char *path),
                      const char *content, Error *error) {
    TRY(hub_path_make_parents(path, error));
    HubPath draft = hub_path("%s.%d.incomplete", path->text, (int)gettid());
    unlink(draft.text);
    if (make(content, draft.text) != 0 || rename(draft.text, path->text) != 0) {
        Status status = hub_path_failure(path, error);
        unlink(draft.text);
        return status;
    }
    return STATUS_OK;
}

// Takes and returns what symlink() does.
static int write_text(const char *content, const char *path) {
    FILE *file = fopen(path, "we");
    if (file == NULL) {
        return -1;
    }
    fputs(content, file);
    return fclose(file);
}

static HubPath ref_path(const HubCache *cache, const char *revision) {
    return hub_path("%s/refs/%s", cache->folder.text, revision);
}

bool hub_cache_read_ref(const HubCache *cache, const char *revision,
                        char commit[HUB_COMMIT_LENGTH + 1]) {
    AUTO_FREE Bytes text = {0};
    const char *found = revision;
    if (file_read_text(ref_path(cache, revision).text, 64, &text, &(Error){0}) == STATUS_OK) {
        text.data[strcspn(text.data, "\r\n")] = '\0';
        found = text.data;
    }
    bool known = hub_is_digest(found, HUB_COMMIT_LENGTH);
    if (known) {
        memcpy(commit, found, HUB_COMMIT_LENGTH + 1);
    }
    return known;
}

Status hub_cache_write_ref(const HubCache *cache, const char *revision, const char *commit,
                           Error *error) {
    if (strcmp(revision, commit) == 0) {
        return STATUS_OK;
    }
    HubPath path = ref_path(cache, revision);
    return replace(&path, write_text, commit, error);
}

static HubPath file_path(const HubCache *cache, const char *commit, const char *name) {
    return hub_path("%s/%s", hub_cache_snapshot(cache, commit).text, name);
}

bool hub_cache_has(const HubCache *cache, const char *commit, const char *name) {
    return access(file_path(cache, commit, name).text, F_OK) == 0;
}

json_t *hub_cache_list_gguf(const HubCache *cache, const char *commit) {
    HubPath snapshot = hub_cache_snapshot(cache, commit);
    AUTO_FREE Bytes pattern = {0};
    for (const char *letter = snapshot.text; *letter != '\0'; letter++) {
        bytes_format(&pattern, "%s%c", strchr("\\*?[{", *letter) != NULL ? "\\" : "", *letter);
    }
    bytes_format(&pattern, "/{,*/}*.gguf");
    json_t *names = json_array();
    AUTO(globfree) glob_t found = {0};
    glob(pattern.data, GLOB_BRACE, NULL, &found);
    for (size_t i = 0; i < found.gl_pathc; i++) {
        json_array_append_new(names, json_string(found.gl_pathv[i] + strlen(snapshot.text) + 1));
    }
    return names;
}

static HubPath listing_path(const HubCache *cache, const char *commit) {
    return hub_path("%s/.listings/%s", cache->folder.text, commit);
}

json_t *hub_cache_read_listing(const HubCache *cache, const char *commit) {
    return json_load_file(listing_path(cache, commit).text, 0, NULL);
}

Status hub_cache_write_listing(const HubCache *cache, const char *commit, const json_t *names,
                               Error *error) {
    HubPath path = listing_path(cache, commit);
    AUTO_FREE char *text = json_dumps(names, JSON_COMPACT);
    return replace(&path, write_text, text, error);
}

Status hub_cache_link(const HubCache *cache, const char *commit, const char *name, const char *etag,
                      Error *error) {
    HubPath path = file_path(cache, commit, name);
    HubPath blob = hub_path("%s../../blobs/%s", strchr(name, '/') != NULL ? "../" : "", etag);
    return replace(&path, symlink, blob.text, error);
}

static HubPath absence_path(const HubCache *cache, const char *commit, const char *name) {
    return hub_path("%s/.no_exist/%s/%s", cache->folder.text, commit, name);
}

bool hub_cache_is_absent(const HubCache *cache, const char *commit, const char *name) {
    return access(absence_path(cache, commit, name).text, F_OK) == 0;
}

Status hub_cache_mark_absent(const HubCache *cache, const char *commit, const char *name,
                             Error *error) {
    HubPath path = absence_path(cache, commit, name);
    return replace(&path, write_text, "", error);
}
