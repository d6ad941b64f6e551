#include "server/openai/chat/dialect.h"

#include <ctype.h>
#include <string.h>

#include "config/base/memory.h"

// A template that mentions the closing marker uses the syntax.
static const ReasoningSyntax reasoning_syntaxes[] = {
    {{"qwen3", "deepseek_r1", "kimi_k2"}, "<think>", "</think>"},
    {{"mistral"}, "[THINK]", "[/THINK]"},
    {{"granite"}, "Here is my thought process:", "Here is my response:"},
};

#define NAME_KEY "{\"name\": \""
#define ARGUMENTS_KEY "\", \"arguments\": "

// Clues are looked for in the template's source and in its rendering of a call to `probe`, with
// white space removed. The first row is also for a template that has no calls of its own.
static const CallSyntax call_syntaxes[] = {
    {.names = {"hermes", "granite4"},
     .clues = {"<tool_call>{\"name\":\"probe\""},
     .opening = "<tool_call>",
     .closing = "</tool_call>",
     .layout = {"\n", NAME_KEY, ARGUMENTS_KEY, "}\n</tool_call>", "\n<tool_call>\n", ""}},
    {.names = {"qwen3_coder", "qwen3_xml"},
     .clues = {"<tool_call><function=probe>"},
     .opening = "<tool_call>",
     .closing = "</tool_call>",
     .body = CALL_BODY_TAGS,
     .layout = {"\n", NAME_KEY, ARGUMENTS_KEY, "}\n</tool_call>", "\n<tool_call>\n", ""}},
    {.names = {"llama3_json", "llama4_json"},
     .clues = {"{\"name\":\"probe\",\"parameters\":{\"key\""},
     .layout = {"", NAME_KEY, "\", \"parameters\": ", "}", "; ", ""}},
    {.names = {"mistral"},
     .clues = {"[TOOL_CALLS][{"},
     .opening = "[TOOL_CALLS]",
     .inner = {"[CALL_ID]", "[ARGS]"},
     .body = CALL_BODY_NAMED,
     .id_style = CALL_ID_NINE,
     .layout = {"[", NAME_KEY, ARGUMENTS_KEY, "}", ", ", "]"}},
    {.names = {"mistral"},
     .clues = {"[TOOL_CALLS]probe"},
     .opening = "[TOOL_CALLS]",
     .inner = {"[CALL_ID]", "[ARGS]"},
     .body = CALL_BODY_NAMED,
     .id_style = CALL_ID_NINE,
     .layout = {"", "", "[ARGS]", "", "[TOOL_CALLS]", ""}},
    {.names = {"granite"},
     .clues = {"<|tool_call|>"},
     .opening = "<|tool_call|>",
     .layout = {"[", NAME_KEY, ARGUMENTS_KEY, "}", ", ", "]"}},
    {.names = {"lfm2"},
     .clues = {"<|tool_call_start|>", "<|tool_list_start|>", "Listoftools:[{"},
     .opening = "<|tool_call_start|>",
     .closing = "<|tool_call_end|>",
     .body = CALL_BODY_PYTHON,
     .layout = {"[", NAME_KEY, ARGUMENTS_KEY, "}", ", ", "]<|tool_call_end|>"}},
    {.names = {"kimi_k2"},
     .clues = {"<|tool_calls_section_begin|>"},
     .opening = "<|tool_calls_section_begin|>",
     .closing = "<|tool_calls_section_end|>",
     .inner = {"<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"},
     .body = CALL_BODY_NAMED,
     .id_style = CALL_ID_NUMBERED,
     .layout = {"", "<|tool_call_begin|>functions.", "<|tool_call_argument_begin|>",
                "<|tool_call_end|>", "", "<|tool_calls_section_end|>"}},
};

static bool is_named(const char *const names[3], const char *name) {
    bool found = false;
    for (size_t i = 0; i < 3 && names[i] != NULL; i++) {
        found = found || strcmp(names[i], name) == 0;
    }
    return found;
}

static bool has_clue(const char *evidence, const CallSyntax *syntax) {
    bool found = false;
    for (size_t i = 0; i < COUNT_OF(syntax->clues) && syntax->clues[i] != NULL; i++) {
        found = found || strstr(evidence, syntax->clues[i]) != NULL;
    }
    return found;
}

// `name` is the operator's choice, or NULL. The evidence still picks among rows of that name.
static const CallSyntax *find_calls(const char *name, const char *evidence) {
    const CallSyntax *named = NULL;
    for (size_t i = 0; i < COUNT_OF(call_syntaxes); i++) {
        const CallSyntax *syntax = &call_syntaxes[i];
        bool is_allowed = name == NULL || is_named(syntax->names, name);
        if (is_allowed && has_clue(evidence, syntax)) {
            return syntax;
        }
        if (is_allowed && name != NULL && named == NULL) {
            named = syntax;
        }
    }
    return named;
}

static const ReasoningSyntax *find_reasoning(const char *name, const char *source) {
    for (size_t i = 0; i < COUNT_OF(reasoning_syntaxes); i++) {
        const ReasoningSyntax *syntax = &reasoning_syntaxes[i];
        if (name != NULL ? is_named(syntax->names, name)
                         : strstr(source, syntax->closing) != NULL) {
            return syntax;
        }
    }
    return NULL;
}

const CallSyntax *dialect_named_calls(const char *name) {
    return find_calls(name, "");
}

Status dialect_check_settings(const Settings *settings, Error *error) {
    const char *calls = settings->tool_call_parser;
    if (calls != NULL && dialect_named_calls(calls) == NULL) {
        return error_set(error, STATUS_INVALID,
                         "--tool-call-parser: must be hermes, qwen3_coder, llama3_json, mistral, "
                         "granite, lfm2 or kimi_k2, not '%s'",
                         calls);
    }
    const char *reasoning = settings->reasoning_parser;
    if (reasoning != NULL && strcmp(reasoning, "none") != 0 &&
        find_reasoning(reasoning, "") == NULL) {
        return error_set(error, STATUS_INVALID,
                         "--reasoning-parser: must be qwen3, deepseek_r1, kimi_k2, mistral, "
                         "granite or none, not '%s'",
                         reasoning);
    }
    return STATUS_OK;
}

static void append_without_space(Bytes *evidence, Slice text) {
    for (size_t i = 0; i < text.length; i++) {
        bytes_append(evidence, &text.data[i], !isspace((unsigned char)text.data[i]));
    }
}

// Takes over `variables`, and adds the text to `evidence` unless that is NULL. False if refused.
static bool try_rendering(const ChatTemplate *chat_template, json_t *variables, Bytes *evidence) {
    MarkedText text = {0};
    Error error;
    bool rendered = chat_template_render(chat_template, variables, &text, &error) == STATUS_OK;
    if (evidence != NULL) {
        append_without_space(evidence, bytes_slice(&text.bytes));
    }
    marked_text_free(&text);
    json_decref(variables);
    return rendered;
}

// Adds the rendering of a question that is answered by `count` calls. False if it is refused.
static bool render_probe(const ChatTemplate *chat_template, int count, Bytes *evidence) {
    json_t *calls = json_array();
    for (int i = 0; i < count; i++) {
        json_array_append_new(calls, json_pack("{ssss s{ss s{ss}}}", "id", "a1b2c3d4e", "type",
                                               "function", "function", "name", "probe", "arguments",
                                               "key", "ProbeArgument"));
    }
    json_t *tool = json_pack("{ss s{ssss s{ss s{} s[]}}}", "type", "function", "function", "name",
                             "probe", "description", "ProbeDescription", "parameters", "type",
                             "object", "properties", "required");
    json_t *variables = json_pack("{s[o] s[{ssss} {ssssso}] sb}", "tools", tool, "messages", "role",
                                  "user", "content", "?", "role", "assistant", "content", "",
                                  "tool_calls", calls, "add_generation_prompt", false);
    return try_rendering(chat_template, variables, evidence);
}

// `roles` has a letter for each message. An 'e' is an assistant's that is empty.
static bool takes_roles(const ChatTemplate *chat_template, const char *roles) {
    json_t *messages = json_array();
    for (const char *letter = roles; *letter != '\0'; letter++) {
        const char *role = *letter == 's' ? "system" : *letter == 'u' ? "user" : "assistant";
        json_array_append_new(
            messages, json_pack("{ssss}", "role", role, "content", *letter == 'e' ? "" : "?"));
    }
    json_t *variables = json_pack("{sosb}", "messages", messages, "add_generation_prompt", true);
    return try_rendering(chat_template, variables, NULL);
}

// Takes over `content`.
static bool shows_content(const ChatTemplate *chat_template, json_t *content) {
    Bytes shown = {0};
    try_rendering(chat_template,
                  json_pack("{s[{ssso}] sb}", "messages", "role", "user", "content", content,
                            "add_generation_prompt", true),
                  &shown);
    bool is_shown = strstr(bytes_slice(&shown).data, "ProbeContent") != NULL;
    bytes_free(&shown);
    return is_shown;
}

static void find_refusals(const ChatTemplate *chat_template, Dialect *dialect) {
    dialect->one_system_message =
        takes_roles(chat_template, "su") && !takes_roles(chat_template, "ssu");
    dialect->one_user_message =
        takes_roles(chat_template, "u") && !takes_roles(chat_template, "uu");
    dialect->refuses_silence =
        takes_roles(chat_template, "uau") && !takes_roles(chat_template, "ueu");
    dialect->needs_parts =
        !shows_content(chat_template, json_string("ProbeContent")) &&
        shows_content(chat_template, json_pack("[{ssss}]", "type", "text", "text", "ProbeContent"));
}

static void log_dialect(const Log *log, const Dialect *dialect, bool shows_tools) {
    const char *calls = dialect->calls_are_foreign ? "an unknown" : dialect->calls->names[0];
    const ReasoningSyntax *reasoning = dialect->reasoning;
    log_info(log, "chat: tool calls in %s syntax%s; reasoning %s%s", calls,
             shows_tools ? "" : ", though the template shows the model no tools",
             reasoning != NULL ? "ends at " : "is not looked for",
             reasoning != NULL ? reasoning->closing : "");
}

Dialect dialect_find(const EngineInfo *info, const Settings *settings) {
    const ChatTemplate *chat_template = info->chat_template;
    Dialect dialect = {.calls = &call_syntaxes[0]};
    if (chat_template == NULL) {
        return dialect;
    }
    const char *source = chat_template_source(chat_template);
    Bytes gathered = {0};
    append_without_space(&gathered, slice_of(source));
    bool takes_calls = render_probe(chat_template, 1, &gathered);
    dialect.one_call_a_message = takes_calls && !render_probe(chat_template, 2, &gathered);
    find_refusals(chat_template, &dialect);
    const char *evidence = bytes_slice(&gathered).data;
    bool shows_calls = strstr(evidence, "ProbeArgument") != NULL;

    const CallSyntax *calls = find_calls(settings->tool_call_parser, evidence);
    dialect.calls = calls != NULL ? calls : dialect.calls;
    dialect.calls_are_foreign = shows_calls && calls == NULL;
    dialect.calls_are_content = takes_calls && !shows_calls && dialect.calls->opening != NULL &&
                                has_clue(evidence, dialect.calls);
    dialect.reasoning = find_reasoning(settings->reasoning_parser, source);
    dialect.has_reasoning_token =
        dialect.reasoning != NULL &&
        tokenizer_find(info->tokenizer, slice_of(dialect.reasoning->opening)) >= 0;
    log_dialect(&settings->log, &dialect,
                !takes_calls || strstr(evidence, "ProbeDescription") != NULL);
    bytes_free(&gathered);
    return dialect;
}
