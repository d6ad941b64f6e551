#include "config/base/words.h"

#include <string.h>

bool words_have(const char *words, Slice word) {
    for (size_t length = 0; *words != '\0'; words += length + (words[length] == ' ')) {
        length = strcspn(words, " ");
        if (slice_equal((Slice){words, length}, word)) {
            return true;
        }
    }
    return false;
}
