#include "server/output/turn.h"

#include "config/base/random.h"

static void write_id(const Turn *turn, Slice name, Bytes *id) {
    char word[24 + 1];
    random_word("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789", word,
                sizeof word);
    switch (turn->form->calls->id_style) {
    case CALL_ID_RANDOM:
        bytes_format(id, "call_%s", word);
        break;
    case CALL_ID_NINE:
        bytes_append(id, word, 9);
        break;
    case CALL_ID_NUMBERED:
        bytes_format(id, "functions.%.*s:%zu", (int)name.length, name.data,
                     turn->form->earlier_calls + turn->call_count);
        break;
    }
}

static void pass_on(Turn *turn, OutputKind kind, Bytes *part) {
    if (part->length > 0) {
        OutputEvent event = {.kind = kind, .choice = turn->choice, .text = bytes_slice(part)};
        turn->sink.render(turn->sink.renderer, &event);
        bytes_clear(part);
        turn->reasoning_tokens += kind == OUTPUT_REASONING ? turn->unsorted_tokens : 0;
        turn->unsorted_tokens = 0;
    }
}

// Each call flushes the turn as it begins, so any arguments were written before the rest.
void turn_flush(Turn *turn) {
    pass_on(turn, OUTPUT_ARGUMENTS, &turn->arguments);
    pass_on(turn, OUTPUT_REASONING, &turn->reasoning);
    pass_on(turn, OUTPUT_TEXT, &turn->content);
}

void turn_begin_call(Turn *turn, Slice name) {
    if (turn->sink.render != NULL) {
        turn_flush(turn);
        Bytes id = {0};
        write_id(turn, name, &id);
        turn->sink.render(turn->sink.renderer, &(OutputEvent){OUTPUT_CALL, turn->choice, name,
                                                              .call_id = bytes_slice(&id)});
        bytes_free(&id);
    }
    turn->call_count++;
}

void turn_free(Turn *turn) {
    bytes_free(&turn->reasoning);
    bytes_free(&turn->content);
    bytes_free(&turn->arguments);
}
