#include <ctype.h>
#include <dirent.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "config/base/field.h"
#include "config/base/memory.h"
#include "engine/image/encoder.h"
#include "engine/load/gguf/gguf.h"
#include "engine/load/hub/cache.h"
#include "engine/load/model_json.h"
#include "engine/load/safetensors.h"

enum {
    MAX_JSON_BYTES = 1 << 20
};

// The words of an encoder's file name that say nothing of whose it is.
#define NEUTRAL_WORDS "@(mmproj|model|gguf|?(b)f16|fp16|f32|q8|0)"

static Status check_tensors(StoredEncoder *stored, Error *error) {
    return encoder_weights_load(&stored->checkpoint, &stored->description, NULL, &stored->sizes,
                                error);
}

// A file that is absent leaves `*object` alone.
static Status read_json(const char *folder, const char *name, json_t **object, Error *error) {
    Status status = model_json_read_in(folder, name, MAX_JSON_BYTES, object, error);
    return status == STATUS_NOT_FOUND ? STATUS_OK : status;
}

// transformers now writes them inside the first of these files, and used to write the second.
static Status read_settings(const char *folder, json_t **settings, Error *error) {
    json_auto_t *processor = NULL;
    TRY(read_json(folder, "processor_config.json", &processor, error));
    *settings = json_incref(field_get(processor, "image_processor"));
    return *settings != NULL ? STATUS_OK
                             : read_json(folder, "preprocessor_config.json", settings, error);
}

static Status open_described(const VisionReader *reader, const json_t *config, const Log *log,
                             StoredEncoder *stored, Error *error) {
    const VisionFamily *family = description_find(reader->families, config);
    if (family == NULL) {
        return STATUS_OK;
    }
    json_auto_t *settings = NULL;
    TRY(read_settings(reader->path, &settings, error));
    if (settings == NULL) { // The defaults would give the model other tiles than it learnt from.
        log_warning(log, "the model will take no pictures: it has no preprocessor_config.json");
        return STATUS_OK;
    }
    TRY(description_read_folder(family, config, settings, reader->hidden, &stored->description,
                                error));
    TRY(safetensors_open(reader->path, &stored->checkpoint, error));
    const char *prefix = family->prefixes[family->prefixes[1] != NULL];
    for (size_t i = 0; i < stored->checkpoint.tensor_count; i++) {
        if (strstr(stored->checkpoint.tensors[i].host.name, prefix) != NULL) {
            return error_wrap(error, check_tensors(stored, error),
                              "the picture encoder, which --language-model-only leaves out");
        }
    }
    log_warning(log, "the model will take no pictures: its files hold no %s*", prefix);
    checkpoint_close(&stored->checkpoint);
    return STATUS_OK;
}

static Status open_gguf(const char *path, const VisionReader *reader, StoredEncoder *stored,
                        Error *error) {
    TRY(gguf_open(path, &stored->checkpoint, error));
    Status status = description_read_gguf(reader->families, stored->checkpoint.metadata,
                                          reader->hidden, &stored->description, error);
    return error_wrap(error, status == STATUS_OK ? check_tensors(stored, error) : status, "%s",
                      path);
}

// A file name's words, each between spaces. A version such as 2.5 is one. The caller frees them.
static char *space_words(const char *name) {
    char *words = memory_format(" %s ", name);
    for (char *mark = words; (mark = strpbrk(mark + 1, "-_.")) != NULL;) {
        bool is_in_number = *mark == '.' && isdigit((uint8_t)mark[-1]) && isdigit((uint8_t)mark[1]);
        *mark = is_in_number ? '.' : ' ';
    }
    return words;
}

// A folder often holds several models, so every word that tells them apart must be the model's.
// Gives the number of those words, or -1 if the file is not this model's encoder.
static int count_shared_words(const char *name, const char *model_name) {
    int count = fnmatch("*mmproj*.gguf", name, FNM_CASEFOLD | FNM_PERIOD) == 0 ? 0 : -1;
    AUTO_FREE char *words = space_words(name);
    AUTO_FREE char *model_words = space_words(model_name);
    char *rest = words;
    for (char *word; count >= 0 && (word = strsep(&rest, " ")) != NULL;) {
        if (*word != '\0' && fnmatch(NEUTRAL_WORDS, word, FNM_CASEFOLD | FNM_EXTMATCH) != 0) {
            AUTO_FREE char *whole = space_words(word);
            count = strcasestr(model_words, whole) != NULL ? count + 1 : -1;
        }
    }
    return count;
}

// Takes the closest name, and then the largest file, which is the most exact. The caller frees the
// path, which is NULL for none. `place` ends in its slash, or is empty.
static char *find_in(Slice place, const char *model_name) {
    AUTO_FREE char *folder = memory_format("%.*s", (int)place.length, place.data);
    AUTO_FREE struct dirent **entries = NULL;
    int count = scandir(place.length > 0 ? folder : ".", &entries, NULL, alphasort);
    char *best = NULL;
    int best_words = 0;
    off_t best_size = 0;
    for (int i = 0; i < count; i++) {
        AUTO_FREE char *path = memory_format("%s%s", folder, entries[i]->d_name);
        struct stat facts;
        int words = count_shared_words(entries[i]->d_name, model_name);
        if (words >= best_words && stat(path, &facts) == 0 &&
            (words > best_words || facts.st_size > best_size)) {
            free(best);
            best = memory_format("%s", path);
            best_words = words;
            best_size = facts.st_size;
        }
        free(entries[i]);
    }
    return best;
}

// A repository may keep each format in a folder, and their one encoder at its top. Outside the
// hub's cache, the folder above a model's may well hold another model's encoder.
static char *find_beside(const char *model) {
    const char *slash = strrchr(model, '/');
    const char *name = slash != NULL ? slash + 1 : model;
    char *path = find_in((Slice){model, (size_t)(name - model)}, name);
    Slice top = hub_cache_snapshot_of(model);
    return path == NULL && top.length > 0 ? find_in(top, name) : path;
}

// Nobody asked for this file, so a model still serves text if it will not do.
static void open_beside(const VisionReader *reader, const Log *log, StoredEncoder *stored) {
    AUTO_FREE char *path = find_beside(reader->path);
    Error error;
    if (path != NULL && open_gguf(path, reader, stored, &error) != STATUS_OK) {
        log_warning(log, "the model will take no pictures: %s", error.message);
        checkpoint_close(&stored->checkpoint);
    } else if (path != NULL) {
        log_info(log, "the picture encoder is %s", path);
    }
}

Status stored_encoder_open(const VisionReader *reader, const Log *log, StoredEncoder *stored,
                           Error *error) {
    if (reader->mmproj != NULL) {
        return error_wrap(error, open_gguf(reader->mmproj, reader, stored, error), "--mmproj");
    }
    if (gguf_is_file(reader->path)) {
        open_beside(reader, log, stored);
        return STATUS_OK;
    }
    json_auto_t *config = NULL;
    TRY(read_json(reader->path, "config.json", &config, error));
    return open_described(reader, config, log, stored, error);
}
