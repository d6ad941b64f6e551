#include "config/base/random.h"

#include <string.h>
#include <sys/random.h>

#include "config/base/status.h"

void random_word(const char *alphabet, char *word, size_t size) {
    size_t length = size - 1;
    size_t choices = strlen(alphabet);
    INVARIANT(getrandom(word, length, 0) == (ssize_t)length);
    for (size_t i = 0; i < length; i++) {
        word[i] = alphabet[(unsigned char)word[i] % choices];
    }
    word[length] = '\0';
}
