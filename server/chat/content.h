// A message's content. While messages are joined, moved and added to, it is one string, in which an
// image is its URL between two bytes that no JSON string can hold. Only the template sees parts.
#pragma once

#include <jansson.h>

#include "config/base/bytes.h"
#include "config/base/status.h"

// Appends a request's list of parts in that form.
Status content_join(const json_t *parts, Bytes *content, Error *error);
Slice content_get(const json_t *message);
void content_set(json_t *message, Slice content);

// Makes a list of parts of the content, if it holds an image or `always`. Appends the images' URLs
// to the list `urls`, unless that is NULL.
void content_split(json_t *message, bool always, json_t *urls);
