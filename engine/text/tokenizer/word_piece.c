#include "engine/text/tokenizer/word_piece.h"

Status word_piece_build(const WordPieceDescription *description, const Vocabulary *vocabulary,
                        WordPiece *model, Error *error) {
    model->vocabulary = vocabulary;
    model->settings = *description;
    TRY(trie_build(vocabulary, &model->trie, error));
    int32_t node = TRIE_ROOT;
    for (const char *byte = WORD_PIECE_PREFIX; *byte != '\0' && node != TRIE_NONE; byte++) {
        node = trie_step(&model->trie, node, *byte);
    }
    model->continuation = node;
    return STATUS_OK;
}

static bool is_too_long(const WordPiece *model, Slice word) {
    size_t most = (size_t)model->settings.longest_word;
    size_t characters = 0;
    for (size_t i = 0; word.length > most && i < word.length; i++) {
        characters += !byte_is_continuation(word.data[i]);
    }
    return characters > most;
}

// The longest token at `*offset`, which moves past it, or -1.
static int32_t take_longest(const WordPiece *model, Slice word, int barred, size_t *offset) {
    int32_t longest = -1;
    int32_t node = *offset == 0 ? TRIE_ROOT : model->continuation;
    for (size_t end = *offset; end < word.length && node != TRIE_NONE;) {
        node = trie_step(&model->trie, node, word.data[end++]);
        int32_t id = node != TRIE_NONE ? model->trie.nodes[node].id : -1;
        if (vocabulary_allows(model->vocabulary, id, barred)) {
            longest = id;
            *offset = end;
        }
    }
    return longest;
}

void word_piece_encode(const WordPiece *model, Slice word, int barred, TokenList *tokens) {
    size_t count_before = tokens->count;
    bool is_unknown = is_too_long(model, word);
    for (size_t offset = 0; offset < word.length && !is_unknown;) {
        int32_t id = take_longest(model, word, barred, &offset);
        token_list_append(tokens, id);
        is_unknown = id < 0;
    }
    if (is_unknown) {
        tokens->count = count_before;
        token_list_append(tokens, model->settings.unknown);
    }
}
