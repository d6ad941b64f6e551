#include "server/chat/repairs.h"

#include "config/base/field.h"
#include "config/base/memory.h"
#include "server/chat/call_ids.h"
#include "server/chat/call_writer.h"
#include "server/chat/content.h"
#include "server/chat/messages.h"
#include "server/chat/scan.h"

// Stands in for nothing, where a template refuses that.
#define ELLIPSIS "..."

// Reads the list `from`, whose messages it may change, and appends to the empty list `to`.
typedef void Pass(Repairs repairs, const json_t *from, json_t *to);

static ChatMessageKind kind_at(const json_t *messages, size_t index) {
    return message_kind(json_array_get(messages, index));
}

static json_t *new_message(const char *role, const char *content) {
    return json_pack("{ssss}", "role", role, "content", content);
}

static void append_paragraph(Bytes *text, Slice piece) {
    bytes_append(text, "\n\n", text->length > 0 && piece.length > 0 ? 2 : 0);
    bytes_append(text, piece.data, piece.length);
}

static void set_paragraphs(json_t *message, Slice first, Slice second) {
    Bytes text = {0};
    append_paragraph(&text, first);
    append_paragraph(&text, second);
    content_set(message, bytes_slice(&text));
    bytes_free(&text);
}

// Tools.

static json_t *system_message(json_t *messages) {
    if (kind_at(messages, 0) != MESSAGE_SYSTEM) {
        json_array_insert_new(messages, 0, new_message("system", ""));
    }
    return json_array_get(messages, 0);
}

static json_t *with_all_fields(const json_t *tool) {
    json_t *copy = json_deep_copy(tool);
    json_t *function = field_get(copy, "function");
    json_t *blank = json_pack("{ss s{ss s{} s[]}}", "description", "", "parameters", "type",
                              "object", "properties", "required");
    json_object_update_missing(function, blank);
    json_object_update_missing(field_get(function, "parameters"), field_get(blank, "parameters"));
    json_decref(blank);
    return copy;
}

static void repair_tools(Repairs repairs, const CallSyntax *syntax, json_t *variables) {
    const json_t *tools = field_get(variables, "tools");
    json_t *messages = field_get(variables, "messages");
    if (json_array_size(tools) == 0) {
        return;
    }
    if (repairs & REPAIR_TOOLS_AS_TEXT) {
        Bytes text = {0};
        call_writer_describe_tools(syntax, tools, &text);
        json_t *system = system_message(messages);
        set_paragraphs(system, content_get(system), bytes_slice(&text));
        bytes_free(&text);
        json_object_del(variables, "tools");
        return;
    }
    if (repairs & REPAIR_SYSTEM_FOR_TOOLS) {
        system_message(messages);
    }
    if (repairs & REPAIR_TOOLS_IN_SYSTEM) {
        json_t *functions = json_array();
        for (size_t i = 0; i < json_array_size(tools); i++) {
            json_array_append(functions, field_get(json_array_get(tools, i), "function"));
        }
        json_object_set_new(system_message(messages), "tools", call_writer_json(functions));
        json_decref(functions);
    }
    if (repairs & REPAIR_TOOL_FIELDS) {
        json_t *filled = json_array();
        for (size_t i = 0; i < json_array_size(tools); i++) {
            json_array_append_new(filled, with_all_fields(json_array_get(tools, i)));
        }
        json_object_set_new(variables, "tools", filled);
    }
}

// Calls and results.

static bool has_remark(const json_t *message) {
    return message_kind(message) == MESSAGE_CALLS && !scan_is_blank(content_get(message));
}

// Appends a message for each call of `from[first]`, each followed by its result. Returns the index
// of the message after those results.
static size_t separate_calls(const json_t *from, size_t first, json_t *to) {
    const json_t *calls = field_get(json_array_get(from, first), "tool_calls");
    json_t *results = call_ids_match_results(from, first);
    size_t count = json_array_size(calls);
    size_t end = first + 1;
    for (size_t i = 0; i < json_array_size(results); i++) {
        if (i < count) {
            json_t *message =
                i == 0 ? json_copy(json_array_get(from, first)) : new_message("assistant", "");
            json_object_set_new(message, "tool_calls", json_pack("[O]", json_array_get(calls, i)));
            json_array_append_new(to, message);
        }
        if (!json_is_null(json_array_get(results, i))) {
            json_array_append(to, json_array_get(results, i));
            end++;
        }
    }
    json_decref(results);
    return end;
}

static void separate_all_calls(Repairs repairs, const json_t *from, json_t *to) {
    for (size_t i = 0; i < json_array_size(from);) {
        size_t count = json_array_size(field_get(json_array_get(from, i), "tool_calls"));
        if ((repairs & REPAIR_ONE_CALL_EACH) && count > 1) {
            i = separate_calls(from, i, to);
        } else {
            json_array_append(to, json_array_get(from, i++));
        }
    }
}

static void separate_remarks(Repairs repairs, const json_t *from, json_t *to) {
    for (size_t i = 0; i < json_array_size(from); i++) {
        json_t *message = json_array_get(from, i);
        json_array_append(to, message);
        if ((repairs & REPAIR_REMARKS_APART) && has_remark(message)) {
            json_t *calls = new_message("assistant", "");
            json_object_set(calls, "tool_calls", field_get(message, "tool_calls"));
            json_object_del(message, "tool_calls");
            json_array_append_new(to, calls);
        }
    }
}

static void give_results_to_user(Repairs repairs, const json_t *from, json_t *to) {
    ChatMessageKind before = MESSAGE_NONE;
    for (size_t i = 0; i < json_array_size(from); i++) {
        json_t *message = json_array_get(from, i);
        bool is_orphan = before != MESSAGE_CALLS && before != MESSAGE_RESULT;
        Repairs remedies = REPAIR_RESULTS_AS_USER | (is_orphan ? REPAIR_ORPHANS_AS_USER : 0);
        if (message_kind(message) == MESSAGE_RESULT && (repairs & remedies)) {
            Bytes text = {0};
            call_writer_write_result(content_get(message), &text);
            message = new_message("user", "");
            content_set(message, bytes_slice(&text));
            bytes_free(&text);
            json_array_append_new(to, message);
        } else {
            json_array_append(to, message);
        }
        before = message_kind(message);
    }
}

static void write_calls_as_text(Repairs repairs, const CallSyntax *syntax, json_t *message) {
    Repairs remedies =
        REPAIR_CALLS_AS_TEXT | (has_remark(message) ? REPAIR_REMARKED_CALLS_AS_TEXT : 0);
    if (message_kind(message) == MESSAGE_CALLS && (repairs & remedies)) {
        Bytes text = {0};
        append_paragraph(&text, content_get(message));
        call_writer_write_calls(syntax, field_get(message, "tool_calls"), &text);
        content_set(message, bytes_slice(&text));
        json_object_del(message, "tool_calls");
        bytes_free(&text);
    }
}

static void write_arguments_as_text(Repairs repairs, json_t *message) {
    const json_t *calls =
        repairs & REPAIR_ARGUMENTS_AS_TEXT ? field_get(message, "tool_calls") : NULL;
    for (size_t i = 0; i < json_array_size(calls); i++) {
        json_t *function = field_get(json_array_get(calls, i), "function");
        json_object_set_new(function, "arguments",
                            call_writer_json(field_get(function, "arguments")));
    }
}

// Reasoning.

static void write_thinking(Repairs repairs, json_t *message) {
    Slice reasoning = field_slice(field_get(message, "reasoning"));
    if (!(repairs & REPAIR_THINKING_FIELD) || reasoning.length == 0) {
        return;
    }
    Bytes text = {0};
    append_paragraph(&text, reasoning);
    if ((repairs & REPAIR_REMARKS_IN_THINKING) && message_kind(message) == MESSAGE_CALLS) {
        append_paragraph(&text, content_get(message));
        content_set(message, slice_of(""));
    }
    json_object_set_new(message, "thinking", json_stringn_nocheck(text.data, text.length));
    bytes_free(&text);
}

// System messages.

// A template that only counts turns takes any role there. A last message is not such a one, since
// an answer is about to follow it, and it must read the same when that has.
static bool stands_for_answer(const json_t *messages, size_t index) {
    ChatMessageKind before = kind_at(messages, index - 1);
    return (before == MESSAGE_USER || before == MESSAGE_RESULT) &&
           kind_at(messages, index + 1) == MESSAGE_USER;
}

static void give_systems_to_user(Repairs repairs, const json_t *from, json_t *to) {
    bool is_late = false;
    bool is_second = false;
    bool follows_result = false;
    for (size_t i = 0; i < json_array_size(from); i++) {
        json_t *message = json_array_get(from, i);
        bool is_system = message_kind(message) == MESSAGE_SYSTEM;
        Repairs remedies = !is_late                     ? REPAIR_SYSTEM_AS_USER
                           : stands_for_answer(from, i) ? REPAIR_SYSTEM_IN_TURN_AS_USER
                                                        : REPAIR_LATE_SYSTEM_AS_USER;
        remedies |= is_late && is_second ? REPAIR_SECOND_SYSTEM_AS_USER : 0;
        follows_result = is_system ? follows_result : message_kind(message) == MESSAGE_RESULT;
        bool joins_result = follows_result && (repairs & REPAIR_SYSTEM_IN_RESULT);
        if (is_system && !joins_result && (repairs & remedies)) {
            json_object_set_new(message, "role", json_string("user"));
        }
        is_late = is_late || !is_system;
        is_second = is_second || is_system;
        json_array_append(to, message);
    }
}

// The message's index, or the number of messages if there is none.
static size_t find_last_user(const json_t *messages) {
    for (size_t i = json_array_size(messages); i-- > 0;) {
        if (kind_at(messages, i) == MESSAGE_USER) {
            return i;
        }
    }
    return json_array_size(messages);
}

// Mistral Nemo's template does this itself, but only if the user spoke last.
static void move_system_to_last_user(Repairs repairs, const json_t *from, json_t *to) {
    json_array_extend(to, (json_t *)from);
    size_t last = find_last_user(from);
    if ((repairs & REPAIR_SYSTEM_IN_LAST_USER) && kind_at(from, 0) == MESSAGE_SYSTEM &&
        last + 1 < json_array_size(from)) {
        json_t *user = json_array_get(from, last);
        set_paragraphs(user, content_get(json_array_get(from, 0)), content_get(user));
        json_array_remove(to, 0);
    }
}

// Taking turns.

// Such is a reply that was cut off in its reasoning.
static void drop_silences(Repairs repairs, const json_t *from, json_t *to) {
    for (size_t i = 0; i < json_array_size(from); i++) {
        json_t *message = json_array_get(from, i);
        bool is_silent =
            message_kind(message) == MESSAGE_ANSWER && content_get(message).length == 0;
        bool is_last = i + 1 == json_array_size(from);
        if (!is_silent ||
            !(repairs & (is_last ? REPAIR_DROP_LAST_SILENCE : REPAIR_DROP_SILENCES))) {
            json_array_append(to, message);
        }
    }
}

static Repairs join_of(ChatMessageKind first, ChatMessageKind second) {
    static const Repairs joins[MESSAGE_KINDS][MESSAGE_KINDS] = {
        [MESSAGE_SYSTEM][MESSAGE_SYSTEM] = REPAIR_JOIN_SYSTEMS,
        [MESSAGE_RESULT][MESSAGE_SYSTEM] = REPAIR_SYSTEM_IN_RESULT,
        [MESSAGE_USER][MESSAGE_USER] = REPAIR_JOIN_USERS,
        [MESSAGE_ANSWER][MESSAGE_ANSWER] = REPAIR_JOIN_ANSWERS,
        [MESSAGE_ANSWER][MESSAGE_CALLS] = REPAIR_JOIN_CALLS,
        [MESSAGE_CALLS][MESSAGE_ANSWER] = REPAIR_JOIN_CALLS,
        [MESSAGE_CALLS][MESSAGE_CALLS] = REPAIR_JOIN_CALLS,
    };
    return joins[first][second];
}

static void join_neighbours(Repairs repairs, const json_t *from, json_t *to) {
    for (size_t i = 0; i < json_array_size(from);) {
        json_t *first = json_array_get(from, i++);
        json_array_append(to, first);
        Bytes text = {0};
        while (repairs & join_of(message_kind(first), kind_at(from, i))) {
            json_t *next = json_array_get(from, i++);
            append_paragraph(&text, content_get(next));
            json_array_extend(field_get(first, "tool_calls"), field_get(next, "tool_calls"));
            json_object_update_missing(first, next);
        }
        if (text.length > 0) {
            set_paragraphs(first, content_get(first), bytes_slice(&text));
        }
        bytes_free(&text);
    }
}

// `speaker` is the kind of the last user's message or answer, and `before` that of the last
// message.
static Repairs fill_of(ChatMessageKind speaker, ChatMessageKind before, ChatMessageKind next) {
    if (speaker == MESSAGE_NONE) {
        return next == MESSAGE_ANSWER  ? REPAIR_FILL_BEFORE_FIRST_ANSWER
               : next == MESSAGE_CALLS ? REPAIR_FILL_BEFORE_FIRST_CALL
                                       : 0;
    }
    if (next != speaker || (before != MESSAGE_CALLS && before != MESSAGE_RESULT)) {
        return 0;
    }
    return next == MESSAGE_USER && before == MESSAGE_RESULT ? REPAIR_FILL_AFTER_RESULT
                                                            : REPAIR_FILL_AROUND_CALLS;
}

static void fill_turns(Repairs repairs, const json_t *from, json_t *to) {
    const char *filler = repairs & REPAIR_DROP_SILENCES ? ELLIPSIS : "";
    bool needs_user =
        (repairs & REPAIR_FILL_NO_USER) && find_last_user(from) == json_array_size(from);
    ChatMessageKind speaker = MESSAGE_NONE;
    ChatMessageKind before = MESSAGE_NONE;
    for (size_t i = 0; i <= json_array_size(from); i++) {
        ChatMessageKind next = kind_at(from, i);
        if ((needs_user && next != MESSAGE_SYSTEM) || (repairs & fill_of(speaker, before, next))) {
            json_array_append_new(to,
                                  new_message(next == MESSAGE_USER ? "assistant" : "user", filler));
            speaker = MESSAGE_USER;
            needs_user = false;
        }
        if (next != MESSAGE_NONE) {
            json_array_append(to, json_array_get(from, i));
        }
        speaker = next == MESSAGE_USER || next == MESSAGE_ANSWER ? next : speaker;
        before = next;
    }
}

static void fill_empty(Repairs repairs, const json_t *from, json_t *to) {
    for (size_t i = 0; i < json_array_size(from); i++) {
        json_t *message = json_array_get(from, i);
        bool is_assistants =
            kind_at(from, i) == MESSAGE_ANSWER || kind_at(from, i) == MESSAGE_CALLS;
        if ((repairs & REPAIR_FILL_EMPTY) && !is_assistants && content_get(message).length == 0) {
            content_set(message, slice_of(ELLIPSIS));
        }
        json_array_append(to, message);
    }
}

void repairs_apply(Repairs repairs, const CallSyntax *syntax, json_t *variables) {
    static Pass *const passes[] = {
        separate_all_calls, separate_remarks, give_results_to_user, give_systems_to_user,
        drop_silences,      join_neighbours,  fill_turns,           move_system_to_last_user,
        fill_empty,
    };
    json_t *messages = field_get(variables, "messages");
    repair_tools(repairs, syntax, variables);
    if ((repairs & REPAIR_EMPTY_TOOLS) && field_get(variables, "tools") == NULL) {
        json_object_set_new(variables, "tools", json_array());
    }
    call_ids_repair(repairs, messages);
    for (size_t i = 0; i < COUNT_OF(passes); i++) {
        json_t *from = json_copy(messages);
        json_array_clear(messages);
        passes[i](repairs, from, messages);
        json_decref(from);
    }
    for (size_t i = 0; i < json_array_size(messages); i++) {
        json_t *message = json_array_get(messages, i);
        write_calls_as_text(repairs, syntax, message);
        write_arguments_as_text(repairs, message);
        write_thinking(repairs, message);
    }
}

void repairs_split_content(Repairs repairs, json_t *messages, json_t *urls) {
    for (size_t i = 0; i < json_array_size(messages); i++) {
        json_t *message = json_array_get(messages, i);
        json_t *reasoning = field_get(message, "reasoning");
        bool adds_part = (repairs & REPAIR_THINKING_PART) && json_string_length(reasoning) > 0;
        content_split(message, adds_part || (repairs & REPAIR_PARTS), urls);
        if (adds_part) {
            json_array_insert_new(field_get(message, "content"), 0,
                                  json_pack("{sssO}", "type", "thinking", "thinking", reasoning));
        }
    }
}
