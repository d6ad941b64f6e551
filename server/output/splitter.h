// Sorts what a model writes into the parts of its turn. Reasoning comes first, and calls
// are picked out of what follows. The result does not depend on how the text is cut up.
#pragma once

#include "server/output/harmony.h"
#include "server/output/stray_calls.h"

typedef enum {
    SPLITTER_AT_START,
    SPLITTER_BEFORE_REASONING,
    SPLITTER_IN_REASONING,
    SPLITTER_BEFORE_ANSWER,
    SPLITTER_IN_ANSWER,
} SplitterState;

typedef struct {
    Turn *turn;
    SplitterState state;
    Bytes held; // What may begin a marker.
    Bytes gap;  // White space that goes if a marker follows.
    CallReader call_reader;
    StrayCalls strays;
    HarmonyReader harmony; // It takes the place of all the above, for a turn in Harmony.
} Splitter;

// `turn` must outlive the splitter.
void splitter_init(Splitter *splitter, Turn *turn);
void splitter_free(Splitter *splitter);

// Whether a control token is markup that the splitter needs to see.
bool splitter_wants(const Splitter *splitter, Slice spelling);
// `text` is whole characters. Returns true once the turn has the only call that it may have.
bool splitter_add(Splitter *splitter, Slice text);
// No more text will come. Unfinished markup is dropped if the turn was `cut_off` by a limit, and
// is otherwise taken for text. Returns whether the turn has calls, all of them whole.
bool splitter_finish(Splitter *splitter, bool cut_off);
