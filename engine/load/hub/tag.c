#include "engine/load/hub/tag.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "config/base/memory.h"
#include "engine/load/gguf/split.h"
#include "engine/load/hub/cache.h"

// A vision model's projector and an importance matrix are GGUF files too.
static bool read_model(const json_t *name, GgufSplit *model) {
    const char *text = json_string_value(name);
    return text != NULL && hub_is_file_path(text) && gguf_split_read(text, model) &&
           strstr(text, "mmproj") == NULL && strstr(text, "imatrix.gguf") == NULL;
}

// Whether the tag is the stem's last words, in either case. Q4_K is not the end of Q4_K_M, nor F16
// of BF16.
static bool has_tag(Slice stem, Slice tag) {
    if (tag.length > stem.length) {
        return false;
    }
    const char *end = stem.data + stem.length - tag.length;
    return strncasecmp(end, tag.data, tag.length) == 0 &&
           (end == stem.data || strchr("-._/", end[-1]) != NULL);
}

static Slice last_word(Slice stem) {
    size_t start = stem.length;
    while (start > 0 && strchr("-./", stem.data[start - 1]) == NULL) {
        start--;
    }
    return (Slice){stem.data + start, stem.length - start};
}

Status hub_tag_offer(const json_t *names, Status status, Error *error) {
    json_t *seen = json_object();
    Bytes tags = {0};
    for (size_t i = 0; i < json_array_size(names); i++) {
        GgufSplit model;
        Slice tag =
            read_model(json_array_get(names, i), &model) ? last_word(model.stem) : slice_of("");
        if (tag.length > 0 && json_object_getn(seen, tag.data, tag.length) == NULL) {
            json_object_setn_new(seen, tag.data, tag.length, json_true());
            bytes_format(&tags, " :%.*s", (int)tag.length, tag.data);
        }
    }
    if (tags.length > 0) {
        Error cause = *error;
        error_set(error, status, "%s; it has GGUF files for%s", cause.message, tags.data);
    }
    bytes_free(&tags);
    json_decref(seen);
    return status;
}

// `folder` ends in its slash, or is empty for the top.
static const char *find_encoder(const json_t *names, Slice folder) {
    static const char *const patterns[] = {"*mmproj*[fF]16.gguf", "*mmproj*.gguf"};
    for (size_t pattern = 0; pattern < COUNT_OF(patterns); pattern++) {
        for (size_t i = 0; i < json_array_size(names); i++) {
            const char *name = json_string_value(json_array_get(names, i));
            if (name != NULL && hub_is_file_path(name) &&
                strncmp(name, folder.data, folder.length) == 0 &&
                fnmatch(patterns[pattern], name + folder.length, FNM_PATHNAME) == 0) {
                return name;
            }
        }
    }
    return NULL;
}

const char *hub_tag_choose_encoder(const json_t *names, const char *model) {
    const char *slash = strchr(model, '/');
    const char *beside =
        slash != NULL ? find_encoder(names, (Slice){model, (size_t)(slash - model) + 1}) : NULL;
    return beside != NULL ? beside : find_encoder(names, slice_of(""));
}

Status hub_tag_choose(const char *tag, const json_t *names, json_t *chosen, Error *error) {
    GgufSplit wanted = {.stem = slice_of(tag)};
    gguf_split_read(tag, &wanted); // A file's whole name will do.
    GgufSplit best = {0};
    for (size_t i = 0; i < json_array_size(names); i++) {
        GgufSplit model;
        if (!read_model(json_array_get(names, i), &model) || !has_tag(model.stem, wanted.stem)) {
            continue;
        }
        if (best.stem.data != NULL && !slice_equal(best.stem, model.stem)) {
            return error_set(error, STATUS_INVALID,
                             "both %.*s and %.*s end in %s: give more of the name",
                             (int)best.stem.length, best.stem.data, (int)model.stem.length,
                             model.stem.data, tag);
        }
        // Some repositories have a model both whole and split.
        best = best.stem.data == NULL || model.count < best.count ? model : best;
    }
    if (best.stem.data == NULL) {
        error_set(error, STATUS_NOT_FOUND, "the model has no GGUF file for %s", tag);
        return hub_tag_offer(names, STATUS_NOT_FOUND, error);
    }
    for (int32_t part = 0; part == 0 || part < best.count; part++) {
        char *name = gguf_split_name(best, part);
        json_array_append_new(chosen, json_string(name));
        free(name);
    }
    return STATUS_OK;
}
