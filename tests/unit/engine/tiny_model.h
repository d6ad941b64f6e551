#pragma once

enum {
    TINY_VOCABULARY = 64,
    TINY_CONTEXT = 512,
    TINY_TOKEN_BYTES = 128, // Of the KV cache, in float32.
};

// Writes a one-layer Llama with random weights, and no tokenizer, in the test's scratch folder.
// Its end tokens are those below `end_token_count`.
void tiny_model_write(int end_token_count);
