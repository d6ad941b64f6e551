#include "config/hub_settings.h"

#include <pwd.h>
#include <string.h>
#include <unistd.h>

#include "config/base/file.h"
#include "config/base/memory.h"

enum {
    TOKEN_FILE_LIMIT = 4096,
};

// NULL if it is unset or empty.
static const char *variable(char *const *environment, const char *name) {
    const char *value = options_find_variable(environment, name);
    return value != NULL && *value != '\0' ? value : NULL;
}

static const char *either(const char *first, const char *second) {
    return first != NULL ? first : second;
}

static const char *home_folder(char *const *environment) {
    const char *home = variable(environment, "HOME");
    if (home != NULL) {
        return home;
    }
    const struct passwd *user = getpwuid(getuid());
    return user != NULL ? user->pw_dir : ".";
}

static const char *child_of(const char *parent, const char *name, TextPool *pool) {
    return text_pool_keep(pool, memory_format("%s/%s", parent, name));
}

// The path in the variable `name`, or else `usual`.
static const char *path_in(char *const *environment, const char *name, const char *usual,
                           TextPool *pool) {
    const char *path = either(variable(environment, name), usual);
    if (strncmp(path, "~/", 2) == 0) {
        return text_pool_keep(pool, memory_format("%s%s", home_folder(environment), path + 1));
    }
    return path;
}

static const char *saved_token(const char *path, TextPool *pool) {
    Bytes text = {0};
    if (file_read_text(path, TOKEN_FILE_LIMIT, &text, &(Error){0}) != STATUS_OK) {
        return NULL;
    }
    text_pool_keep(pool, text.data);
    return strtok_r(text.data, " \t\r\n", &(char *){NULL});
}

void hub_settings_read(HubSettings *hub, char *const *environment, TextPool *pool) {
    const char *caches = child_of(home_folder(environment), ".cache", pool);
    caches = path_in(environment, "XDG_CACHE_HOME", caches, pool);
    const char *home = path_in(environment, "HF_HOME", child_of(caches, "huggingface", pool), pool);
    const char *cache =
        path_in(environment, "HUGGINGFACE_HUB_CACHE", child_of(home, "hub", pool), pool);
    hub->cache = either(hub->cache, path_in(environment, "HF_HUB_CACHE", cache, pool));

    hub->token = either(hub->token, variable(environment, "HF_TOKEN"));
    hub->token = either(hub->token, variable(environment, "HUGGING_FACE_HUB_TOKEN"));
    if (hub->token == NULL) {
        const char *usual = child_of(home, "token", pool);
        hub->token = saved_token(path_in(environment, "HF_TOKEN_PATH", usual, pool), pool);
    }

    const char *endpoint = either(variable(environment, "HF_ENDPOINT"), "https://huggingface.co");
    int length = (int)strlen(endpoint);
    while (length > 0 && endpoint[length - 1] == '/') {
        length--;
    }
    hub->endpoint = text_pool_keep(pool, memory_format("%.*s", length, endpoint));
    hub->certificates = variable(environment, "SSL_CERT_FILE");

    // Any word that does not mean true means false.
    const char *offline = either(variable(environment, "HF_HUB_OFFLINE"), "false");
    option_parse_bool(NULL, offline, &hub->offline, &(Error){0});
}
