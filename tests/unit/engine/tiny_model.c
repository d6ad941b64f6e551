#include "tests/unit/engine/tiny_model.h"

#include <jansson.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "config/base/bytes.h"
#include "config/base/memory.h"
#include "tests/unit/scratch.h"

enum {
    WIDTH = 16,
};

static const struct {
    const char *name;
    int rows; // 0 for a vector.
} TENSORS[] = {
    {"model.embed_tokens.weight", TINY_VOCABULARY},
    {"lm_head.weight", TINY_VOCABULARY},
    {"model.norm.weight", 0},
    {"model.layers.0.input_layernorm.weight", 0},
    {"model.layers.0.post_attention_layernorm.weight", 0},
    {"model.layers.0.self_attn.q_proj.weight", WIDTH},
    {"model.layers.0.self_attn.k_proj.weight", WIDTH},
    {"model.layers.0.self_attn.v_proj.weight", WIDTH},
    {"model.layers.0.self_attn.o_proj.weight", WIDTH},
    {"model.layers.0.mlp.gate_proj.weight", WIDTH},
    {"model.layers.0.mlp.up_proj.weight", WIDTH},
    {"model.layers.0.mlp.down_proj.weight", WIDTH},
};

static void write_config(int end_token_count) {
    json_t *end_tokens = json_array();
    for (int token = 0; token < end_token_count; token++) {
        json_array_append_new(end_tokens, json_integer(token));
    }
    json_t *config = json_pack("{ss si si si si si si so}", "model_type", "llama",
                               "num_hidden_layers", 1, "hidden_size", WIDTH, "intermediate_size",
                               WIDTH, "num_attention_heads", 2, "vocab_size", TINY_VOCABULARY,
                               "max_position_embeddings", TINY_CONTEXT, "eos_token_id", end_tokens);
    cr_assert_eq(json_dump_file(config, scratch_path("config.json").text, 0), 0);
    json_decref(config);
}

static void write_tokenizer(void) {
    json_t *ids = json_object();
    for (int id = 0; id < TINY_VOCABULARY; id++) {
        json_object_set_new(ids, (char[]){(char)('0' + id), '\0'}, json_integer(id));
    }
    json_t *file = json_pack("{s{ss so s[]} s{ss}}", "model", "type", "BPE", "vocab", ids, "merges",
                             "decoder", "type", "Fuse");
    cr_assert_eq(json_dump_file(file, scratch_path("tokenizer.json").text, 0), 0);
    json_decref(file);
}

static json_t *add_tensor(Bytes *data, int rows, unsigned *seed) {
    json_int_t start = (json_int_t)data->length;
    for (int i = 0; i < (rows > 0 ? rows : 1) * WIDTH; i++) {
        float value = rows > 0 ? (float)(rand_r(seed) % 1000 - 500) / 1000 : 1;
        bytes_append(data, &value, sizeof value);
    }
    json_t *shape = rows > 0 ? json_pack("[ii]", rows, WIDTH) : json_pack("[i]", WIDTH);
    return json_pack("{ss so s[II]}", "dtype", "F32", "shape", shape, "data_offsets", start,
                     (json_int_t)data->length);
}

void tiny_model_write(int end_token_count) {
    write_config(end_token_count);
    write_tokenizer();
    json_t *header = json_object();
    Bytes data = {0};
    unsigned seed = 1;
    for (size_t i = 0; i < COUNT_OF(TENSORS); i++) {
        json_object_set_new(header, TENSORS[i].name, add_tensor(&data, TENSORS[i].rows, &seed));
    }
    char *text = json_dumps(header, 0);
    uint64_t length = strlen(text);
    FILE *file = fopen(scratch_path("model.safetensors").text, "w");
    cr_assert_not_null(file);
    fwrite(&length, sizeof length, 1, file);
    fwrite(text, 1, length, file);
    fwrite(data.data, 1, data.length, file);
    cr_assert_eq(fclose(file), 0);
    free(text);
    bytes_free(&data);
    json_decref(header);
}
