#include "server/output/stray_calls.h"

#include "server/chat/scan.h"

void stray_calls_init(StrayCalls *strays, CallReader *reader) {
    *strays = (StrayCalls){.reader = reader, .place.has_text = reader->turn->form->continues};
}

static void end_trial(Trial *trial) {
    bytes_free(&trial->text);
    call_reader_free(&trial->reader);
    turn_free(&trial->turn);
    *trial = (Trial){0};
}

void stray_calls_free(StrayCalls *strays) {
    end_trial(&strays->trial);
    bytes_free(&strays->gap);
}

// Prose.

static void end_backticks(ProsePlace *place, char next) {
    if (next != '`' && place->backticks > 0) {
        bool is_fence = place->backticks >= 3;
        place->in_fence ^= is_fence;
        place->in_span ^= !is_fence && !place->in_fence;
        place->backticks = 0;
    }
}

static void move_past(ProsePlace *place, char byte) {
    end_backticks(place, byte);
    place->backticks += byte == '`' && place->backticks < 3;
    place->has_text = place->has_text || !scan_is_space(byte);
    place->line_has_text = byte != '\n' && (place->line_has_text || !scan_is_space(byte));
    place->in_span = place->in_span && byte != '\n';
}

// Whether the real reader has no call in hand.
static bool is_in_prose(const StrayCalls *strays) {
    return strays->in_reasoning || strays->reader->state == CALL_READER_IN_TEXT ||
           (!strays->place.has_text && strays->reader->syntax->opening == NULL);
}

static void pass_on(StrayCalls *strays, char byte) {
    Slice text = {&byte, 1};
    if (is_in_prose(strays)) {
        move_past(&strays->place, byte);
    }
    if (strays->in_reasoning) {
        scan_pass_text(text, &strays->gap, &strays->reader->turn->reasoning);
    } else if (strays->place.in_span && strays->reader->state == CALL_READER_IN_TEXT) {
        call_reader_add_quoted(strays->reader, text);
    } else {
        call_reader_add(strays->reader, text);
    }
}

// Trials.

static bool may_begin_call(const StrayCalls *strays, char byte) {
    const ProsePlace *place = &strays->place;
    const char *opening = strays->reader->syntax->opening;
    if (place->in_span || place->in_fence || scan_is_space(byte)) {
        return false;
    }
    if (!place->has_text && !strays->in_reasoning) {
        return opening != NULL || byte == '`' || byte == '<';
    }
    const char *at_line_start = strays->in_reasoning ? "[" : "[`";
    return byte == '<' || byte == '{' || (opening != NULL && byte == opening[0]) ||
           (!place->line_has_text && scan_is_among(byte, at_line_start));
}

static void begin_trial(StrayCalls *strays, char byte) {
    const ProsePlace *place = &strays->place;
    Trial *trial = &strays->trial;
    // JSON on a line of its own after prose is more often an example than a call.
    trial->may_end_turn = !place->has_text || strays->reader->follows_call ||
                          (!place->line_has_text && (byte == '<' || strays->in_reasoning));
    trial->form = *strays->reader->turn->form;
    trial->form.tools.parallel = true;
    trial->turn.form = &trial->form;
    call_reader_init(&trial->reader, &trial->turn);
    call_reader_begin_stray(&trial->reader);
}

static void read_as_calls(StrayCalls *strays) {
    Slice text = bytes_slice(&strays->trial.text);
    call_reader_begin_stray(strays->reader);
    for (size_t i = 0; i < text.length; i++) {
        call_reader_add(strays->reader, (Slice){&text.data[i], 1});
    }
    strays->place = (ProsePlace){.has_text = true};
    end_trial(&strays->trial);
}

// No other trial begins in it, so that no text is read more than three times.
static void read_as_text(StrayCalls *strays) {
    Slice text = bytes_slice(&strays->trial.text);
    for (size_t i = 0; i < text.length; i++) {
        pass_on(strays, text.data[i]);
    }
    end_trial(&strays->trial);
}

static bool has_failed(const Trial *trial) {
    return trial->turn.content.length > 0 || trial->reader.is_doubtful;
}

static bool is_only(const Trial *trial, const char *marker) {
    return marker != NULL && slice_equal(bytes_slice(&trial->text), slice_of(marker));
}

static void add_byte(StrayCalls *strays, char byte);

static void add_to_trial(StrayCalls *strays, char byte) {
    const CallSyntax *syntax = strays->reader->syntax;
    Trial *trial = &strays->trial;
    bool in_answer = !strays->in_reasoning;
    bytes_append(&trial->text, &byte, 1);
    call_reader_add(&trial->reader, (Slice){&byte, 1});
    if (in_answer && is_only(trial, syntax->opening)) {
        read_as_text(strays); // The real reader needs no help.
    } else if (in_answer && is_only(trial, syntax->closing) && strays->reader->follows_call) {
        end_trial(trial); // The marker was only repeated.
    } else if (has_failed(trial)) {
        bool may_begin_another = trial->text.length > 1;
        trial->text.length -= may_begin_another;
        read_as_text(strays);
        if (may_begin_another) {
            add_byte(strays, byte);
        }
    } else if (in_answer && trial->reader.state == CALL_READER_IN_TEXT) {
        read_as_calls(strays);
    }
}

static void add_byte(StrayCalls *strays, char byte) {
    if (strays->trial.text.length == 0) {
        bool is_prose = is_in_prose(strays);
        if (is_prose) {
            end_backticks(&strays->place, byte);
        }
        if (!is_prose || !may_begin_call(strays, byte)) {
            pass_on(strays, byte);
            return;
        }
        begin_trial(strays, byte);
    }
    add_to_trial(strays, byte);
}

void stray_calls_begin(StrayCalls *strays, bool in_reasoning) {
    read_as_text(strays);
    bytes_free(&strays->gap);
    strays->in_reasoning = in_reasoning;
    strays->place = (ProsePlace){0};
}

void stray_calls_add(StrayCalls *strays, Slice text) {
    for (size_t i = 0; i < text.length; i++) {
        add_byte(strays, text.data[i]);
    }
}

void stray_calls_finish(StrayCalls *strays, bool cut_off) {
    Trial *trial = &strays->trial;
    if (trial->text.length == 0) {
        return;
    }
    bool was_closed = trial->reader.state == CALL_READER_IN_TEXT;
    bool is_whole = call_reader_finish(&trial->reader, cut_off);
    bool is_in_place = was_closed || trial->may_end_turn || trial->reader.was_opened;
    // A limit may cut off reasoning that has only drafted a call.
    bool has_calls = cut_off ? !strays->in_reasoning && trial->turn.call_count > 0 : is_whole;
    if (has_calls && is_in_place && !has_failed(trial)) {
        read_as_calls(strays);
    } else if (!cut_off || strays->in_reasoning || trial->text.data[0] != '<') {
        read_as_text(strays);
    }
}
