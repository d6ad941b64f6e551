// Templates refuse, or leave out, much that OpenAI's API takes. Each repair rewrites one such thing
// into a form that the template shows, and leaves a history that lacks the thing as it is.
#pragma once

#include <jansson.h>
#include <stdint.h>

#include "server/chat/syntax.h"

typedef enum {
    REPAIR_PARTS = 1 << 0, // Every content becomes a list of parts.

    REPAIR_TOOLS_AS_TEXT = 1 << 1,    // They go at the end of the system message.
    REPAIR_TOOL_FIELDS = 1 << 2,      // An absent description or schema becomes an empty one.
    REPAIR_SYSTEM_FOR_TOOLS = 1 << 3, // A system message is added, if there is none.
    REPAIR_EMPTY_TOOLS = 1 << 4,      // No tools are an empty list, rather than none.

    REPAIR_SHORT_IDS = 1 << 5, // An id is hashed to nine characters.
    REPAIR_MISSING_IDS = 1 << 6,
    REPAIR_MISSING_NAMES = 1 << 7, // A result gets the name of its call.

    REPAIR_CALLS_AS_TEXT = 1 << 8,
    REPAIR_ONE_CALL_EACH = 1 << 9,  // Each gets a message, which its result follows.
    REPAIR_REMARKS_APART = 1 << 10, // Text that comes with calls gets a message of its own.
    REPAIR_REMARKED_CALLS_AS_TEXT = 1 << 11,
    REPAIR_RESULTS_AS_USER = 1 << 12,
    REPAIR_ORPHANS_AS_USER = 1 << 13, // Results that follow no call.

    REPAIR_SYSTEM_AS_USER = 1 << 14,         // One that comes before any other role's message.
    REPAIR_SYSTEM_IN_TURN_AS_USER = 1 << 15, // A later one, where an answer would stand.
    REPAIR_LATE_SYSTEM_AS_USER = 1 << 16,    // Any other later one.
    REPAIR_SECOND_SYSTEM_AS_USER = 1 << 17,  // A later one that is not the first.
    REPAIR_SYSTEM_IN_LAST_USER = 1 << 18,    // If the history does not end with that message.

    REPAIR_DROP_SILENCES = 1 << 19, // An assistant's messages with neither text nor calls.
    REPAIR_DROP_LAST_SILENCE = 1 << 20,
    REPAIR_FILL_EMPTY = 1 << 21, // Any other role's empty content becomes an ellipsis.

    // Neighbours of one role become one message.
    REPAIR_JOIN_SYSTEMS = 1 << 22,
    REPAIR_JOIN_USERS = 1 << 23,
    REPAIR_JOIN_ANSWERS = 1 << 24, // An answer is an assistant's message with no calls.
    REPAIR_JOIN_CALLS = 1 << 25,

    // An empty message fills the turn that the user or the assistant did not take.
    REPAIR_FILL_NO_USER = 1 << 26,
    REPAIR_FILL_BEFORE_FIRST_ANSWER = 1 << 27,
    REPAIR_FILL_BEFORE_FIRST_CALL = 1 << 28,
    REPAIR_FILL_AROUND_CALLS = 1 << 29, // Between two answers, or after a call with no result.
    REPAIR_FILL_AFTER_RESULT = 1 << 30,

    REPAIR_TOOLS_IN_SYSTEM = 1ull << 31, // As JSON text, in that message's own `tools`.
    REPAIR_ARGUMENTS_AS_TEXT = 1ull << 32,
    REPAIR_THINKING_FIELD = 1ull << 33,      // Reasoning is also a message's `thinking`.
    REPAIR_REMARKS_IN_THINKING = 1ull << 34, // Text that comes with calls joins that.
    REPAIR_THINKING_PART = 1ull << 35,       // Reasoning is also the first part of the content.

    // Templates drop the reasoning that comes before a user's message, which would change a prefix.
    REPAIR_SYSTEM_IN_RESULT = 1ull << 36, // One that follows a result becomes the end of that.
} Repair;

typedef uint64_t Repairs; // A set of them.

// Rewrites the `messages` and `tools` of a template's `variables`. The messages are as messages.h
// leaves them.
void repairs_apply(Repairs repairs, const CallSyntax *syntax, json_t *variables);
// The repairs that make parts of content, which come last. `urls` is as for content_split.
void repairs_split_content(Repairs repairs, json_t *messages, json_t *urls);
