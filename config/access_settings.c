#include "config/access_settings.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#include "config/base/memory.h"
#include "config/spelling.h"

enum {
    SLIP_DISTANCE = 2, // One letter that is wrong, or two that are swapped.
};

typedef struct {
    const char *name;
    size_t offset; // Of the setting.
    bool is_list;  // Its server takes commas to separate several values.
} EnvironmentVariable;

static const EnvironmentVariable variables[] = {
    {"PAGODA_API_KEY", offsetof(Settings, api_keys), false},
    {"PAGODA_TENANTS", offsetof(Settings, tenants), false},
    {"PAGODA_SSL_CERTFILE", offsetof(Settings, ssl_certfile), false},
    {"PAGODA_SSL_KEYFILE", offsetof(Settings, ssl_keyfile), false},
    {"VLLM_API_KEY", offsetof(Settings, api_keys), false},
    {"LLAMA_API_KEY", offsetof(Settings, api_keys), true},
    {"LLAMA_ARG_SSL_CERT_FILE", offsetof(Settings, ssl_certfile), false},
    {"LLAMA_ARG_SSL_KEY_FILE", offsetof(Settings, ssl_keyfile), false},
};

// As fnmatch reads them.
static const char tls_names[] = "@(PAGODA|VLLM|LLAMA_ARG)_*@(SSL|TLS|HTTPS|CERT)*";
static const char key_names[] =
    "@(PAGODA_*@(KEY|TENANT|AUTH|SECRET|PASSWORD|API_TOKEN|ACCESS_TOKEN)*|PAGODA_TOKEN|"
    "@(VLLM|LLAMA|LLAMA_ARG|SGLANG|APHRODITE|LOCALAI)_API?(_)KEY*)";

static const char spaces[] = " \t\r\n";

static bool is_blank(const char *text) {
    return text[strspn(text, spaces)] == '\0';
}

static bool matches(const char *pattern, const char *name) {
    return fnmatch(pattern, name, FNM_EXTMATCH | FNM_CASEFOLD) == 0;
}

// `meant` is the name that says what it is for.
static void note_failure(Settings *settings, const char *name, const char *meant,
                         const char *fault) {
    const char **failure = matches(tls_names, meant)   ? &settings->failed_tls
                           : matches(key_names, meant) ? &settings->failed_keys
                                                       : NULL;
    if (failure != NULL) {
        *failure = text_pool_keep(&settings->strings, memory_format("%s %s", name, fault));
    }
}

static void read_known(Settings *settings, const EnvironmentVariable *variable, const char *value) {
    const char **setting = (const char **)((char *)settings + variable->offset);
    if (is_blank(value)) {
        note_failure(settings, variable->name, variable->name, "is empty");
    } else if (variable->is_list && strchr(value, ',') != NULL) {
        note_failure(settings, variable->name, variable->name, "has several keys");
    } else if (*setting == NULL) {
        *setting = value;
        log_info(&settings->log, "%s is in force", variable->name);
    }
}

// The variable of Pagoda's own from which `name` differs by a slip, or else `name`.
static const char *name_meant(const char *name) {
    SpellingHint spelling = {.typed = name};
    for (size_t i = 0; i < COUNT_OF(variables); i++) {
        if (matches("PAGODA_*", variables[i].name)) {
            spelling_offer(&spelling, variables[i].name);
        }
    }
    return spelling.nearest != NULL && spelling.distance <= SLIP_DISTANCE ? spelling.nearest : name;
}

static void note_if_unknown(Settings *settings, const char *entry) {
    char *name = memory_format("%.*s", (int)strcspn(entry, "="), entry);
    bool is_known = options_know_variable(settings_options, entry);
    for (size_t i = 0; i < COUNT_OF(variables); i++) {
        is_known = is_known || strcmp(name, variables[i].name) == 0;
    }
    if (!is_known) {
        note_failure(settings, name, name_meant(name), "is not a setting of Pagoda's");
    }
    free(name);
}

// A secret that comes from a file often ends in a line break, which no header can carry.
static Status trim_key(const char **given, TextPool *pool, Error *error) {
    const char *key = *given + strspn(*given, spaces);
    size_t length = strlen(key);
    while (length > 0 && strchr(spaces, key[length - 1]) != NULL) {
        length--;
    }
    if (length == 0) {
        return error_set(error, STATUS_INVALID, "--api-key, or PAGODA_API_KEY: the KEY is blank");
    }
    *given = text_pool_keep(pool, memory_format("%.*s", (int)length, key));
    return STATUS_OK;
}

Status access_settings_read(Settings *settings, char *const *environment, Error *error) {
    for (char *const *entry = environment; *entry != NULL; entry++) {
        note_if_unknown(settings, *entry);
    }
    // In the table's order, so that the environment's does not choose between two keys.
    for (size_t i = 0; i < COUNT_OF(variables); i++) {
        const char *value = options_find_variable(environment, variables[i].name);
        if (value != NULL) {
            read_known(settings, &variables[i], value);
        }
    }
    for (const char **key = settings->api_keys; *key != NULL; key++) {
        TRY(trim_key(key, &settings->strings, error));
    }
    return STATUS_OK;
}
