#pragma once

enum {
    TINY_VOCABULARY = 64,
    TINY_CONTEXT = 512,
    TINY_TOKEN_BYTES = 128, // Of the KV cache, in float32.
};

// Writes a one-layer Llama with random weights, in the test's scratch folder. Its end tokens are
// those below `end_token_count`. Each token is one character, whose code is '0' plus the id.
void tiny_model_write(int end_token_count);
