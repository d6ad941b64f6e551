#include "engine/load/gguf/vocabulary.h"

#include "config/base/field.h"
#include "config/base/memory.h"
#include "config/base/words.h"

// Files name at most three tokens that end a reply, and often too few. These always do.
#define END_SPELLINGS                                                                              \
    "<|endoftext|> <|end_of_text|> <|im_end|> <|eot_id|> <|eom_id|> <|end|> <|return|> <|call|> "  \
    "<end_of_turn> <turn|> <|tool_response> <eos> <end_of_utterance> <EOT> [EOT] [EOS] "           \
    "<｜end▁of▁sentence｜>"

static bool has_token(const json_t *metadata, const char *spelling) {
    const json_t *tokens = field_get(metadata, "tokenizer.ggml.tokens");
    bool found = false;
    for (size_t id = json_array_size(tokens); id-- > 0 && !found;) {
        found = field_is_text(json_array_get(tokens, id), spelling);
    }
    return found;
}

// The list of end tokens, where a file has one, is complete. In Harmony, <|end|> ends one message
// of a turn, and <|return|> the last.
bool gguf_is_end_spelling(const json_t *metadata, Slice spelling) {
    return words_have(END_SPELLINGS, spelling) &&
           !json_is_array(field_get(metadata, GGUF_END_TOKENS)) &&
           !(slice_equal(spelling, slice_of("<|end|>")) && has_token(metadata, "<|return|>"));
}

Status gguf_vocabulary_read(const json_t *metadata, json_t *config, Error *error) {
    static const char *const end_keys[] = {
        "tokenizer.ggml.eos_token_id",
        "tokenizer.ggml.eot_token_id",
        "tokenizer.ggml.eom_token_id",
    };
    const json_t *tokens = field_get(metadata, "tokenizer.ggml.tokens");
    size_t count = json_array_size(tokens);
    if (count == 0) {
        return error_set(error, STATUS_INVALID, "tokenizer.ggml.tokens is missing or empty");
    }
    json_object_set_new(config, "vocab_size", json_integer((json_int_t)count));
    json_t *ends = field_get(config, "eos_token_id");
    for (size_t i = 0; i < COUNT_OF(end_keys); i++) {
        json_array_append(ends, field_get(metadata, end_keys[i]));
    }
    json_array_extend(ends, field_get(metadata, GGUF_END_TOKENS));
    for (size_t id = 0; id < count; id++) {
        if (gguf_is_end_spelling(metadata, field_slice(json_array_get(tokens, id)))) {
            json_array_append_new(ends, json_integer((json_int_t)id));
        }
    }
    return STATUS_OK;
}

// It always wrote the first three, which llama.cpp's converter never has together. The converter
// and any later `quantize` write general.type, and Ollama counts the parameters.
bool gguf_is_from_first_quantize(const json_t *metadata) {
    return field_get(metadata, GGUF_END_TOKENS) != NULL &&
           field_get(metadata, "tokenizer.ggml.add_eos_token") != NULL &&
           field_get(metadata, "general.quantization_version") != NULL &&
           field_get(metadata, "general.type") == NULL &&
           field_get(metadata, "general.parameter_count") == NULL;
}
