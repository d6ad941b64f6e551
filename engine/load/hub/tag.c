#include "engine/load/hub/tag.h"

#include <fnmatch.h>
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
    json_auto_t *seen = json_object();
    AUTO_FREE Bytes tags = {0};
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

// What stands between a stem's folder and its tag.
static Slice lead_of(Slice stem, Slice tag) {
    const char *end = stem.data + stem.length - tag.length;
    const char *slash = memchr(stem.data, '/', (size_t)(end - stem.data));
    const char *start = slash != NULL ? slash + 1 : stem.data;
    return (Slice){start, (size_t)(end - start)};
}

// The model that ends in the tag and has least before it. Some repositories have one both whole and
// split.
static GgufSplit find_plainest(const json_t *names, Slice tag) {
    GgufSplit best = {0};
    for (size_t i = 0; i < json_array_size(names); i++) {
        GgufSplit model;
        if (read_model(json_array_get(names, i), &model) && has_tag(model.stem, tag) &&
            (best.stem.data == NULL ||
             lead_of(model.stem, tag).length < lead_of(best.stem, tag).length ||
             (slice_equal(model.stem, best.stem) && model.count < best.count))) {
            best = model;
        }
    }
    return best;
}

// A model whose name only adds words before the tag has a longer tag of its own: name-UD-Q4_K_M is
// no rival to name-Q4_K_M.
static Status check_rivals(const json_t *names, Slice tag, Slice stem, Error *error) {
    Slice lead = lead_of(stem, tag);
    for (size_t i = 0; i < json_array_size(names); i++) {
        GgufSplit other;
        if (!read_model(json_array_get(names, i), &other) || !has_tag(other.stem, tag) ||
            slice_equal(other.stem, stem)) {
            continue;
        }
        Slice other_lead = lead_of(other.stem, tag);
        if (other_lead.length == lead.length ||
            memcmp(other_lead.data, lead.data, lead.length) != 0) {
            return error_set(error, STATUS_INVALID,
                             "both %.*s and %.*s end in %.*s: give more of the name",
                             (int)stem.length, stem.data, (int)other.stem.length, other.stem.data,
                             (int)tag.length, tag.data);
        }
    }
    return STATUS_OK;
}

Status hub_tag_choose(const char *tag, const json_t *names, json_t *chosen, Error *error) {
    GgufSplit wanted = {.stem = slice_of(tag)};
    gguf_split_read(tag, &wanted); // A file's whole name will do.
    GgufSplit best = find_plainest(names, wanted.stem);
    if (best.stem.data == NULL) {
        error_set(error, STATUS_NOT_FOUND, "the model has no GGUF file for %s", tag);
        return hub_tag_offer(names, STATUS_NOT_FOUND, error);
    }
    TRY(check_rivals(names, wanted.stem, best.stem, error));
    for (int32_t part = 0; part == 0 || part < best.count; part++) {
        AUTO_FREE char *name = gguf_split_name(best, part);
        json_array_append_new(chosen, json_string(name));
    }
    return STATUS_OK;
}
