// Whole files. A message begins with the path, and a missing file is STATUS_NOT_FOUND.
#pragma once

#include <jansson.h>
#include <stdint.h>

#include "config/base/bytes.h"
#include "config/base/status.h"

// Reads a text file of at most `limit` bytes into the empty `text`, less any byte-order mark.
Status file_read_text(const char *path, size_t limit, Bytes *text, Error *error);

// Reads a JSON object. `flags` are jansson's decoding flags. The caller releases `*object`.
Status file_read_json(const char *path, size_t limit, size_t flags, json_t **object, Error *error);
// As file_read_json, from text that has been read.
Status file_parse_json(const char *path, const Bytes *text, size_t flags, json_t **object,
                       Error *error);

// -1 if there is no such file.
int64_t file_size(const char *path);
// The bytes that are free on an open file's disk, or SIZE_MAX if it does not say.
size_t file_room(int descriptor);
