#include "tests/unit/engine/tiny_model.h"

#include <jansson.h>
#include <stdlib.h>

#include "config/base/bytes.h"
#include "config/base/numbers.h"
#include "tests/unit/model_files.h"
#include "tests/unit/quoted_json.h"
#include "tests/unit/scratch.h"

enum {
    WIDTH = 16,
};

typedef struct {
    const char *name; // NULL ends a list.
    int rows;         // 0 for a vector.
    int columns;      // WIDTH if 0.
    int taps;         // If not 0, a third dimension.
} Tensor;

static const Tensor DENSE_TENSORS[] = {
    {"model.embed_tokens.weight", .rows = TINY_VOCABULARY},
    {"lm_head.weight", .rows = TINY_VOCABULARY},
    {"model.norm.weight", .rows = 0},
    {"model.layers.0.input_layernorm.weight", .rows = 0},
    {"model.layers.0.post_attention_layernorm.weight", .rows = 0},
    {"model.layers.0.self_attn.q_proj.weight", .rows = WIDTH},
    {"model.layers.0.self_attn.k_proj.weight", .rows = WIDTH},
    {"model.layers.0.self_attn.v_proj.weight", .rows = WIDTH},
    {"model.layers.0.self_attn.o_proj.weight", .rows = WIDTH},
    {"model.layers.0.mlp.gate_proj.weight", .rows = WIDTH},
    {"model.layers.0.mlp.up_proj.weight", .rows = WIDTH},
    {"model.layers.0.mlp.down_proj.weight", .rows = WIDTH},
    {0},
};

static const Tensor RECURRENT_TENSORS[] = {
    {"model.embed_tokens.weight", .rows = TINY_VOCABULARY},
    {"model.embedding_norm.weight", .rows = 0},
    {"model.layers.0.operator_norm.weight", .rows = 0},
    {"model.layers.0.conv.in_proj.weight", .rows = 3 * WIDTH},
    {"model.layers.0.conv.conv.weight", .rows = WIDTH, .columns = 1, .taps = 3},
    {"model.layers.0.conv.out_proj.weight", .rows = WIDTH},
    {"model.layers.0.ffn_norm.weight", .rows = 0},
    {"model.layers.0.feed_forward.w1.weight", .rows = WIDTH},
    {"model.layers.0.feed_forward.w2.weight", .rows = WIDTH},
    {"model.layers.0.feed_forward.w3.weight", .rows = WIDTH},
    {"model.layers.1.operator_norm.weight", .rows = 0},
    {"model.layers.1.self_attn.q_proj.weight", .rows = WIDTH},
    {"model.layers.1.self_attn.k_proj.weight", .rows = WIDTH},
    {"model.layers.1.self_attn.v_proj.weight", .rows = WIDTH},
    {"model.layers.1.self_attn.q_layernorm.weight", .rows = 0, .columns = WIDTH / 2},
    {"model.layers.1.self_attn.k_layernorm.weight", .rows = 0, .columns = WIDTH / 2},
    {"model.layers.1.self_attn.out_proj.weight", .rows = WIDTH},
    {"model.layers.1.ffn_norm.weight", .rows = 0},
    {"model.layers.1.feed_forward.w1.weight", .rows = WIDTH},
    {"model.layers.1.feed_forward.w2.weight", .rows = WIDTH},
    {"model.layers.1.feed_forward.w3.weight", .rows = WIDTH},
    {0},
};

// What each kind changes in config.json.
static const char *const CHANGES[] = {
    [TINY_DENSE] = "{}",
    [TINY_WINDOWED] = "{'model_type': 'mistral', 'num_key_value_heads': 2, 'sliding_window': 60}",
    [TINY_RECURRENT] =
        ("{'model_type': 'lfm2', 'num_key_value_heads': 2, 'num_hidden_layers': 2,"
         "'layer_types': ['conv', 'full_attention'], 'block_auto_adjust_ff_dim': false}"),
};

static void write_config(TinyKind kind, int end_token_count) {
    json_t *end_tokens = json_array();
    for (int token = 0; token < end_token_count; token++) {
        json_array_append_new(end_tokens, json_integer(token));
    }
    json_t *config = json_pack("{ss si si si si si si so}", "model_type", "llama",
                               "num_hidden_layers", 1, "hidden_size", WIDTH, "intermediate_size",
                               WIDTH, "num_attention_heads", 2, "vocab_size", TINY_VOCABULARY,
                               "max_position_embeddings", TINY_CONTEXT, "eos_token_id", end_tokens);
    quoted_json_merge(config, CHANGES[kind]);
    scratch_write_json("config.json", config);
    json_decref(config);
}

static void write_tokenizer(void) {
    json_t *ids = json_object();
    for (int id = 0; id < TINY_VOCABULARY; id++) {
        json_object_set_new(ids, (char[]){(char)('0' + id), '\0'}, json_integer(id));
    }
    model_files_write_tokenizer(ids);
}

static json_t *add_tensor(Bytes *data, const Tensor *tensor, unsigned *seed) {
    int rows = tensor->rows;
    int columns = tensor->columns > 0 ? tensor->columns : WIDTH;
    json_int_t start = (json_int_t)data->length;
    for (int i = 0; i < MAX(rows, 1) * columns * MAX(tensor->taps, 1); i++) {
        float value = rows > 0 ? (float)(rand_r(seed) % 1000 - 500) / 1000 : 1;
        bytes_append(data, &value, sizeof value);
    }
    json_t *shape = rows > 0 ? json_pack("[ii]", rows, columns) : json_pack("[i]", columns);
    if (tensor->taps > 0) {
        json_array_append_new(shape, json_integer(tensor->taps));
    }
    return json_pack("{ss so s[II]}", "dtype", "F32", "shape", shape, "data_offsets", start,
                     (json_int_t)data->length);
}

void tiny_model_write(TinyKind kind, int end_token_count) {
    write_config(kind, end_token_count);
    write_tokenizer();
    json_t *header = json_object();
    Bytes data = {0};
    unsigned seed = 1;
    const Tensor *tensor = kind == TINY_RECURRENT ? RECURRENT_TENSORS : DENSE_TENSORS;
    for (; tensor->name != NULL; tensor++) {
        json_object_set_new(header, tensor->name, add_tensor(&data, tensor, &seed));
    }
    model_files_write_weights(header, bytes_slice(&data));
    bytes_free(&data);
    json_decref(header);
}
