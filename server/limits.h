// Every fixed limit on what a client may ask of the server. docs/api.md says what happens at each.
#pragma once

enum {
    MEBIBYTE = 1024 * 1024,

    LIMIT_CONNECTIONS = 16384, // Fewer where the limit on open files cannot be raised.
    LIMIT_HEADER_BYTES = 32 * 1024,
    LIMIT_BODY_BYTES = 16 * MEBIBYTE,
    LIMIT_ALL_BODIES_BYTES = 1024 * MEBIBYTE,   // Of all unanswered requests together.
    LIMIT_DISCARDED_BODY_BYTES = 64 * MEBIBYTE, // Read, so that a refusal reaches its client.
    LIMIT_UNREAD_STREAM_BYTES = 16 * MEBIBYTE,  // Beyond the stream's largest event.
    LIMIT_REPLY_BYTES = 256 * MEBIBYTE,         // A whole reply, or one event of a stream.

    LIMIT_HEADER_SECONDS = 100, // From connecting, or from the last reply. Outlasts proxies' pools.
    LIMIT_BODY_SECONDS = 120,
    LIMIT_UNREAD_SECONDS = 60,  // With a reply waiting, and none of it taken.
    LIMIT_QUEUE_SECONDS = 1800, // With no token from the engine.

    LIMIT_JSON_DEPTH = 64,
    LIMIT_JSON_VALUES = 2000000,
    LIMIT_JSON_CONTAINERS = 100000,  // Arrays and objects, which cost far more memory than numbers.
    LIMIT_PREPARING_REQUESTS = 4096, // Being parsed and tokenized, or waiting to be.
    LIMIT_TENANT_THREADS = 3,        // Of the work pool's four, where there is a tenants file.

    LIMIT_CHOICES = 2048, // Of a reply: its prompts times `n`.
    LIMIT_CHOICES_A_PROMPT = 128,
    LIMIT_PROMPT_TOKENS = 16 * MEBIBYTE, // Of a request, counting a prompt once for each choice.
    LIMIT_TOOLS = 1024,
    LIMIT_TOOL_NAME_BYTES = 256,
    LIMIT_STOP_STRINGS = 64,
    LIMIT_STOP_STRING_BYTES = 256,
    LIMIT_CACHE_SALT_BYTES = 1024,
};
