// Random runs of markup, in every syntax, split the same however they are cut into pieces.
#include <criterion/criterion.h>
#include <stdlib.h>
#include <string.h>

#include "config/base/memory.h"
#include "server/output/splitter.h"

TestSuite(splitter, .timeout = 120);

static const char *const parsers[] = {"hermes",  "qwen3_coder", "llama3_json", "mistral",
                                      "granite", "lfm2",        "kimi_k2",     "gemma4",
                                      "glm47",   "deepseek_v3", "deepseek_v31"};

// clang-format off
static const char *const fragments[] = {
    "<think>", "</think>", " ", "\n", "é", "f", "<", "{", "}", "[", "]", ",", ":", "\"", "'", "\\",
    "{\"name\": \"f\", ", "{\"name\": \"f\"}", "\"arguments\": ", "{\"a\": [1]}", "\"id\": \"x\"",
    "f(a=", "f(a='x')", ")", "\\u00", "1", "<function=f>", "<parameter=a>1</parameter>",
    "</function>", "<function=f></function>", "functions.f:0",
    "`", "```json\n", "<parameter=a>\n", "True", "{'a': '1',}", "\"function\": {",
    "{\"name\": \"f\", \"arguments\": {\"a\": \"", "{\"name\": \"f\", \"arguments\": {}}",
    "call:f{a:", "<|\"|>", "f<arg_key>a</arg_key><arg_value>1</arg_value>", "</arg_value>",
};
// clang-format on

static void make_text(const CallSyntax *syntax, unsigned *seed, Bytes *text) {
    const char *markers[] = {syntax->opening, syntax->opening, syntax->closing, syntax->inner[0],
                             syntax->inner[1]};
    for (int i = rand_r(seed) % 12; i > 0; i--) {
        const char *piece = rand_r(seed) % 3 == 0 ? markers[rand_r(seed) % COUNT_OF(markers)]
                                                  : fragments[rand_r(seed) % COUNT_OF(fragments)];
        bytes_format(text, "%s", piece != NULL ? piece : "");
    }
}

typedef struct {
    Bytes content;
    Bytes reasoning;
    Bytes calls; // Each one's name between two marks, and then its arguments.
} Parts;

static void gather(void *context, const OutputEvent *event) {
    Parts *parts = context;
    Bytes *part = event->kind == OUTPUT_TEXT        ? &parts->content
                  : event->kind == OUTPUT_REASONING ? &parts->reasoning
                                                    : &parts->calls;
    const char *mark = event->kind == OUTPUT_CALL ? "\1" : "";
    bytes_format(part, "%s%.*s%s", mark, (int)event->text.length, event->text.data, mark);
}

// The whole message, less the calls' random ids. `most` is the longest piece, in characters.
static json_t *split(const TurnForm *form, Slice text, size_t most, bool cut_off) {
    Parts parts = {0};
    Turn turn = {.form = form, .sink = {gather, &parts}};
    Splitter splitter;
    splitter_init(&splitter, &turn);
    for (size_t start = 0, end = 0; start < text.length; start = end) {
        for (size_t count = 0; count < most && end < text.length; count++) {
            do {
                end++;
            } while ((text.data[end] & 0xC0) == 0x80);
        }
        splitter_add(&splitter, (Slice){text.data + start, end - start});
    }
    bool has_calls = splitter_finish(&splitter, cut_off);
    turn_flush(&turn);
    json_t *reply =
        json_pack("{sbsssssssi}", "has_calls", has_calls, "content",
                  bytes_slice(&parts.content).data, "reasoning", bytes_slice(&parts.reasoning).data,
                  "calls", bytes_slice(&parts.calls).data, "call_count", (int)turn.call_count);
    INVARIANT(reply != NULL);
    bytes_free(&parts.content);
    bytes_free(&parts.reasoning);
    bytes_free(&parts.calls);
    splitter_free(&splitter);
    turn_free(&turn);
    return reply;
}

// Returns whether the text had a call.
static bool check(const TurnForm *form, Slice text, bool cut_off) {
    json_t *whole = split(form, text, text.length, cut_off);
    for (size_t most = 1; most <= 3; most += 2) {
        json_t *pieced = split(form, text, most, cut_off);
        if (!json_equal(whole, pieced)) {
            cr_assert_fail("%s: %s", form->calls->names, text.data);
        }
        json_decref(pieced);
    }
    bool has_calls = json_integer_value(json_object_get(whole, "call_count")) > 0;
    const char *content = json_string_value(json_object_get(whole, "content"));
    if (!has_calls && !cut_off && strstr(text.data, "<think>") == NULL &&
        strcmp(content, text.data) != 0) {
        cr_assert_fail("%s lost text: %s", form->calls->names, text.data);
    }
    json_decref(whole);
    return has_calls;
}

Test(splitter, does_not_depend_on_the_pieces_and_loses_no_text) {
    static const ReasoningSyntax reasoning = {.opening = "<think>", .closing = "</think>"};
    unsigned seed = 1;
    for (size_t i = 0; i < COUNT_OF(parsers); i++) {
        TurnForm form = {.reasoning = &reasoning,
                         .calls = dialect_named_calls(parsers[i]),
                         .tools.callable = json_pack("{s{s{s{s{ss}}}}}", "f", "parameters",
                                                     "properties", "a", "type", "integer")};
        tools_summarise(&form.tools);
        int with_calls = 0;
        for (int trial = 0; trial < 4000; trial++) {
            Bytes text = {0};
            make_text(form.calls, &seed, &text);
            form.tools.parallel = trial % 4 > 0;
            form.is_bound = trial % 5 == 0; // The call reader then gets the pieces as they are.
            with_calls += check(&form, bytes_slice(&text), trial % 3 == 0);
            bytes_free(&text);
        }
        cr_expect_gt(with_calls, 50, "%s", parsers[i]);
        tools_free(&form.tools);
    }
}

// Any of `pieces` after any other.
static void check_mixtures(const TurnForm *form, const char *const *pieces, size_t count) {
    unsigned seed = 1;
    for (int trial = 0; trial < 4000; trial++) {
        Bytes text = {0};
        for (int i = rand_r(&seed) % 12; i > 0; i--) {
            bytes_format(&text, "%s", pieces[rand_r(&seed) % count]);
        }
        json_t *whole = split(form, bytes_slice(&text), text.length, trial % 3 == 0);
        json_t *pieced = split(form, bytes_slice(&text), 1 + trial % 2 * 2, trial % 3 == 0);
        if (!json_equal(whole, pieced)) {
            cr_assert_fail("%s", text.data);
        }
        json_decref(whole);
        json_decref(pieced);
        bytes_free(&text);
    }
}

Test(splitter, channels_do_not_depend_on_the_pieces) {
    static const char *const harmony[] = {"<|channel|>analysis<|message|>",
                                          "<|channel|>final<|message|>",
                                          " to=functions.f<|message|>",
                                          "<|end|>",
                                          "<|call|>",
                                          "<|start|>assistant",
                                          "<|",
                                          " ",
                                          "\n",
                                          "é",
                                          "{\"a\": ",
                                          "\"",
                                          "}"};
    static const char *const gemma[] = {"<|channel>thought",
                                        "<channel|>",
                                        "<|tool_call>call:f{a:",
                                        "<|\"|>",
                                        "}<tool_call|>",
                                        "<|",
                                        " ",
                                        "\n",
                                        "é"};
    static const ReasoningSyntax reasoning = {"", "<|channel>thought", "<channel|>", true};
    TurnForm form = {.reasoning = &reasoning,
                     .calls = dialect_named_calls("gemma4"),
                     .tools = {.callable = json_pack("{s{}}", "f"), .parallel = true}};
    tools_summarise(&form.tools);
    check_mixtures(&form, gemma, COUNT_OF(gemma));
    form.is_harmony = true;
    form.calls = dialect_named_calls("openai");
    check_mixtures(&form, harmony, COUNT_OF(harmony));
    tools_free(&form.tools);
}

static void transcribe(void *transcript, const OutputEvent *event) {
    static const char *const names[] = {[OUTPUT_TEXT] = "text",
                                        [OUTPUT_REASONING] = "reasoning",
                                        [OUTPUT_CALL] = "call",
                                        [OUTPUT_ARGUMENTS] = "arguments"};
    bytes_format(transcript, "%s(%.*s) ", names[event->kind], (int)event->text.length,
                 event->text.data);
}

Test(splitter, passes_on_the_parts_of_one_piece_in_the_order_that_they_were_written) {
    static const ReasoningSyntax reasoning = {.opening = "<think>", .closing = "</think>"};
    TurnForm form = {.reasoning = &reasoning,
                     .calls = dialect_named_calls("hermes"),
                     .tools = {.callable = json_pack("{s{}}", "f"), .parallel = true}};
    tools_summarise(&form.tools);
    Bytes transcript = {0};
    Turn turn = {.form = &form, .sink = {transcribe, &transcript}};
    Splitter splitter;
    splitter_init(&splitter, &turn);
    splitter_add(
        &splitter,
        slice_of("<think>a</think>b<tool_call>{\"name\":\"f\",\"arguments\":{\"x\":1}}</tool_call>"
                 "c<tool_call>{\"name\":\"f\",\"arguments\":{}}</tool_call>d"));
    cr_expect(splitter_finish(&splitter, false));
    turn_flush(&turn);
    cr_expect_str_eq(transcript.data, "reasoning(a) text(b) call(f) arguments({\"x\":1}) text(c) "
                                      "call(f) arguments({}) text(d) ");
    bytes_free(&transcript);
    splitter_free(&splitter);
    turn_free(&turn);
    tools_free(&form.tools);
}
