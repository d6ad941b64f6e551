#include "engine/load/gguf/gguf.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "config/base/field.h"
#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "engine/load/gguf/metadata.h"
#include "engine/load/gguf/split.h"
#include "engine/load/gguf_tensors.h"

enum {
    MAX_RANK = 4,
    MAX_ALIGNMENT = 1 << 20,
    MAX_PARTS = 1024,
};

// A tensor as the header lists it.
typedef struct {
    TensorName name;
    uint64_t sizes[MAX_RANK]; // Columns, then rows.
    uint64_t format;
    uint64_t offset;
} Listing;

bool gguf_is_file(const char *path) {
    struct stat entry;
    return stat(path, &entry) == 0 && !S_ISDIR(entry.st_mode);
}

Status gguf_check_start(Slice start, GgufCheck *check, Error *error) {
    GgufCursor cursor = {.file = {(const unsigned char *)start.data, start.length}};
    json_t *metadata = json_object();
    gguf_take_metadata(&cursor, metadata, &(uint64_t){0}, error);
    const char *name = json_string_value(field_get(metadata, "general.architecture"));
    bool is_model = name != NULL && strcmp(name, "clip") != 0; // That is an image encoder's.
    bool is_refused = is_model && check(name, error) != STATUS_OK;
    json_decref(metadata);
    return is_refused ? STATUS_INVALID : STATUS_OK;
}

static Status take_name(GgufCursor *cursor, TensorName *name, Error *error) {
    Slice text;
    TRY(gguf_take_string(cursor, &text, error));
    if (text.length >= sizeof name->text) {
        return error_set(error, STATUS_TOO_LARGE, "longer than %zu bytes", sizeof name->text - 1);
    }
    if (memchr(text.data, '\0', text.length) != NULL) {
        return error_set(error, STATUS_INVALID, "holds a NUL byte: the file is damaged");
    }
    memcpy(name->text, text.data, text.length);
    return STATUS_OK;
}

static Status take_layout(GgufCursor *cursor, Listing *listing, Error *error) {
    uint64_t rank = 0;
    TRY(gguf_take_integer(cursor, 4, &rank, error));
    if (rank == 0 || rank > MAX_RANK) {
        return error_set(error, STATUS_INVALID, "has %" PRIu64 " dimensions, not 1 to %d", rank,
                         MAX_RANK);
    }
    for (size_t i = 0; i < MAX_RANK; i++) {
        listing->sizes[i] = 1;
        if (i < rank) {
            TRY(gguf_take_integer(cursor, 8, &listing->sizes[i], error));
        }
        if (listing->sizes[i] == 0 || listing->sizes[i] > INT32_MAX) {
            return error_set(error, STATUS_INVALID, "dimension %zu is %" PRIu64 ", not 1 to %d", i,
                             listing->sizes[i], INT32_MAX);
        }
    }
    TRY(gguf_take_integer(cursor, 4, &listing->format, error));
    return gguf_take_integer(cursor, 8, &listing->offset, error);
}

static Status describe_tensor(const Listing *listing, CheckpointTensor *tensor, Error *error) {
    HostTensor *host = &tensor->host;
    if (gguf_format_of_number(listing->format, &host->format, error) != STATUS_OK) {
        tensor->unsupported = memory_format("%s", error->message);
        return STATUS_OK;
    }
    host->rows = host->columns = 1;
    for (size_t i = MAX_RANK; i > 0; i--) {
        TRY(checkpoint_add_dimension(host, (int32_t)listing->sizes[i - 1], error));
    }
    if (host->columns % format_block_size(host->format) != 0) {
        return error_set(error, STATUS_INVALID, "rows of %d are not whole %s blocks of %d",
                         host->columns, format_name(host->format), format_block_size(host->format));
    }
    // Two sizes of 31 bits, at four bytes a number, cannot overflow.
    tensor->bytes = format_bytes(host->format, host->columns) * host->rows;
    return STATUS_OK;
}

static Status add_tensor(const Listing *listing, MappedFile data, int32_t alignment,
                         Checkpoint *checkpoint, Error *error) {
    CheckpointTensor *tensor = checkpoint_add(checkpoint, listing->name.text);
    TRY(describe_tensor(listing, tensor, error));
    if (listing->offset % alignment != 0) {
        return error_set(error, STATUS_INVALID, "offset %" PRIu64 " is no multiple of %d",
                         listing->offset, alignment);
    }
    if (listing->offset > data.length || tensor->bytes > data.length - listing->offset) {
        return error_set(error, STATUS_INVALID,
                         "takes %zu bytes from offset %" PRIu64
                         ", but the data has %zu: the file may be cut short",
                         tensor->bytes, listing->offset, data.length);
    }
    tensor->host.data = data.data + listing->offset;
    return STATUS_OK;
}

static Status read_tensors(GgufCursor *cursor, const json_t *metadata, Listing *listings,
                           size_t count, Checkpoint *checkpoint, Error *error) {
    int32_t alignment = GGUF_DEFAULT_ALIGNMENT;
    TRY(field_integer(metadata, "general.alignment", 1, MAX_ALIGNMENT, &alignment, error));
    if (alignment & (alignment - 1)) {
        return error_set(error, STATUS_INVALID, "general.alignment must be a power of 2");
    }
    for (size_t i = 0; i < count; i++) {
        Listing *listing = &listings[i];
        TRY(error_wrap(error, take_name(cursor, &listing->name, error), "name of tensor %zu", i));
        TRY(error_wrap(error, take_layout(cursor, listing, error), "tensor %s",
                       listing->name.text));
    }
    size_t start = MIN(ROUND_UP(cursor->offset, alignment), cursor->file.length);
    MappedFile data = {cursor->file.data + start, cursor->file.length - start};
    for (size_t i = 0; i < count; i++) {
        Status status = add_tensor(&listings[i], data, alignment, checkpoint, error);
        TRY(error_wrap(error, status, "tensor %s", listings[i].name.text));
    }
    return STATUS_OK;
}

static Status check_part_number(const json_t *metadata, int32_t part, Error *error) {
    int32_t number = 0;
    TRY(field_integer(metadata, "split.no", 0, MAX_PARTS - 1, &number, error));
    if (number != part) {
        return error_set(error, STATUS_INVALID, "split.no says that this is part %d, not %d%s",
                         number + 1, part + 1, part == 0 ? ": name the model's first part" : "");
    }
    return STATUS_OK;
}

static Status read_part(MappedFile file, int32_t part, json_t *metadata, Checkpoint *checkpoint,
                        Error *error) {
    GgufCursor cursor = {.file = file};
    uint64_t count = 0;
    TRY(gguf_take_metadata(&cursor, metadata, &count, error));
    TRY(check_part_number(metadata, part, error));
    AUTO_FREE Listing *listings = memory_allocate(count, sizeof *listings);
    return read_tensors(&cursor, metadata, listings, count, checkpoint, error);
}

static Status open_part(const char *path, int32_t part, json_t *metadata, Checkpoint *checkpoint,
                        Error *error) {
    MappedFile file;
    TRY(checkpoint_map(checkpoint, path, &file, error));
    return error_wrap(error, read_part(file, part, metadata, checkpoint, error), "%s", path);
}

static Status read_split(const char *path, const json_t *metadata, GgufSplit *split, Error *error) {
    int32_t count = 0;
    TRY(field_integer(metadata, "split.count", 0, MAX_PARTS, &count, error));
    if (count > 1 && (!gguf_split_read(path, split) || split->count != count)) {
        return error_set(error, STATUS_INVALID,
                         "split.count is %d, so the name must end in -00001-of-%05d.gguf", count,
                         count);
    }
    return STATUS_OK;
}

static Status read_whole(Checkpoint *checkpoint, Error *error) {
    int32_t promised = (int32_t)checkpoint->tensor_count;
    TRY(field_integer(checkpoint->metadata, "split.tensors.count", 0, INT32_MAX, &promised, error));
    if ((size_t)promised != checkpoint->tensor_count) {
        return error_set(error, STATUS_INVALID, "split.tensors.count is %d, but the parts hold %zu",
                         promised, checkpoint->tensor_count);
    }
    return checkpoint_sort(checkpoint, error);
}

Status gguf_open(const char *path, Checkpoint *checkpoint, Error *error) {
    checkpoint->metadata = json_object();
    TRY(open_part(path, 0, checkpoint->metadata, checkpoint, error));
    GgufSplit split = {0};
    TRY(error_wrap(error, read_split(path, checkpoint->metadata, &split, error), "%s", path));
    for (int32_t part = 1; part < split.count; part++) {
        char *part_path = gguf_split_name(split, part);
        json_t *metadata = json_object();
        Status status = open_part(part_path, part, metadata, checkpoint, error);
        json_decref(metadata);
        free(part_path);
        TRY(status);
    }
    return error_wrap(error, read_whole(checkpoint, error), "%s", path);
}

Status gguf_read_metadata(const char *path, json_t **metadata, Error *error) {
    Checkpoint holder = {.metadata = json_object()};
    GgufCursor cursor = {0};
    uint64_t tensor_count = 0;
    Status status = checkpoint_map(&holder, path, &cursor.file, error);
    if (status == STATUS_OK) {
        status = gguf_take_metadata(&cursor, holder.metadata, &tensor_count, error);
        status = checkpoint_confirm(&holder, error_wrap(error, status, "%s", path), error);
    }
    *metadata = status == STATUS_OK ? json_incref(holder.metadata) : NULL;
    checkpoint_close(&holder);
    return status;
}
