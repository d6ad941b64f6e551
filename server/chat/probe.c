#include "server/chat/probe.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>

#include "config/base/memory.h"

// A history has a letter for each message:
//   s  system           a  an answer          c  a call             t  a result
//   u  user             e  an empty answer    r  text and a call    n  an empty result
//   v  an empty user                          d  two calls
// A capital is the same with reasoning.
typedef struct {
    const char *history;
    Repairs remedy;
    const char *id_start; // Of each call's id: NULL for the usual one, or empty for no ids.
} Probe;

// In order, since a remedy may work only together with an earlier one.
static const Probe probes[] = {
    {"u", REPAIR_PARTS, NULL},
    {"u", REPAIR_EMPTY_TOOLS, NULL},
    {"u", REPAIR_SYSTEM_FOR_TOOLS, NULL},
    {"u", REPAIR_TOOLS_IN_SYSTEM, NULL},
    {"uu", REPAIR_JOIN_USERS, NULL},
    {"su", REPAIR_SYSTEM_AS_USER, NULL},
    {"ssu", REPAIR_JOIN_SYSTEMS, NULL},
    {"uav", REPAIR_FILL_EMPTY, NULL},
    {"ueu", REPAIR_DROP_SILENCES, NULL},
    {"ue", REPAIR_DROP_LAST_SILENCE, NULL},
    {"uaau", REPAIR_JOIN_ANSWERS, NULL},
    {"au", REPAIR_FILL_BEFORE_FIRST_ANSWER, NULL},
    {"sau", REPAIR_FILL_BEFORE_FIRST_ANSWER, NULL},
    {"s", REPAIR_FILL_NO_USER, NULL},
    {"sua", REPAIR_SYSTEM_IN_LAST_USER, NULL},
    {"uasu", REPAIR_LATE_SYSTEM_AS_USER, NULL},
    {"usu", REPAIR_SYSTEM_IN_TURN_AS_USER, NULL},
    {"suasu", REPAIR_SECOND_SYSTEM_AS_USER, NULL},
    {"susu", REPAIR_SECOND_SYSTEM_AS_USER, NULL},
    {"uct", REPAIR_MISSING_NAMES, NULL},
    {"uct", REPAIR_ARGUMENTS_AS_TEXT, NULL},
    {"uct", REPAIR_RESULTS_AS_USER, NULL},
    {"uct", REPAIR_CALLS_AS_TEXT, NULL},
    {"uct", REPAIR_CALLS_AS_TEXT | REPAIR_RESULTS_AS_USER, NULL},
    {"uct", REPAIR_SHORT_IDS, "call_of_another_length_"},
    {"uct", REPAIR_MISSING_IDS, ""},
    {"ucn", REPAIR_FILL_EMPTY, NULL},
    {"udtt", REPAIR_ONE_CALL_EACH, NULL},
    {"uact", REPAIR_JOIN_CALLS, NULL},
    {"urt", REPAIR_REMARKS_APART, NULL},
    {"urt", REPAIR_REMARKED_CALLS_AS_TEXT, NULL},
    {"ctu", REPAIR_FILL_BEFORE_FIRST_CALL, NULL},
    {"uctu", REPAIR_FILL_AFTER_RESULT, NULL},
    {"ucu", REPAIR_FILL_AROUND_CALLS, NULL},
    {"uacta", REPAIR_FILL_AROUND_CALLS, NULL},
    {"uat", REPAIR_ORPHANS_AS_USER, NULL},
    {"ut", REPAIR_ORPHANS_AS_USER, NULL},
    {"uCt", REPAIR_THINKING_FIELD, NULL},
    {"uRt", REPAIR_REMARKS_IN_THINKING, NULL},
    {"uCt", REPAIR_THINKING_PART, NULL},
    {"suCts", REPAIR_SYSTEM_IN_RESULT, NULL},
};

typedef struct {
    const ChatTemplate *chat_template;
    const CallSyntax *syntax;
    bool with_tools;
    json_t *effort; // May be NULL.
} Prober;

// A history being made. Each text and argument in it is a word of its own.
typedef struct {
    const char *id_start;
    int words;
    int calls;
    int results;
} Script;

static json_t *next_word(Script *script) {
    return json_sprintf("ProbeWord%d", script->words++);
}

static json_t *make_id(const Script *script, int number) {
    return script->id_start[0] != '\0' ? json_sprintf("%s%d", script->id_start, number) : NULL;
}

static json_t *make_calls(Script *script, int count) {
    json_t *calls = json_array();
    for (int i = 0; i < count; i++) {
        json_t *argument = json_sprintf(PROBE_ARGUMENT "ProbeWord%d", script->words++);
        json_array_append_new(calls,
                              json_pack("{so* ss s{ss s{so}}}", "id",
                                        make_id(script, script->calls++), "type", "function",
                                        "function", "name", "probe", "arguments", "key", argument));
    }
    return calls;
}

static json_t *make_message(Script *script, char letter) {
    json_t *reasoning = isupper(letter) ? next_word(script) : NULL;
    letter = (char)tolower(letter);
    const char *role = letter == 's'                  ? "system"
                       : strchr("uv", letter) != NULL ? "user"
                       : strchr("tn", letter) != NULL ? "tool"
                                                      : "assistant";
    json_t *content = strchr("ecdvn", letter) != NULL ? json_string("") : next_word(script);
    json_t *calls = strchr("crd", letter) != NULL ? make_calls(script, 1 + (letter == 'd')) : NULL;
    json_t *id = strchr("tn", letter) != NULL ? make_id(script, script->results++) : NULL;
    return json_pack("{ss so so* so* sO* so*}", "role", role, "content", content, "tool_calls",
                     calls, "tool_call_id", id, "reasoning_content", reasoning, "reasoning",
                     reasoning);
}

static json_t *make_tools(void) {
    return json_pack("[{ss s{ssss s{ss s{s{ssss}} s[s]}}}]", "type", "function", "function", "name",
                     "probe", "description", "ProbeDescription", "parameters", "type", "object",
                     "properties", "key", "type", "string", "description", "Any", "required",
                     "key");
}

static const char *find_word(const char *shown, int number) {
    char word[32];
    snprintf(word, sizeof word, "ProbeWord%d", number);
    return strstr(shown, word);
}

static int count_shown(const char *shown, const Probe *probe, int words) {
    int count = strstr(shown, "ProbeDescription") != NULL;
    for (int i = 0; i < words; i++) {
        count += find_word(shown, i) != NULL;
    }
    // Gemma 4's template puts a remark after the result, and then ends the model's turn.
    const char *result = find_word(shown, words - 1);
    const char *remark = strcmp(probe->history, "urt") == 0 ? find_word(shown, 1) : NULL;
    count -= remark != NULL && result != NULL && remark > result;
    // One that expects no parts may print the list itself.
    return strstr(shown, "'thinking'") != NULL || strstr(shown, "\"thinking\"") != NULL ? 0 : count;
}

// Appends the rendering to `text`, and returns how much it shows: 0 if the history is refused, and
// otherwise one more than its words and tools that are there.
static int render(const Prober *prober, const Probe *probe, Repairs repairs, Bytes *text) {
    Script script = {.id_start = probe->id_start != NULL ? probe->id_start : "a1b2c3d4"};
    json_t *messages = json_array();
    bool is_answered = false;
    for (const char *letter = probe->history; *letter != '\0'; letter++) {
        json_array_append_new(messages, make_message(&script, *letter));
        is_answered = strchr("suvtn", *letter) == NULL;
    }
    json_t *variables =
        json_pack("{so so* sb}", "messages", messages, "tools",
                  prober->with_tools ? make_tools() : NULL, "add_generation_prompt", !is_answered);
    repairs_apply(repairs, prober->syntax, variables);
    repairs_split_content(repairs, messages, NULL);
    effort_set(variables, prober->effort, 0);
    MarkedText rendered = {0};
    int score =
        chat_template_render(prober->chat_template, variables, &rendered, &(Error){0}) == STATUS_OK;
    Slice shown = bytes_slice(&rendered.bytes);
    score += count_shown(shown.data, probe, script.words);
    bytes_append(text, shown.data, shown.length);
    marked_text_free(&rendered);
    json_decref(variables);
    return score;
}

// `repairs`, and the probe's remedy too if that helps.
static Repairs try_remedy(const Prober *prober, const Probe *probe, Repairs repairs) {
    Bytes unused = {0};
    bool helps = render(prober, probe, repairs | probe->remedy, &unused) >
                 render(prober, probe, repairs, &unused);
    bytes_free(&unused);
    return helps ? repairs | probe->remedy : repairs;
}

void probe_render_call(const ChatTemplate *chat_template, Bytes *text) {
    Prober prober = {chat_template, .with_tools = true};
    Repairs repairs = try_remedy(&prober, &probes[0], 0);
    Probe call = {"uc", REPAIR_ARGUMENTS_AS_TEXT, NULL};
    render(&prober, &call, try_remedy(&prober, &call, repairs), text);
}

static bool shows_tools(const Prober *prober, Repairs repairs) {
    Bytes text = {0};
    render(prober, &probes[0], repairs, &text);
    bool is_named = strstr(bytes_slice(&text).data, "probe") != NULL;
    bytes_free(&text);
    return is_named;
}

Repairs probe_repairs(const ChatTemplate *chat_template, const CallSyntax *syntax,
                      bool with_tools) {
    Prober prober = {chat_template, syntax, with_tools, NULL};
    Repairs repairs = syntax->id_style == CALL_ID_NINE ? REPAIR_SHORT_IDS : 0;
    for (size_t i = 0; i < COUNT_OF(probes); i++) {
        repairs = try_remedy(&prober, &probes[i], repairs);
    }
    if (with_tools && !shows_tools(&prober, repairs)) {
        return probe_repairs(chat_template, syntax, false) | REPAIR_TOOLS_AS_TEXT;
    }
    return repairs;
}

Efforts probe_efforts(const ChatTemplate *chat_template, Repairs repairs) {
    Efforts efforts = 0;
    for (int level = 0; level < EFFORT_COUNT; level++) {
        Prober prober = {chat_template, .effort = json_string(effort_names[level])};
        Bytes unused = {0};
        efforts |= (Efforts)(render(&prober, &probes[0], repairs, &unused) > 0) << level;
        bytes_free(&unused);
        json_decref(prober.effort);
    }
    return efforts;
}
