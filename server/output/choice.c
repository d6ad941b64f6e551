#include "server/output/choice.h"

static void emit(const Choice *choice, OutputEvent *event) {
    event->choice = choice->turn.choice;
    choice->turn.sink.render(choice->turn.sink.renderer, event);
}

static void emit_token(const Choice *choice, OutputKind kind, const EngineEvent *event) {
    emit(choice, &(OutputEvent){kind, .token = event->token, .top = event->top, .rank = event->rank,
                                .is_scored = true, .offset = choice->offset});
}

static Slice echo_of(const Choice *choice) {
    return bytes_slice(&request_prompt(choice->request, choice->turn.choice)->echo);
}

static void begin_echo(Choice *choice) {
    Slice echo = echo_of(choice);
    int32_t token = request_prompt(choice->request, choice->turn.choice)->tokens.ids[0];
    emit(choice, &(OutputEvent){.kind = OUTPUT_PROMPT_TOKEN, .token.token = token});
    emit(choice, &(OutputEvent){.kind = OUTPUT_TEXT, .text = echo});
    emit(choice, &(OutputEvent){.kind = OUTPUT_FLUSH});
    // A BOS that the tokenizer added takes no room in the text.
    Slice first = tokenizer_token_bytes(choice->tokenizer, token, true);
    if (slice_starts_with(echo, first)) {
        choice->offset = utf8_count_characters(first);
    }
}

void choice_init(Choice *choice, const Request *request, size_t index, const Tokenizer *tokenizer,
                 OutputSink sink) {
    *choice = (Choice){request, tokenizer,
                       .turn = {.form = &request->turn, .sink = sink, .choice = index}};
    splitter_init(&choice->splitter, &choice->turn);
    if (request->echo) {
        begin_echo(choice);
    }
}

void choice_free(Choice *choice) {
    bytes_free(&choice->held);
    bytes_free(&choice->released);
    splitter_free(&choice->splitter);
    turn_free(&choice->turn);
}

static void add_prompt_score(Choice *choice, const EngineEvent *event) {
    emit_token(choice, OUTPUT_PROMPT_TOKEN, event);
    Slice bytes = tokenizer_token_bytes(choice->tokenizer, event->token.token, choice->offset == 0);
    choice->offset += utf8_count_characters(bytes);
}

static bool is_text(const Choice *choice, const EngineEvent *event, Slice bytes) {
    const Request *request = choice->request;
    bool is_control = tokenizer_is_special(choice->tokenizer, event->token.token);
    if (is_control && splitter_wants(&choice->splitter, bytes)) {
        return true;
    }
    return !(is_control && request->skips_control_tokens) &&
           (event->finish != FINISH_STOP || request->stop_strings.are_kept);
}

static void add_token(Choice *choice, const EngineEvent *event) {
    bool first = choice->output_tokens++ == 0;
    if (first) {
        // The sum of the prompt's tokens is off wherever the tokenizer changed the text.
        choice->offset = utf8_count_characters(echo_of(choice));
    }
    choice->turn.unsorted_tokens++;
    emit_token(choice, OUTPUT_TOKEN, event);
    bool starts_text = first && choice->request->starts_text;
    Slice bytes = tokenizer_token_bytes(choice->tokenizer, event->token.token, starts_text);
    if (is_text(choice, event, bytes)) {
        choice->offset += utf8_count_characters(bytes);
        utf8_decode(&choice->decoder, bytes, &choice->held);
    }
}

// Gives the splitter all the text that can be no part of a stop string.
static Finish release_text(Choice *choice, Finish finish) {
    Bytes *held = &choice->held;
    Bytes *released = &choice->released;
    if (finish != FINISH_NONE) {
        utf8_finish(&choice->decoder, held);
    }
    bool may_stop = choice->output_tokens > choice->request->min_tokens;
    const Bytes *stop =
        may_stop ? stop_strings_release(&choice->request->stop_strings, held, released) : NULL;
    if (stop != NULL) {
        choice->stop = bytes_slice(stop);
        finish = FINISH_STOP;
    }
    if (!may_stop || finish != FINISH_NONE) {
        bytes_append(released, held->data, held->length);
        bytes_clear(held);
    }
    bool is_over = splitter_add(&choice->splitter, bytes_slice(released));
    bytes_clear(released);
    return is_over ? FINISH_STOP : finish;
}

Finish choice_add(Choice *choice, const EngineEvent *event) {
    if (event->kind == EVENT_PROMPT_SCORE) {
        add_prompt_score(choice, event);
    } else if (event->kind == EVENT_TOKEN) {
        add_token(choice, event);
    }
    Finish finish = release_text(choice, event->finish);
    bool cut_off = finish == FINISH_LENGTH;
    bool has_calls = finish != FINISH_NONE && splitter_finish(&choice->splitter, cut_off);
    turn_flush(&choice->turn);
    if (finish != FINISH_NONE) {
        emit(choice, &(OutputEvent){OUTPUT_END, .text = choice->stop, .finish = finish,
                                    .ends_in_calls = has_calls && !cut_off});
    }
    emit(choice, &(OutputEvent){.kind = OUTPUT_FLUSH});
    return finish;
}
