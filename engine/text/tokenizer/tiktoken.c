#include "engine/text/tokenizer/tiktoken.h"

#include <stdlib.h>
#include <string.h>

#include "config/base/base64.h"
#include "config/base/file.h"
#include "config/base/memory.h"
#include "engine/text/tokenizer/characters.h"
#include "engine/text/tokenizer/description.h"

static Status read_line(const char *line, json_t *vocabulary, Error *error) {
    size_t length = strcspn(line, " ");
    char *end = NULL;
    long long id = strtoll(line + length, &end, 10);
    AUTO_FREE Bytes bytes = {0};
    if (end == line + length || *end != '\0' || !base64_decode((Slice){line, length}, &bytes)) {
        return error_set(error, STATUS_INVALID, "must be base64, a space and a number");
    }
    AUTO_FREE Bytes spelling = {0};
    for (size_t i = 0; i < bytes.length; i++) {
        character_append(&spelling, character_of_byte((uint8_t)bytes.data[i]));
    }
    json_object_set_new(vocabulary, bytes_slice(&spelling).data, json_integer(id));
    return STATUS_OK;
}

Status tiktoken_read(const char *path, json_t *vocabulary, Error *error) {
    AUTO_FREE Bytes text = {0};
    TRY(file_read_text(path, TOKENIZER_MAX_FILE_BYTES, &text, error));
    char *rest = text.data;
    for (size_t number = 1; rest != NULL; number++) {
        char *line = strsep(&rest, "\n");
        line[strcspn(line, "\r")] = '\0';
        if (line[0] != '\0') {
            TRY(error_wrap(error, read_line(line, vocabulary, error), "%s: line %zu", path,
                           number));
        }
    }
    return STATUS_OK;
}
