#include "tests/unit/load/model_folder.h"

#include <criterion/criterion.h>

#include "config/base/memory.h"
#include "tests/unit/model_files.h"

static const char CONFIG[] = "{'model_type': 'llama', 'num_hidden_layers': 1, 'hidden_size': 16,"
                             " 'intermediate_size': 24, 'num_attention_heads': 2,"
                             " 'num_key_value_heads': 1, 'vocab_size': 11,"
                             " 'tie_word_embeddings': true}";

static const struct {
    const char *name;
    int rows;
    int columns;
} TENSORS[] = {
    {"model.embed_tokens.weight", 11, 16},
    {"model.layers.0.input_layernorm.weight", 1, 16},
    {"model.layers.0.self_attn.q_proj.weight", 16, 16},
    {"model.layers.0.self_attn.k_proj.weight", 8, 16},
    {"model.layers.0.self_attn.v_proj.weight", 8, 16},
    {"model.layers.0.self_attn.o_proj.weight", 16, 16},
    {"model.layers.0.post_attention_layernorm.weight", 1, 16},
    {"model.layers.0.mlp.gate_proj.weight", 24, 16},
    {"model.layers.0.mlp.up_proj.weight", 24, 16},
    {"model.layers.0.mlp.down_proj.weight", 16, 24},
    {"model.norm.weight", 1, 16},
};

void model_folder_write_json(const char *name, const char *text) {
    json_t *object = quoted_json_parse(text);
    scratch_write_json(name, object);
    json_decref(object);
}

Bytes model_folder_weights(const ModelFolder *folder) {
    return model_files_safetensors(folder->header, bytes_slice(&folder->data));
}

static void write_weights(const ModelFolder *folder) {
    model_files_write_weights(folder->header, bytes_slice(&folder->data));
}

void model_folder_configure(ModelFolder *folder, const char *changes) {
    quoted_json_merge(folder->config, changes);
    scratch_write_json("config.json", folder->config);
}

void model_folder_alter_header(ModelFolder *folder, const char *changes) {
    quoted_json_merge(folder->header, changes);
    write_weights(folder);
}

void model_folder_add_tensor(ModelFolder *folder, const char *name, int rows, int columns,
                             char fill) {
    int begin = (int)folder->data.length;
    for (int i = 0; i < 2 * rows * columns; i++) {
        bytes_append(&folder->data, &fill, 1);
    }
    json_t *shape = rows == 1 ? json_pack("[i]", columns) : json_pack("[ii]", rows, columns);
    json_object_set_new(folder->header, name,
                        json_pack("{s:s,s:o,s:[ii]}", "dtype", "BF16", "shape", shape,
                                  "data_offsets", begin, (int)folder->data.length));
    write_weights(folder);
}

ModelFolder model_folder_create(void) {
    ModelFolder folder = {
        .config = json_object(),
        .header = quoted_json_parse("{'__metadata__': {'format': 'pt'}}"),
    };
    model_folder_configure(&folder, CONFIG);
    for (size_t i = 0; i < COUNT_OF(TENSORS); i++) {
        model_folder_add_tensor(&folder, TENSORS[i].name, TENSORS[i].rows, TENSORS[i].columns, 0);
    }
    return folder;
}

void model_folder_destroy(ModelFolder *folder) {
    scratch_remove();
    json_decref(folder->config);
    json_decref(folder->header);
    bytes_free(&folder->data);
}

ModelShape model_folder_expect_shape(void) {
    Model *model = NULL;
    Error error = {0};
    Status status = model_open(scratch_path("").text, &model, &error);
    cr_assert_eq(status, STATUS_OK, "%s", error.message);
    ModelShape shape = *model_shape(model);
    model_free(model);
    return shape;
}

void model_folder_expect_refusal(const char *words) {
    Model *model = NULL;
    Error error = {0};
    Status status = model_open(scratch_path("").text, &model, &error);
    cr_assert_neq(status, STATUS_OK, "opened, instead of saying: %s", words);
    cr_expect_not_null(strstr(error.message, words), "\"%s\" lacks \"%s\"", error.message, words);
}
