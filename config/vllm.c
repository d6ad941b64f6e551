#include "config/vllm.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#include "config/base/field.h"
#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "config/base/words.h"
#include "config/vllm_flags.h"

// The variables that are not only passed over. VLLM_API_KEY is access_settings.c's.
static const struct {
    const char *name;
    char *flag; // That it stands for. With none it is refused, unless it is off.
} variables[] = {
    {"VLLM_BATCH_INVARIANT", "--deterministic"},
    {"VLLM_ALLOW_LONG_MAX_MODEL_LEN", "--allow-long-max-model-len"},
    {"VLLM_ALLOW_RUNTIME_LORA_UPDATING", "--allow-runtime-lora-updating"},
    {"VLLM_LOGGING_LEVEL", "--log-level"},
    {"VLLM_MAX_N_SEQUENCES", "--max-n"},
    {"VLLM_MAX_STOP_STRINGS", "--max-stop-strings"},
    {"VLLM_USE_MODELSCOPE", NULL},
    {"VLLM_MODEL_REDIRECT_PATH", NULL},
    {"VLLM_SKIP_MODEL_NAME_VALIDATION", NULL},
    {"VLLM_SYSTEM_START_DATE", NULL},
    {"VLLM_GPT_OSS_HARMONY_SYSTEM_INSTRUCTIONS", NULL},
};

static void pass_over(Settings *settings, const char *name, const char *reason) {
    json_object_set_new(settings->passed_over, name, json_string(reason));
}

static bool is_off(const char *text) {
    bool is_on = true;
    option_parse_bool(NULL, text, &is_on, &(Error){0});
    return !is_on;
}

static bool is_empty(const char *harmless, const json_t *value) {
    return json_is_null(value) || field_is_text(value, "") ||
           (json_is_false(value) && words_have(harmless, slice_of("false")));
}

// `harmless` has the words that follow the flag's '=' in the table.
static bool asks_for_nothing(const char *harmless, const char *text) {
    json_t *value = json_loads(text, 0, NULL);
    bool is_nothing = value != NULL || words_have(harmless, slice_of(text));
    const char *name = NULL;
    json_t *member = NULL;
    json_object_foreach(value, name, member) {
        is_nothing =
            is_nothing && (is_empty(harmless, member) || words_have(harmless, slice_of(name)));
    }
    for (size_t i = 0; i < json_array_size(value); i++) {
        is_nothing = is_nothing && words_have(harmless, field_slice(json_array_get(value, i)));
    }
    json_decref(value);
    return is_nothing;
}

static Status parse_flag(const Option *option, const char *text, void *field, Error *error) {
    const VllmFlags *row = option->context;
    bool is_switch = option->placeholder == NULL;
    bool is_on = true;
    TRY(is_switch ? option_parse_bool(option, text, &is_on, error) : STATUS_OK);
    if (!row->is_refused) {
        pass_over(field, option->flag, is_on ? row->reason : "Pagoda has no such switch");
    } else if (is_switch ? is_on : !asks_for_nothing(option->otherwise, text)) {
        return error_set(error, STATUS_UNSUPPORTED, "%s", row->reason);
    }
    return STATUS_OK;
}

// Cuts `word` up, to keep its parts.
static Option option_of(const VllmFlags *row, char *word) {
    char *values = word;
    strsep(&values, "=");
    Option option = {word, .parse = parse_flag, .otherwise = values, .context = row};
    if (values != NULL) {
        option.placeholder = "VALUE";
        option.takes_json = true;
        option.parse_more = strcmp(values, "...") == 0 ? parse_flag : NULL;
        for (char *bar = values; (bar = strchr(bar, '|')) != NULL;) {
            *bar = ' ';
        }
    }
    return option;
}

OptionTable vllm_extend_options(OptionTable own, Settings *settings) {
    Option *items = memory_copy(own.items, own.count, sizeof *items);
    size_t count = own.count;
    size_t capacity = count;
    for (const VllmFlags *row = vllm_flags; row->flags != NULL; row++) {
        char *words = memory_format("%s", row->flags);
        text_pool_keep(&settings->strings, words);
        while (words != NULL) {
            items = memory_grow(items, &capacity, count + 1, sizeof *items);
            items[count++] = option_of(row, strsep(&words, " "));
        }
    }
    return (OptionTable){items, count};
}

static Status read_variable(const char *name, const char *value, Settings *settings, Error *error) {
    for (size_t i = 0; i < COUNT_OF(variables); i++) {
        if (strcmp(name, variables[i].name) != 0) {
            continue;
        }
        if (variables[i].flag == NULL) {
            return is_off(value) ? STATUS_OK
                                 : error_set(error, STATUS_UNSUPPORTED,
                                             "it would change which model replies, or how, in a "
                                             "way that Pagoda lacks");
        }
        char *argument = memory_format("%s=%s", variables[i].flag, value);
        text_pool_keep(&settings->strings, argument);
        return options_read_arguments(settings_options, (char *[]){argument, NULL}, settings, NULL,
                                      error);
    }
    if (strcmp(name, "VLLM_API_KEY") != 0) {
        pass_over(settings, name, "Pagoda has no such setting");
    }
    return STATUS_OK;
}

Status vllm_read_environment(char *const *environment, Settings *settings, Error *error) {
    for (; *environment != NULL; environment++) {
        if (fnmatch("VLLM_*=?*", *environment, 0) != 0 ||
            options_variable_is_foreign(*environment)) {
            continue;
        }
        char *value = memory_format("%s", *environment);
        text_pool_keep(&settings->strings, value);
        const char *name = strsep(&value, "=");
        TRY(error_wrap(error, read_variable(name, value, settings, error), "%s", name));
    }
    return STATUS_OK;
}

// Drafts change only how fast a reply comes, so a method that Pagoda lacks is passed over.
Status vllm_parse_method(const Option *option, const char *text, void *field, Error *error) {
    Settings *settings = field;
    if (words_have(vllm_draft_methods, slice_of(text))) {
        pass_over(settings, option->flag,
                  "Pagoda lacks this method, and replies are the same without");
        text = "none";
    }
    text = words_have("ngram_gpu [ngram]", slice_of(text)) ? "ngram"
           : fnmatch("*_mtp", text, 0) == 0                ? "mtp"
                                                           : text;
    settings->names_speculation = true;
    return option_parse_enum(option, text, &settings->speculation, error);
}

Status vllm_parse_draft_model(const Option *option, const char *text, void *field, Error *error) {
    Settings *settings = field;
    bool is_ngram = words_have("ngram [ngram]", slice_of(text));
    if (!settings->names_speculation) {
        settings->speculation = is_ngram ? SPECULATION_NGRAM : SPECULATION_DRAFT_MODEL;
    }
    return option_parse_text(option, text, &settings->draft_model, error);
}

// The settings keep a copy.
static Status read_text(const json_t *config, const char *name, Settings *settings,
                        const char **text, Error *error) {
    TRY(field_string(config, name, text, error));
    if (field_get(config, name) != NULL) {
        *text = text_pool_keep(&settings->strings, memory_format("%s", *text));
    }
    return STATUS_OK;
}

static Status read_speculation(const Option *option, const json_t *config, Settings *settings,
                               Error *error) {
    const char *method = NULL;
    const char *model = NULL;
    TRY(field_string(config, "method", &method, error));
    TRY(read_text(config, "model", settings, &model, error));
    TRY(read_text(config, "revision", settings, &settings->draft_revision, error));
    if (method != NULL) {
        TRY(error_wrap(error, vllm_parse_method(option, method, settings, error), "method"));
    }
    if (model != NULL) {
        TRY(error_wrap(error, vllm_parse_draft_model(option, model, settings, error), "model"));
    }
    int32_t tokens = settings->draft_tokens;
    TRY(field_integer(config, "num_speculative_tokens", 1, INT32_MAX, &tokens, error));
    settings->draft_tokens = MIN(tokens, SETTINGS_MAX_DRAFT_TOKENS);
    // As in vLLM, a depth alone asks for the model's own head.
    if (!settings->names_speculation && settings->draft_model == NULL && tokens > 0) {
        settings->speculation = SPECULATION_MTP;
    }
    return STATUS_OK;
}

Status vllm_parse_speculation(const Option *option, const char *text, void *field, Error *error) {
    json_t *config = NULL;
    TRY(option_parse_object(option, text, &config, error));
    Status status = read_speculation(option, config, field, error);
    json_decref(config);
    return status;
}

static Status check_same(const char *flag, const char *given, const char *own, Error *error) {
    if (given != NULL && strcmp(given, own) != 0) {
        return error_set(error, STATUS_UNSUPPORTED,
                         "%s: Pagoda reads a model's own tokenizer, so it must be '%s'", flag, own);
    }
    return STATUS_OK;
}

Status vllm_finish(Settings *settings, Error *error) {
    TRY(check_same("--tokenizer", settings->tokenizer, settings->model, error));
    TRY(check_same("--tokenizer-revision", settings->tokenizer_revision, settings->hub.revision,
                   error));
    if (settings->weight_type != NULL && settings->load_format != LOAD_FORMAT_DUMMY &&
        words_have(vllm_stored_quantizations, slice_of(settings->weight_type))) {
        pass_over(settings, "--quantization", "a model's files say how it is quantised");
        settings->weight_type = NULL;
    }
    if (settings->has_parser_plugin) {
        pass_over(settings, "parser plugin", "Pagoda runs no Python");
    }
    vllm_log_passed_over(settings);
    return STATUS_OK;
}

void vllm_log_passed_over(const Settings *settings) {
    FOR_EACH_MEMBER(name, reason, settings->passed_over) {
        log_info(&settings->log, "vLLM's %s has no effect: %s", name, json_string_value(reason));
    }
}

bool vllm_has_parser(const char *name) {
    return words_have(vllm_parsers, slice_of(name));
}
