// The commands that take a model. They share one table of settings, so that one file serves all.
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

#include "config/base/field.h"
#include "config/base/memory.h"
#include "config/models.h"
#include "engine/core/open.h"
#include "engine/engine.h"
#include "engine/load/hub/hub.h"
#include "engine/quantize/quantize.h"
#include "server/commands/command.h"
#include "server/server.h"

typedef Status SettingsAction(const Settings *settings, Error *error);

static Status with_settings(Invocation *invocation, SettingsAction *action, Error *error) {
    Settings settings;
    Status status = settings_read(invocation->arguments, invocation->environment, &settings, error);
    invocation->log = settings.log;
    if (status == STATUS_OK) {
        status = action(&settings, error);
    }
    settings_free(&settings);
    return status;
}

static Status serve(const Settings *settings, Error *error) {
    TRY(settings_check_serving(settings, error));
    return server_run(settings, error);
}

static Status for_each_model(const Settings *settings, SettingsAction *action, Error *error) {
    AUTO(models_free) ModelEntries entries = {0};
    TRY(models_read(settings, &entries, error));
    for (size_t i = 0; i < entries.count; i++) {
        TRY(action(&entries.items[i].settings, error));
    }
    return STATUS_OK;
}

static Status pull_one(const Settings *settings, Error *error) {
    char *path = NULL;
    TRY(hub_pull(settings, &engine_hub_check, &path, error));
    puts(path);
    free(path);
    AUTO_FREE char *drafter = NULL;
    TRY(engine_fetch_drafter(settings, &drafter, error));
    if (drafter != NULL) {
        puts(drafter);
    }
    FOR_EACH_MEMBER(name, adapter, settings->adapters) {
        const char *source = json_string_value(field_get(adapter, "path"));
        AUTO_FREE char *folder = NULL;
        Status status = adapter_fetch(settings, source, &folder, error);
        TRY(error_wrap(error, status, "adapter '%s'", name));
        puts(folder);
    }
    return STATUS_OK;
}

static Status pull(const Settings *settings, Error *error) {
    return for_each_model(settings, pull_one, error);
}

static Status inspect_one(const Settings *settings, Error *error) {
    Bytes report = {0};
    if (settings->models != NULL) {
        printf("\n[%s]\n", settings->served_model_names[0]);
    }
    Status status = engine_inspect(settings, &report, error);
    fputs(bytes_slice(&report).data, stdout);
    bytes_free(&report);
    return status;
}

static Status inspect(const Settings *settings, Error *error) {
    return for_each_model(settings, inspect_one, error);
}

static Status run_serve(Invocation *invocation, Error *error) {
    return with_settings(invocation, serve, error);
}

static Status run_pull(Invocation *invocation, Error *error) {
    return with_settings(invocation, pull, error);
}

static Status run_inspect(Invocation *invocation, Error *error) {
    return with_settings(invocation, inspect, error);
}

static Status run_quantize(Invocation *invocation, Error *error) {
    char *const *words = invocation->arguments;
    for (size_t i = 0; i < 3; i++) {
        if (words[i] == NULL || words[i][0] == '-') {
            return error_set(error, STATUS_INVALID, "expected: pagoda quantize %s",
                             command_quantize.synopsis);
        }
    }
    // The settings see only the model and the flags.
    size_t count = 3;
    while (words[count] != NULL) {
        count++;
    }
    char **arguments = memory_copy(words + 2, count - 1, sizeof *arguments);
    arguments[0] = words[0];
    Settings settings;
    Status status = settings_read(arguments, invocation->environment, &settings, error);
    invocation->log = settings.log;
    if (status == STATUS_OK) {
        signal(SIGXFSZ, SIG_IGN); // So that a limit on file size is an error like any other.
        status = quantize_model(&settings, words[1], words[2], error);
    }
    settings_free(&settings);
    free(arguments);
    return status;
}

const Command command_serve = {
    "serve", "MODEL [flags]",
    "Serve a folder, a GGUF file or org/name from the hub, over OpenAI's API", &settings_options,
    run_serve};
const Command command_pull = {"pull", "MODEL [flags]", "Download a model, and print its path",
                              &settings_options, run_pull};
const Command command_inspect = {"inspect", "MODEL [flags]",
                                 "Describe a model, and what fits on this device",
                                 &settings_options, run_inspect};
const Command command_quantize = {
    "quantize", "MODEL OUT.gguf TYPE [flags]",
    "Write GGUF, as Q2_K, Q3_K_M, Q4_0, Q4_K_M, Q5_K_M, Q6_K, Q8_0, BF16, F16 or F32",
    &settings_options, run_quantize};
