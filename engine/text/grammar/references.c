#include "engine/text/grammar/references.h"

#include <ctype.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "config/base/field.h"
#include "config/base/memory.h"
#include "config/base/words.h"

enum {
    MAX_URI_BYTES = 1024,
};

// Resolves a reference as RFC 3986 does, but for dot segments that do not begin it. The caller
// frees the result.
static char *resolve(const char *base, const char *reference) {
    size_t scheme = strcspn(reference, ":/?#");
    size_t kept = reference[scheme] == ':' ? 0 : strcspn(base, "#");
    const char *authority = strstr(base, "://");
    size_t path = authority != NULL ? authority + 3 - base + strcspn(authority + 3, "/#") : 0;
    if (kept > 0 && reference[0] == '/') {
        kept = path;
    } else if (kept > 0 && reference[0] != '#' && reference[0] != '\0') {
        reference += strncmp(reference, "./", 2) == 0 ? 2 : 0;
        for (kept++;; reference += 3) {
            for (kept -= kept > path; kept > path && base[kept - 1] != '/';) {
                kept--;
            }
            if (strncmp(reference, "../", 3) != 0) {
                break;
            }
        }
        return memory_format("%.*s%s%s", (int)kept, base, kept == path && path > 0 ? "/" : "",
                             reference);
    }
    return memory_format("%.*s%s", (int)kept, base, reference);
}

static const char *get_uri(const json_t *value) {
    return json_string_length(value) <= MAX_URI_BYTES ? json_string_value(value) : NULL;
}

// Takes over `uri`. The first schema to claim one keeps it.
static void add_name(References *references, char *uri, const json_t *schema) {
    size_t length = strlen(uri);
    length -= length > 0 && uri[length - 1] == '#';
    if (json_object_getn(references->named, uri, length) == NULL) {
        json_object_setn_new_nocheck(references->named, uri, length,
                                     json_integer((json_int_t)(intptr_t)schema));
    }
    free(uri);
}

// With `is_map`, the keys of `value` are names and not keywords.
static void index_value(References *references, json_t *value, json_t *outer, bool is_map) {
    static const char data[] = "const default enum examples";
    static const char maps[] = "$defs definitions properties";
    const char *id = get_uri(json_object_get(value, "$id"));
    id = id != NULL ? id : get_uri(json_object_get(value, "id"));
    json_auto_t *base = json_incref(outer);
    if (id != NULL) {
        char *uri = resolve(json_string_value(base), id);
        if (strlen(uri) <= MAX_URI_BYTES) {
            json_decref(base);
            base = json_stringn_nocheck(uri, strcspn(uri, "#"));
        }
        references->resource_count += value != references->root && id[0] != '#';
        add_name(references, uri, value);
    }
    FOR_EACH_MEMBER(key, inner, value) {
        if (words_have("$anchor $dynamicAnchor", slice_of(key)) && get_uri(inner)) {
            add_name(references, memory_format("%s#%s", json_string_value(base), get_uri(inner)),
                     value);
        } else if (key[0] == '$' && json_is_string(inner)) {
            json_object_setn_nocheck(references->bases, (char *)&value, sizeof(json_t *), base);
        } else if (is_map || !words_have(data, slice_of(key))) {
            index_value(references, inner, base, !is_map && words_have(maps, slice_of(key)));
        }
    }
    for (size_t i = 0; i < json_array_size(value); i++) {
        index_value(references, json_array_get(value, i), base, false);
    }
}

References references_index(const json_t *root) {
    References references = {root, json_object(), json_object(), 0};
    json_auto_t *base = json_string("");
    add_name(&references, memory_format("#"), root);
    index_value(&references, (json_t *)root, base, false);
    return references;
}

void references_free(References *references) {
    json_decref(references->named);
    json_decref(references->bases);
}

// Takes one step of a JSON pointer in a URI's fragment, and returns what it names.
static const json_t *follow_segment(const json_t *parent, const char **pointer) {
    char name[MAX_URI_BYTES + 1];
    size_t length = 0;
    const char *next = *pointer + 1;
    for (; *next != '\0' && *next != '/'; next++) {
        if (next[0] == '%' && isxdigit((uint8_t)next[1]) && isxdigit((uint8_t)next[2])) {
            name[length++] = (char)strtol((char[]){next[1], next[2], '\0'}, NULL, 16);
            next += 2;
        } else if (next[0] == '~' && (next[1] == '0' || next[1] == '1')) {
            name[length++] = *++next == '0' ? '~' : '/';
        } else {
            name[length++] = *next;
        }
    }
    name[length] = '\0';
    *pointer = next;
    bool is_index = json_is_array(parent) && length > 0 && strspn(name, "0123456789") == length;
    return is_index ? json_array_get(parent, strtoul(name, NULL, 10))
                    : json_object_getn(parent, name, length);
}

static const json_t *follow_from(const References *references, const char *base,
                                 const char *reference) {
    AUTO_FREE char *uri = resolve(base, reference);
    const char *pointer = uri + strcspn(uri, "#");
    bool is_anchor = pointer[0] == '#' && pointer[1] != '/' && pointer[1] != '\0';
    size_t length = is_anchor ? strlen(uri) : (size_t)(pointer - uri);
    const json_t *found = json_object_getn(references->named, uri, length);
    const json_t *schema = (const json_t *)(intptr_t)json_integer_value(found);
    for (pointer += *pointer == '#'; *pointer == '/';) {
        schema = follow_segment(schema, &pointer);
    }
    return schema;
}

const json_t *references_follow(const References *references, const json_t *schema,
                                const json_t *reference) {
    const char *uri = get_uri(reference);
    const json_t *base = json_object_getn(references->bases, (char *)&schema, sizeof(json_t *));
    const json_t *found =
        uri != NULL && base != NULL ? follow_from(references, json_string_value(base), uri) : NULL;
    // People give parts an `id` as a label, and still point from the root.
    return found == NULL && uri != NULL ? follow_from(references, "", uri) : found;
}

const json_t *references_follow_pointer(const json_t *root, const json_t *reference) {
    const char *pointer = get_uri(reference);
    if (pointer == NULL || *pointer++ != '#') {
        return NULL;
    }
    while (*pointer == '/') {
        root = follow_segment(root, &pointer);
    }
    return *pointer == '\0' ? root : NULL;
}

bool references_locate(const json_t *root, const json_t *place, Bytes *path) {
    size_t length = path->length;
    void *member = json_object_iter((json_t *)root);
    for (size_t i = 0; root != place && (member != NULL || i < json_array_size(root)); i++) {
        if (member != NULL) {
            bytes_format(path, "/%s", json_object_iter_key(member));
        } else {
            bytes_format(path, "/%zu", i);
        }
        const json_t *inner =
            member != NULL ? json_object_iter_value(member) : json_array_get(root, i);
        if (references_locate(inner, place, path)) {
            return true;
        }
        path->data[path->length = length] = '\0';
        member = json_object_iter_next((json_t *)root, member);
    }
    return root == place;
}
