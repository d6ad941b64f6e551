#include "server/chat/dialect.h"

#include <ctype.h>
#include <string.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "config/base/words.h"
#include "server/chat/probe.h"

// A template that mentions the closing marker uses the syntax.
static const ReasoningSyntax reasoning_syntaxes[] = {
    {"qwen3 deepseek_r1 deepseek_v3 deepseek_v4 kimi_k2 glm45 glm47 nemotron_v3 nano_v3 "
     "poolside_v1 step3p5",
     "<think>", "</think>", false},
    {"mistral", "[THINK]", "[/THINK]", false},
    {"granite", "Here is my thought process:", "Here is my response:", false},
    {"gemma4", "<|channel>thought", "<channel|>", true},
    {"openai_gptoss", "<|channel|>analysis<|message|>", "<|channel|>final<|message|>", false},
};

static const CallNotation qwen_notation = {
    {"<function=", ">\n", "</function>\n</tool_call>"},
    {"<parameter=", ">\n", "", "\n</parameter>\n", "<parameter </parameter> </function>", false},
};
static const CallNotation glm_notation = {
    {"", "", "</tool_call>"},
    {"<arg_key>", "</arg_key><arg_value>", "", "</arg_value>", "</arg_value>", false},
};
static const CallNotation gemma_notation = {
    {"call:", "", "<tool_call|>"},
    {"", ":", GEMMA_QUOTE, GEMMA_QUOTE, GEMMA_QUOTE, true},
};

#define NAME_KEY "{\"name\": \""
#define ARGUMENTS_KEY "\", \"arguments\": "
#define DEEPSEEK(name) "<｜tool▁" name "｜>"

// Clues are looked for in the template's source and in its rendering of a call to `probe`, with
// white space removed. The first row is also for a template that has no calls of its own.
static const CallSyntax call_syntaxes[] = {
    {.names = "hermes granite4",
     .clues = {"<tool_call>{\"name\":\"probe\"", "<tool_call>{'name':'probe'",
               "<tool_call>{\"arguments\":{\"key\"", "<tool_call>{\"id\":\"a1b2",
               "<tool_call>{\"type\":\"function\""},
     .opening = "<tool_call>",
     .closing = "</tool_call>",
     .layout = {"\n", {NAME_KEY, ARGUMENTS_KEY, "}\n</tool_call>"}, "\n<tool_call>\n", ""}},
    {.names = "qwen3_coder qwen3_xml step3p5",
     .clues = {"<tool_call><function=probe>"},
     .opening = "<tool_call>",
     .closing = "</tool_call>",
     .body = CALL_BODY_TAGS,
     .notation = &qwen_notation,
     .layout = {"\n", {NAME_KEY, ARGUMENTS_KEY, "}\n</tool_call>"}, "\n<tool_call>\n", ""}},
    {.names = "hermes granite4",
     .clues = {"<tool_call>[{"},
     .opening = "<tool_call>",
     .closing = "</tool_call>",
     .layout = {"[", {NAME_KEY, ARGUMENTS_KEY, "}"}, ", ", "]</tool_call>"}},
    {.names = "llama3_json llama4_json",
     .clues = {"{\"name\":\"probe\",\"parameters\":{\"key\""},
     .layout = {"", {NAME_KEY, "\", \"parameters\": ", "}"}, "; ", ""}},
    {.names = "mistral",
     .clues = {"[TOOL_CALLS][{"},
     .opening = "[TOOL_CALLS]",
     .inner = {"[CALL_ID]", "[ARGS]"},
     .body = CALL_BODY_NAMED,
     .id_style = CALL_ID_NINE,
     .layout = {"[", {NAME_KEY, ARGUMENTS_KEY, "}"}, ", ", "]"}},
    {.names = "mistral",
     .clues = {"[TOOL_CALLS]probe"},
     .opening = "[TOOL_CALLS]",
     .inner = {"[CALL_ID]", "[ARGS]"},
     .body = CALL_BODY_NAMED,
     .id_style = CALL_ID_NINE,
     .layout = {"", {"", "[ARGS]", ""}, "[TOOL_CALLS]", ""}},
    {.names = "phi4_mini_json",
     .clues = {"<|/tool|>"},
     .opening = "<|tool_call|>",
     .closing = "<|/tool_call|>",
     .layout = {"[", {NAME_KEY, ARGUMENTS_KEY, "}"}, ", ", "]<|/tool_call|>"}},
    {.names = "granite",
     .clues = {"<|tool_call|>"},
     .opening = "<|tool_call|>",
     .layout = {"[", {NAME_KEY, ARGUMENTS_KEY, "}"}, ", ", "]"}},
    {.names = "lfm2",
     .clues = {"<|tool_call_start|>", "<|tool_list_start|>", "Listoftools:[{"},
     .opening = "<|tool_call_start|>",
     .closing = "<|tool_call_end|>",
     .body = CALL_BODY_PYTHON,
     .layout = {"[", {NAME_KEY, ARGUMENTS_KEY, "}"}, ", ", "]<|tool_call_end|>"}},
    {.names = "kimi_k2",
     .clues = {"<|tool_calls_section_begin|>"},
     .opening = "<|tool_calls_section_begin|>",
     .closing = "<|tool_calls_section_end|>",
     .inner = {"<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"},
     .body = CALL_BODY_NAMED,
     .id_style = CALL_ID_NUMBERED,
     .layout = {"",
                {"<|tool_call_begin|>functions.", "<|tool_call_argument_begin|>",
                 "<|tool_call_end|>"},
                "",
                "<|tool_calls_section_end|>"}},
    {.names = "gemma4",
     .clues = {"<|tool_call>call:probe"},
     .opening = "<|tool_call>",
     .closing = "<tool_call|>",
     .inner = {"call:", GEMMA_QUOTE},
     .body = CALL_BODY_NAMED,
     .notation = &gemma_notation,
     .layout = {"", {"call:", "", "<tool_call|>"}, "<|tool_call>", ""}},
    {.names = "openai",
     .clues = {"to=functions.probe"},
     .body = CALL_BODY_HARMONY,
     .layout = {"", {" to=functions.", "<|channel|>commentary json<|message|>", ""}, "", ""}},
    {.names = "glm47 glm45 poolside_v1",
     .clues = {"<tool_call>probe<arg_key>"},
     .opening = "<tool_call>",
     .closing = "</tool_call>",
     .body = CALL_BODY_PAIRS,
     .notation = &glm_notation,
     .layout = {"", {"", "", "</tool_call>"}, "<tool_call>", ""}},
    {.names = "deepseek_v31",
     .clues = {"probe" DEEPSEEK("sep")},
     .opening = DEEPSEEK("calls▁begin"),
     .closing = DEEPSEEK("calls▁end"),
     .inner = {DEEPSEEK("call▁begin"), DEEPSEEK("sep"), DEEPSEEK("call▁end")},
     .body = CALL_BODY_NAMED,
     .layout = {"",
                {DEEPSEEK("call▁begin"), DEEPSEEK("sep"), DEEPSEEK("call▁end")},
                "",
                DEEPSEEK("calls▁end")}},
    {.names = "deepseek_v3",
     .clues = {DEEPSEEK("calls▁begin")},
     .opening = DEEPSEEK("calls▁begin"),
     .closing = DEEPSEEK("calls▁end"),
     .inner = {DEEPSEEK("call▁begin"), "function" DEEPSEEK("sep"), DEEPSEEK("call▁end"), "```json",
               "```"},
     .body = CALL_BODY_NAMED,
     .layout = {"",
                {DEEPSEEK("call▁begin") "function" DEEPSEEK("sep"), "\n```json\n",
                 "\n```" DEEPSEEK("call▁end")},
                "\n",
                DEEPSEEK("calls▁end")}},
    {.names = "nemotron_json",
     .clues = {"<TOOLCALL>[{"},
     .opening = "<TOOLCALL>",
     .closing = "</TOOLCALL>",
     .layout = {"[", {NAME_KEY, ARGUMENTS_KEY, "}"}, ", ", "]</TOOLCALL>"}},
};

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
        bool is_allowed = name == NULL || words_have(syntax->names, slice_of(name));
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
        if (name != NULL ? words_have(syntax->names, slice_of(name))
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
        return error_set(
            error, STATUS_INVALID,
            "--tool-call-parser: must be hermes, qwen3_coder, llama3_json, mistral, "
            "granite, lfm2, kimi_k2, gemma4, openai, glm47, deepseek_v3, deepseek_v31, "
            "nemotron_json or phi4_mini_json, not '%s'",
            calls);
    }
    const char *reasoning = settings->reasoning_parser;
    if (reasoning != NULL && strcmp(reasoning, "none") != 0 &&
        find_reasoning(reasoning, "") == NULL) {
        return error_set(error, STATUS_INVALID,
                         "--reasoning-parser: must be qwen3, deepseek_r1, kimi_k2, mistral, "
                         "granite, gemma4, openai_gptoss or none, not '%s'",
                         reasoning);
    }
    return STATUS_OK;
}

static void append_without_space(Bytes *evidence, Slice text) {
    for (size_t i = 0; i < text.length; i++) {
        bytes_append(evidence, &text.data[i], !isspace((unsigned char)text.data[i]));
    }
}

static void log_dialect(const Log *log, const Dialect *dialect) {
    const char *names = dialect->calls->names;
    Slice calls =
        dialect->calls_are_foreign ? slice_of("an unknown") : (Slice){names, strcspn(names, " ")};
    const ReasoningSyntax *reasoning = dialect->reasoning;
    log_info(log, "chat: tool calls in %.*s syntax%s; reasoning %s%s", (int)calls.length,
             calls.data,
             dialect->repairs_with_tools & REPAIR_TOOLS_AS_TEXT
                 ? ", with the tools in the system message"
                 : "",
             reasoning != NULL ? "ends at " : "is not looked for",
             reasoning != NULL ? reasoning->closing : "");
}

// A marker may be a token and then a word, as Gemma's is.
static bool begins_with_token(const Tokenizer *tokenizer, const char *marker) {
    Slice token = {marker, MIN(strcspn(marker, ">]") + 1, strlen(marker))};
    return tokenizer_find(tokenizer, token) >= 0;
}

Dialect dialect_find(const EngineInfo *info, const Settings *settings) {
    const ChatTemplate *chat_template = info->chat_template;
    Dialect dialect = {.calls = &call_syntaxes[0]};
    if (chat_template == NULL || info->pooler != NULL) {
        return dialect;
    }
    const char *source = chat_template_source(chat_template);
    Bytes gathered = {0};
    append_without_space(&gathered, slice_of(source));
    Bytes rendered = {0};
    probe_render_call(chat_template, &rendered);
    append_without_space(&gathered, bytes_slice(&rendered));
    bytes_free(&rendered);
    const char *evidence = bytes_slice(&gathered).data;

    const CallSyntax *calls = find_calls(settings->tool_call_parser, evidence);
    dialect.calls_are_known = calls != NULL;
    dialect.calls = calls != NULL ? calls : dialect.calls;
    dialect.repairs = probe_repairs(chat_template, dialect.calls, false);
    dialect.repairs_with_tools = probe_repairs(chat_template, dialect.calls, true);
    dialect.calls_are_foreign = calls == NULL && strstr(evidence, PROBE_ARGUMENT) != NULL;
    if (dialect.calls_are_foreign && (dialect.repairs_with_tools & REPAIR_TOOLS_AS_TEXT)) {
        // The model is told how to call, so its earlier calls must follow the same rule.
        dialect.repairs_with_tools |= REPAIR_CALLS_AS_TEXT | REPAIR_RESULTS_AS_USER;
        dialect.calls_are_foreign = false;
    }
    dialect.reasoning = find_reasoning(settings->reasoning_parser, source);
    dialect.has_reasoning_token =
        dialect.reasoning != NULL && begins_with_token(info->tokenizer, dialect.reasoning->opening);
    // Harmony's template passes any word on, but the model knows only three.
    dialect.efforts = dialect.calls->body == CALL_BODY_HARMONY
                          ? EFFORTS_USUAL
                          : probe_efforts(chat_template, dialect.repairs);
    log_dialect(&settings->log, &dialect);
    bytes_free(&gathered);
    return dialect;
}
