#include "server/catalog/parser_flags.h"

#include "config/vllm.h"

// `alone` has no other parser's name than `*name`.
static const char *defer(const Settings *settings, const Settings *alone, const char **name) {
    const char *given = *name;
    if (dialect_check_settings(alone, &(Error){0}) == STATUS_OK ||
        !(settings->has_parser_plugin || vllm_has_parser(given))) {
        return NULL;
    }
    log_info(&settings->log, "Pagoda has no parser named %s, so the chat template decides", given);
    *name = NULL;
    return given;
}

Status parser_flags_defer(Settings *settings, ParserFlags *deferred, Error *error) {
    deferred->calls = defer(settings, &(Settings){.tool_call_parser = settings->tool_call_parser},
                            &settings->tool_call_parser);
    deferred->reasoning =
        defer(settings, &(Settings){.reasoning_parser = settings->reasoning_parser},
              &settings->reasoning_parser);
    return dialect_check_settings(settings, error);
}

static Status refuse(const char *flag, const char *name, Error *error) {
    return error_set(error, STATUS_UNSUPPORTED,
                     "%s: Pagoda has no parser named %s, and the chat template shows no syntax "
                     "that it has",
                     flag, name);
}

Status parser_flags_confirm(const ParserFlags *deferred, const Dialect *dialect, Error *error) {
    if (deferred->calls != NULL && !dialect->calls_are_known) {
        return refuse("--tool-call-parser", deferred->calls, error);
    }
    if (deferred->reasoning != NULL && dialect->reasoning == NULL) {
        return refuse("--reasoning-parser", deferred->reasoning, error);
    }
    return STATUS_OK;
}
