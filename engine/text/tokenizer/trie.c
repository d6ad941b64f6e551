#include "engine/text/tokenizer/trie.h"

#include <stdlib.h>

#include "config/base/memory.h"

typedef struct {
    Slice spelling;
    int32_t id;
} SpeltToken;

// The sorted tokens that pass through a node.
typedef struct {
    int32_t first;
    int32_t end;
    uint32_t depth;
} TokenRun;

static int compare_tokens(const void *left, const void *right) {
    return slice_compare(((const SpeltToken *)left)->spelling,
                         ((const SpeltToken *)right)->spelling);
}

// Of two tokens with one spelling, the vocabulary finds only one.
static int32_t list_tokens(const Vocabulary *vocabulary, SpeltToken *tokens) {
    int32_t count = 0;
    for (int32_t id = 0; (size_t)id < vocabulary->spellings.count; id++) {
        Slice spelling = slice_list_get(&vocabulary->spellings, (size_t)id);
        if ((vocabulary->flags[id] & TOKEN_ONLY_ADDED) == 0 &&
            vocabulary_find(vocabulary, spelling) == id) {
            tokens[count++] = (SpeltToken){spelling, id};
        }
    }
    qsort(tokens, (size_t)count, sizeof *tokens, compare_tokens);
    return count;
}

// Each token adds the bytes that it does not share with the one before it.
static size_t count_nodes(const SpeltToken *tokens, int32_t count) {
    size_t nodes = 1;
    Slice last = {0};
    for (int32_t i = 0; i < count; last = tokens[i++].spelling) {
        size_t shared = 0;
        while (shared < last.length && last.data[shared] == tokens[i].spelling.data[shared]) {
            shared++;
        }
        nodes += tokens[i].spelling.length - shared;
    }
    return nodes;
}

Status trie_build(const Vocabulary *vocabulary, SpellingTrie *trie, Error *error) {
    TRY(vocabulary_check_lengths(vocabulary, error));
    AUTO_FREE SpeltToken *tokens = memory_allocate(vocabulary->spellings.count, sizeof *tokens);
    int32_t token_count = list_tokens(vocabulary, tokens);
    size_t node_count = count_nodes(tokens, token_count);
    trie->nodes = memory_allocate(node_count + 1, sizeof *trie->nodes);
    trie->labels = memory_allocate(node_count, sizeof *trie->labels);
    AUTO_FREE TokenRun *runs = memory_allocate(node_count, sizeof *runs);
    runs[TRIE_ROOT].end = token_count;
    int32_t made = 1;
    for (int32_t node = 0; node < made; node++) {
        TokenRun run = runs[node];
        bool ends_here = run.first < run.end && tokens[run.first].spelling.length == run.depth;
        trie->nodes[node] = (struct SpellingNode){made, ends_here ? tokens[run.first].id : -1};
        for (int32_t i = run.first + ends_here; i < run.end; i++) {
            uint8_t byte = (uint8_t)tokens[i].spelling.data[run.depth];
            if (made == trie->nodes[node].children || trie->labels[made - 1] != byte) {
                trie->labels[made] = byte;
                runs[made++] = (TokenRun){i, i, run.depth + 1};
            }
            runs[made - 1].end++;
        }
    }
    trie->nodes[made].children = made;
    return STATUS_OK;
}

void trie_free(SpellingTrie *trie) {
    free(trie->nodes);
    free(trie->labels);
}
