// The fixed limits on what a client may ask of the server. ClientLimits has those that are
// settings, and docs/reference/api.md says what happens at each.
#pragma once

enum {
    MEBIBYTE = 1024 * 1024,

    LIMIT_HEADER_BYTES = 32 * 1024,
    LIMIT_ALL_BODIES_BYTES = 1024 * MEBIBYTE,   // Of all unanswered requests together.
    LIMIT_DISCARDED_BODY_BYTES = 48 * MEBIBYTE, // Read past the limit, so that a refusal arrives.
    LIMIT_UNREAD_STREAM_BYTES = 16 * MEBIBYTE,  // Beyond the stream's largest event.
    LIMIT_REPLY_BYTES = 256 * MEBIBYTE,         // A whole reply, or one event of a stream.
    LIMIT_ALL_REPLIES_BYTES = 512 * MEBIBYTE,   // Being built or unread, of all requests together.
    LIMIT_SMALL_REPLY_BYTES = 64 * 1024,        // One of this size or less is not counted.

    // Of lines that wait for standard error: those that requests cause, and the server's own.
    LIMIT_REQUEST_LOG_BYTES = MEBIBYTE,
    LIMIT_OWN_LOG_BYTES = 256 * 1024,

    // Of JSON that is not the body itself, such as a call's arguments.
    LIMIT_JSON_DEPTH = 64,
    LIMIT_JSON_VALUES = 2000000,
    LIMIT_JSON_CONTAINERS = 100000,

    LIMIT_PREPARING_REQUESTS = 4096, // Being parsed and tokenized, or waiting to be.

    LIMIT_PROMPT_TOKENS = 16 * MEBIBYTE, // Of a request, counting a prompt once for each choice.
    LIMIT_TOOLS = 1024,
    LIMIT_TOOL_NAME_BYTES = 256,
    LIMIT_RULE_CHOICES = 100000,   // More could not be compiled, so no rule is made for them.
    LIMIT_STOP_STRING_BYTES = 256, // And of a bad word.
    LIMIT_BAD_WORD_TOKENS = 2048,
    LIMIT_CACHE_SALT_BYTES = 1024,

    LIMIT_STORED_RESPONSE_SECONDS = 3600, // From its last use.
};
