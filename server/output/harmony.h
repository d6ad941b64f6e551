// Reads Harmony, in which gpt-oss writes a turn as a run of messages. Each one's header says what
// it is:
//
//     <|channel|>analysis<|message|>REASONING<|end|>
//     <|start|>assistant<|channel|>commentary<|message|>TEXT<|end|>
//     <|start|>assistant<|channel|>commentary to=functions.NAME json<|message|>ARGUMENTS<|call|>
//     <|start|>assistant<|channel|>final<|message|>TEXT<|return|>
//
// The prompt holds the first <|start|>assistant, and the recipient may come before the channel.
#pragma once

#include "server/output/json_mender.h"
#include "server/output/turn.h"

typedef enum {
    HARMONY_TEXT,
    HARMONY_REASONING,
    HARMONY_BEFORE_ARGUMENTS,
    HARMONY_ARGUMENTS,
    HARMONY_AFTER_ARGUMENTS,
} HarmonyPart;

typedef struct {
    Turn *turn;
    HarmonyPart part; // Of the message being read, or of the one before the header being read.
    bool in_header;
    Bytes header;
    Bytes held;    // What may begin a marker.
    Bytes gap;     // White space at the end of the reasoning.
    bool is_fresh; // The message has given nothing yet.
    bool has_text; // An earlier message has.
    bool has_reasoning;
    JsonMender mender;
    bool has_broken_call;
    bool is_over;
} HarmonyReader;

// Each does as the splitter's function of the same name.
void harmony_init(HarmonyReader *reader, Turn *turn);
void harmony_free(HarmonyReader *reader);
bool harmony_wants(Slice spelling);
bool harmony_add(HarmonyReader *reader, Slice text);
bool harmony_finish(HarmonyReader *reader, bool cut_off);
