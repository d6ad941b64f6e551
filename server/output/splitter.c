#include "server/output/splitter.h"

#include <string.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "server/chat/scan.h"

void splitter_init(Splitter *splitter, Turn *turn) {
    const TurnForm *form = turn->form;
    *splitter = (Splitter){.turn = turn, .state = SPLITTER_IN_ANSWER};
    if (form->is_harmony) {
        harmony_init(&splitter->harmony, turn);
        return;
    }
    if (form->reasoning != NULL && !form->has_reasoned) {
        splitter->state = form->starts_in_reasoning ? SPLITTER_BEFORE_REASONING : SPLITTER_AT_START;
    }
    if (form->calls != NULL) {
        call_reader_init(&splitter->call_reader, turn);
        stray_calls_init(&splitter->strays, &splitter->call_reader);
    }
}

void splitter_free(Splitter *splitter) {
    bytes_free(&splitter->held);
    bytes_free(&splitter->gap);
    stray_calls_free(&splitter->strays);
    call_reader_free(&splitter->call_reader);
    harmony_free(&splitter->harmony);
}

static bool holds(const char *marker, Slice spelling) {
    return marker != NULL && memmem(marker, strlen(marker), spelling.data, spelling.length) != NULL;
}

bool splitter_wants(const Splitter *splitter, Slice spelling) {
    const TurnForm *form = splitter->turn->form;
    if (form->is_harmony) {
        return harmony_wants(spelling);
    }
    const ReasoningSyntax *reasoning = form->reasoning;
    const CallSyntax *calls = form->calls;
    bool found = reasoning != NULL &&
                 (holds(reasoning->opening, spelling) || holds(reasoning->closing, spelling));
    for (size_t i = 0; calls != NULL && i < COUNT_OF(calls->inner); i++) {
        found = found || holds(calls->inner[i], spelling);
    }
    return found ||
           (calls != NULL && (holds(calls->opening, spelling) || holds(calls->closing, spelling)));
}

static bool finds_strays(const Splitter *splitter) {
    return splitter->turn->form->calls != NULL && !splitter->turn->form->is_bound;
}

static void add_to_reasoning(Splitter *splitter, Slice text) {
    if (finds_strays(splitter)) {
        stray_calls_add(&splitter->strays, text);
    } else {
        scan_pass_text(text, &splitter->gap, &splitter->turn->reasoning);
    }
}

static void add_to_answer(Splitter *splitter, Slice text) {
    if (finds_strays(splitter)) {
        stray_calls_add(&splitter->strays, text);
    } else if (splitter->turn->form->calls != NULL) {
        call_reader_add(&splitter->call_reader, text);
    } else {
        bytes_append(&splitter->turn->content, text.data, text.length);
    }
}

static void enter(Splitter *splitter, SplitterState state) {
    if (finds_strays(splitter) &&
        (state == SPLITTER_IN_REASONING || state == SPLITTER_BEFORE_ANSWER)) {
        stray_calls_begin(&splitter->strays, state == SPLITTER_IN_REASONING);
    }
    splitter->state = state;
    bytes_free(&splitter->gap);
}

static void read_start(Splitter *splitter, Slice *text) {
    const char *opening = splitter->turn->form->reasoning->opening;
    Slice space = scan_take_space(text);
    bytes_append(&splitter->gap, space.data, space.length);
    if (scan_skip(text, opening)) {
        enter(splitter, SPLITTER_BEFORE_REASONING);
    } else if (scan_match(*text, opening) == SCAN_NONE) {
        add_to_answer(splitter, bytes_slice(&splitter->gap));
        enter(splitter, SPLITTER_IN_ANSWER);
    }
}

static void skip_space_before(Splitter *splitter, Slice *text, SplitterState next) {
    scan_take_space(text);
    if (text->length > 0) {
        enter(splitter, next);
    }
}

static void read_reasoning(Splitter *splitter, Slice *text) {
    const char *closing = splitter->turn->form->reasoning->closing;
    size_t length;
    scan_find(*text, closing, &length);
    add_to_reasoning(splitter, scan_take(text, length));
    if (scan_skip(text, closing)) {
        enter(splitter, SPLITTER_BEFORE_ANSWER);
    }
}

// Up to where reasoning opens again. A marker that closes none is dropped, but inside a call both
// are text.
static void read_answer(Splitter *splitter, Slice *text) {
    const TurnForm *form = splitter->turn->form;
    const ReasoningSyntax *syntax = form->reasoning;
    if (syntax == NULL || !syntax->recurs || form->is_bound) {
        add_to_answer(splitter, scan_take(text, text->length));
        return;
    }
    while (text->length > 0) {
        bool in_text = splitter->call_reader.state == CALL_READER_IN_TEXT;
        if (in_text && scan_skip(text, syntax->opening)) {
            enter(splitter, SPLITTER_BEFORE_REASONING);
            return;
        }
        if (!in_text || MAX(scan_match(*text, syntax->opening),
                            scan_match(*text, syntax->closing)) == SCAN_NONE) {
            add_to_answer(splitter, scan_take(text, 1));
        } else if (!scan_skip(text, syntax->closing)) {
            return;
        }
    }
}

static void read_in_state(Splitter *splitter, Slice *text) {
    switch (splitter->state) {
    case SPLITTER_AT_START:
        read_start(splitter, text);
        break;
    case SPLITTER_BEFORE_REASONING:
        skip_space_before(splitter, text, SPLITTER_IN_REASONING);
        break;
    case SPLITTER_IN_REASONING:
        read_reasoning(splitter, text);
        break;
    case SPLITTER_BEFORE_ANSWER:
        skip_space_before(splitter, text, SPLITTER_IN_ANSWER);
        break;
    case SPLITTER_IN_ANSWER:
        read_answer(splitter, text);
        break;
    }
}

bool splitter_add(Splitter *splitter, Slice text) {
    if (splitter->turn->form->is_harmony) {
        return harmony_add(&splitter->harmony, text);
    }
    bytes_append(&splitter->held, text.data, text.length);
    Slice rest = bytes_slice(&splitter->held);
    SplitterState before;
    do {
        before = splitter->state;
        read_in_state(splitter, &rest);
    } while (splitter->state != before);
    bytes_consume(&splitter->held, splitter->held.length - rest.length);
    return splitter->call_reader.state == CALL_READER_SATISFIED;
}

bool splitter_finish(Splitter *splitter, bool cut_off) {
    if (splitter->turn->form->is_harmony) {
        return harmony_finish(&splitter->harmony, cut_off);
    }
    Slice held = cut_off ? slice_of("") : bytes_slice(&splitter->held);
    if (splitter->state == SPLITTER_AT_START || splitter->state == SPLITTER_IN_ANSWER) {
        add_to_answer(splitter, bytes_slice(&splitter->gap));
        add_to_answer(splitter, held);
    } else if (splitter->state == SPLITTER_IN_REASONING) {
        add_to_reasoning(splitter, held);
    }
    if (finds_strays(splitter)) {
        stray_calls_finish(&splitter->strays, cut_off);
    }
    return splitter->turn->form->calls != NULL &&
           call_reader_finish(&splitter->call_reader, cut_off);
}
