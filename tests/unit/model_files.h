// The forms of a model's files.
#pragma once

#include <endian.h>
#include <stdint.h>

#include "tests/unit/scratch.h"

// The bytes of a safetensors file. The caller frees them.
static inline Bytes model_files_safetensors(const json_t *header, Slice data) {
    char *text = json_dumps(header, JSON_COMPACT);
    uint64_t length = htole64(strlen(text));
    Bytes file = {0};
    bytes_append(&file, &length, sizeof length);
    bytes_append(&file, text, strlen(text));
    bytes_append(&file, data.data, data.length);
    free(text);
    return file;
}

// Writes model.safetensors in the scratch folder.
static inline void model_files_write_weights(const json_t *header, Slice data) {
    Bytes file = model_files_safetensors(header, data);
    scratch_write_bytes("model.safetensors", bytes_slice(&file));
    bytes_free(&file);
}

// Writes a tokenizer.json with no merges there. Takes over `ids`, which maps texts to ids.
static inline void model_files_write_tokenizer(json_t *ids) {
    json_t *file = json_pack("{s{ss so s[]} s{ss}}", "model", "type", "BPE", "vocab", ids, "merges",
                             "decoder", "type", "Fuse");
    scratch_write_json("tokenizer.json", file);
    json_decref(file);
}
