// Builds a tokenizer from its description, and takes text through the stages.
#include "engine/text/tokenizer/tokenizer.h"

#include <stdlib.h>
#include <string.h>

#include "config/base/memory.h"
#include "engine/load/gguf/gguf.h"
#include "engine/text/tokenizer/added_tokens.h"
#include "engine/text/tokenizer/bpe.h"
#include "engine/text/tokenizer/characters.h"
#include "engine/text/tokenizer/decoder.h"
#include "engine/text/tokenizer/marks.h"
#include "engine/text/tokenizer/normalizer.h"
#include "engine/text/tokenizer/pre_tokenizer.h"
#include "engine/text/tokenizer/unigram.h"
#include "engine/text/tokenizer/word_piece.h"

struct Tokenizer {
    Vocabulary vocabulary;
    AddedTokenSet added;
    Normalization normalization;
    AddedTokenSet normalized_added;
    AddedTokenSet markup; // Of both sets, by their plain spellings.
    PreTokenizer pre_tokenizer;
    SubwordModel model; // Which of the next three it has.
    Bpe *bpe;
    WordPiece word_piece;
    Unigram unigram;
    PairFrame pair;
    TokenList before;
    TokenList after;
    bool opens_chats;      // With `before`.
    SliceList texts;       // The bytes of each token.
    SliceList first_texts; // Each token's bytes at the start of a text; empty if as `texts`.
    NamedTokens named;
};

static Status copy_known_ids(const Vocabulary *vocabulary, const TokenList *from, TokenList *to,
                             Error *error) {
    for (size_t i = 0; i < from->count; i++) {
        if (!vocabulary_has(vocabulary, from->ids[i])) {
            return error_set(error, STATUS_INVALID, "post_processor: no token has id %d",
                             from->ids[i]);
        }
    }
    token_list_extend(to, from);
    return STATUS_OK;
}

static Status copy_frames(const TokenizerDescription *description, Tokenizer *tokenizer,
                          Error *error) {
    const Vocabulary *vocabulary = &tokenizer->vocabulary;
    tokenizer->pair = description->pair;
    for (size_t i = 0; i < description->pair.count; i++) {
        int32_t id = description->pair.items[i].id;
        if (id >= 0 && !vocabulary_has(vocabulary, id)) {
            tokenizer->pair.count = 0;
        }
    }
    TRY(copy_known_ids(vocabulary, &description->before, &tokenizer->before, error));
    return copy_known_ids(vocabulary, &description->after, &tokenizer->after, error);
}

static const char *copy_name(const char *name) {
    return name != NULL ? memory_format("%s", name) : NULL;
}

static void decode_tokens(const Decoder *decoder, Tokenizer *tokenizer) {
    size_t count = tokenizer->vocabulary.spellings.count;
    Slice *spellings = memory_allocate(count, sizeof *spellings);
    for (size_t id = 0; id < count; id++) {
        spellings[id] = slice_list_get(&tokenizer->vocabulary.spellings, id);
    }
    // These stand for the text that they matched, which may begin with a space.
    for (size_t i = 0; i < tokenizer->normalized_added.count; i++) {
        const AddedToken *token = &tokenizer->normalized_added.tokens[i];
        spellings[token->id] = token->spelling;
    }
    decoder_run(decoder, spellings, count, false, &tokenizer->texts);
    if (decoder->drops_first_space || decoder->drops_first_marks || decoder->word_pieces) {
        decoder_run(decoder, spellings, count, true, &tokenizer->first_texts);
    }
    free(spellings);
}

static Status find_markup(const TokenizerDescription *description, Tokenizer *tokenizer,
                          Error *error) {
    AUTO_FREE AddedToken *tokens = memory_allocate(description->added_count, sizeof *tokens);
    TokenizerDescription markup = {.added = tokens};
    for (size_t i = 0; i < description->added_count; i++) {
        const AddedToken *token = &description->added[i];
        if (added_token_is_markup(token)) {
            tokens[markup.added_count++] =
                (AddedToken){.spelling = token->spelling, .id = token->id};
            tokenizer->vocabulary.flags[token->id] |= TOKEN_MARKUP;
        }
    }
    return added_tokens_build(&markup, NULL, &tokenizer->markup, error);
}

static Status build_model(const TokenizerDescription *description, Tokenizer *tokenizer,
                          Error *error) {
    const Vocabulary *vocabulary = &tokenizer->vocabulary;
    tokenizer->model = description->model;
    switch (description->model) {
    case SUBWORDS_WORD_PIECE:
        return word_piece_build(&description->word_piece, vocabulary, &tokenizer->word_piece,
                                error);
    case SUBWORDS_UNIGRAM:
        return unigram_build(description, vocabulary, &tokenizer->unigram, error);
    default:
        return bpe_build(&description->bpe, vocabulary, &tokenizer->bpe, error);
    }
}

static Status build(const TokenizerDescription *description, void *context, Error *error) {
    Tokenizer *tokenizer = context;
    TRY(vocabulary_build(description, &tokenizer->vocabulary, error));
    TRY(added_tokens_build(description, NULL, &tokenizer->added, error));
    TRY(normalization_build(description, &tokenizer->normalization, error));
    TRY(added_tokens_build(description, &tokenizer->normalization, &tokenizer->normalized_added,
                           error));
    TRY(find_markup(description, tokenizer, error));
    TRY(pre_tokenizer_build(description, &tokenizer->pre_tokenizer, error));
    TRY(build_model(description, tokenizer, error));
    TRY(copy_frames(description, tokenizer, error));
    tokenizer->opens_chats = description->opens_chats;
    decode_tokens(&description->decoder, tokenizer);
    const NamedTokens *named = &description->named;
    tokenizer->named = (NamedTokens){copy_name(named->bos), copy_name(named->eos),
                                     copy_name(named->pad), copy_name(named->unknown)};
    return STATUS_OK;
}

Status tokenizer_load(const char *path, Tokenizer **tokenizer, Error *error) {
    Tokenizer *built = memory_allocate(1, sizeof *built);
    Status status = gguf_is_file(path) ? tokenizer_describe_gguf(path, build, built, error)
                                       : tokenizer_describe_folder(path, build, built, error);
    if (status != STATUS_OK) {
        tokenizer_free(built);
        return status;
    }
    *tokenizer = built;
    return STATUS_OK;
}

void tokenizer_free(Tokenizer *tokenizer) {
    if (tokenizer == NULL) {
        return;
    }
    vocabulary_free(&tokenizer->vocabulary);
    added_tokens_free(&tokenizer->added);
    added_tokens_free(&tokenizer->normalized_added);
    added_tokens_free(&tokenizer->markup);
    pre_tokenizer_free(&tokenizer->pre_tokenizer);
    normalization_free(&tokenizer->normalization);
    bpe_free(tokenizer->bpe);
    trie_free(&tokenizer->word_piece.trie);
    unigram_free(&tokenizer->unigram);
    token_list_free(&tokenizer->before);
    token_list_free(&tokenizer->after);
    slice_list_free(&tokenizer->texts);
    slice_list_free(&tokenizer->first_texts);
    free((char *)tokenizer->named.bos);
    free((char *)tokenizer->named.eos);
    free((char *)tokenizer->named.pad);
    free((char *)tokenizer->named.unknown);
    free(tokenizer);
}

int32_t tokenizer_size(const Tokenizer *tokenizer) {
    return (int32_t)tokenizer->vocabulary.spellings.count;
}

const NamedTokens *tokenizer_named_tokens(const Tokenizer *tokenizer) {
    return &tokenizer->named;
}

int32_t tokenizer_find(const Tokenizer *tokenizer, Slice spelling) {
    return vocabulary_find(&tokenizer->vocabulary, spelling);
}

Slice tokenizer_token_bytes(const Tokenizer *tokenizer, int32_t id, bool starts_text) {
    if (id < 0 || id >= tokenizer_size(tokenizer)) {
        return slice_of("");
    }
    bool differs = starts_text && tokenizer->first_texts.count > 0;
    return slice_list_get(differs ? &tokenizer->first_texts : &tokenizer->texts, (size_t)id);
}

bool tokenizer_is_special(const Tokenizer *tokenizer, int32_t id) {
    return vocabulary_has(&tokenizer->vocabulary, id) &&
           (tokenizer->vocabulary.flags[id] & TOKEN_SPECIAL) != 0;
}

// One call's result, and its room to work in.
typedef struct {
    const Tokenizer *tokenizer;
    TokenList *tokens;
    int32_t context;     // Or 0, if the text is too short to be worth checking against it.
    double least_tokens; // That the words so far must take.
    SliceList words;
    SliceList spare_words;
    int barred; // The flags of tokens that the words may not be spelt with.
    BpeWork bpe;
    UnigramLattice lattice;
} Encoding;

// Encodes a stretch of `text` that lies between added tokens, and is not empty.
typedef Status EncodeStage(Encoding *encoding, const MarkedText *text, ByteRange range,
                           bool starts_prompt, Error *error);

// Appends the tokens of `set` that are in `text`, and hands what lies between them to `next`.
static Status encode_around(Encoding *encoding, const AddedTokenSet *set, const MarkedText *text,
                            bool starts_prompt, EncodeStage *next, Error *error) {
    AddedTokenScan scan = {.set = set, .text = text};
    for (;;) {
        ByteRange plain;
        int32_t id = added_tokens_next(&scan, &plain);
        if (plain.start < plain.end) {
            TRY(next(encoding, text, plain, starts_prompt && plain.start == 0, error));
        }
        if (id < 0) {
            return STATUS_OK;
        }
        token_list_append(encoding->tokens, id);
    }
}

// WordPiece needs no bound, since it takes no memory and little time.
static double least_tokens(const Encoding *encoding, Slice words) {
    const Tokenizer *tokenizer = encoding->tokenizer;
    switch (tokenizer->model) {
    case SUBWORDS_WORD_PIECE:
        return 0;
    case SUBWORDS_UNIGRAM:
        return unigram_least_tokens(&tokenizer->unigram, words, encoding->barred);
    default:
        return bpe_least_tokens(tokenizer->bpe, words, &encoding->bpe);
    }
}

static void encode_word(Encoding *encoding, Slice word) {
    const Tokenizer *tokenizer = encoding->tokenizer;
    switch (tokenizer->model) {
    case SUBWORDS_WORD_PIECE:
        word_piece_encode(&tokenizer->word_piece, word, encoding->barred, encoding->tokens);
        break;
    case SUBWORDS_UNIGRAM:
        unigram_encode(&tokenizer->unigram, word, encoding->barred, &encoding->lattice,
                       encoding->tokens);
        break;
    case SUBWORDS_BPE:
        bpe_encode(tokenizer->bpe, word, &encoding->bpe, encoding->tokens);
        break;
    }
}

// The model takes most of the time and memory, so words that cannot fit are refused before it. By
// now all that normalizers shrink, added tokens strip and pre-tokenizers drop is gone.
static Status check_fit(Encoding *encoding, Error *error) {
    if (encoding->context == 0) {
        return STATUS_OK;
    }
    encoding->least_tokens += least_tokens(encoding, bytes_slice(&encoding->words.bytes));
    int64_t least = (int64_t)encoding->least_tokens; // Rounding down outweighs the sum's error.
    if (least > encoding->context) {
        return error_set(error, STATUS_TOO_LARGE,
                         "this model's maximum context length is %d tokens, but the request has at "
                         "least %lld in its prompt",
                         encoding->context, (long long)least);
    }
    return STATUS_OK;
}

static Status encode_words(Encoding *encoding, const MarkedText *text, ByteRange range,
                           bool starts_prompt, Error *error) {
    const Tokenizer *tokenizer = encoding->tokenizer;
    Slice plain = slice_between(bytes_slice(&text->bytes), range.start, range.end);
    TRY(pre_tokenizer_run(&tokenizer->pre_tokenizer, plain, starts_prompt, &encoding->words,
                          &encoding->spare_words, error));
    // The model could otherwise spell the control token that was passed over.
    encoding->bpe.barred = encoding->barred =
        TOKEN_ONLY_ADDED | (marks_touch(text, range) ? TOKEN_SPECIAL | TOKEN_MARKUP : 0);
    TRY(check_fit(encoding, error));
    for (size_t i = 0; i < encoding->words.count; i++) {
        encode_word(encoding, slice_list_get(&encoding->words, i));
    }
    return STATUS_OK;
}

static Status encode_normalized(Encoding *encoding, const MarkedText *text, ByteRange range,
                                bool starts_prompt, Error *error) {
    const Tokenizer *tokenizer = encoding->tokenizer;
    MarkedText normalized = {0};
    marks_copy(text, range, &normalized);
    normalization_run(&tokenizer->normalization, &normalized);
    Status status = encode_around(encoding, &tokenizer->normalized_added, &normalized,
                                  starts_prompt, encode_words, error);
    marked_text_free(&normalized);
    return status;
}

static Status check_text(Slice text, Error *error) {
    if (text.length > TOKENIZER_MAX_TEXT_BYTES) {
        return error_set(error, STATUS_TOO_LARGE, "the text is longer than %d bytes",
                         TOKENIZER_MAX_TEXT_BYTES);
    }
    for (size_t offset = 0, length = 0; offset < text.length; offset += length) {
        length = character_at(text, offset).length;
        if (length == 0) {
            return error_set(error, STATUS_INVALID, "the text is not UTF-8 at byte %zu", offset);
        }
    }
    return STATUS_OK;
}

static Status encode(const Tokenizer *tokenizer, const MarkedText *text, bool adds_before,
                     bool adds_after, TokenList *tokens, Error *error) {
    TRY(check_text(bytes_slice(&text->bytes), error));
    size_t count_before = tokens->count;
    if (adds_before) {
        token_list_extend(tokens, &tokenizer->before);
    }
    Encoding encoding = {.tokenizer = tokenizer, .tokens = tokens};
    encoding.context = text->bytes.length > (size_t)tokens->context ? tokens->context : 0;
    Status status =
        encode_around(&encoding, &tokenizer->added, text, true, encode_normalized, error);
    slice_list_free(&encoding.words);
    slice_list_free(&encoding.spare_words);
    bpe_work_free(&encoding.bpe);
    free(encoding.lattice.items);
    if (status != STATUS_OK) {
        tokens->count = count_before;
    } else if (adds_after) {
        token_list_extend(tokens, &tokenizer->after);
    }
    return status;
}

Status tokenizer_encode(const Tokenizer *tokenizer, Slice text, bool add_special_tokens,
                        TokenList *tokens, Error *error) {
    MarkedText trusted = {0};
    marked_text_append(&trusted, text, false);
    Status status =
        encode(tokenizer, &trusted, add_special_tokens, add_special_tokens, tokens, error);
    marked_text_free(&trusted);
    return status;
}

// Whether the template has not written the BOS that a chat is to begin with, even after space.
static bool lacks_bos(const Tokenizer *tokenizer, const MarkedText *text) {
    if (!tokenizer->opens_chats || tokenizer->before.count == 0) {
        return false;
    }
    Slice bos = slice_list_get(&tokenizer->vocabulary.spellings, (size_t)tokenizer->before.ids[0]);
    Slice chat = bytes_slice(&text->bytes);
    size_t start = strspn(chat.data, " \t\n");
    ByteRange range = {start, start + bos.length};
    return range.end > chat.length || marks_touch(text, range) ||
           !slice_equal(slice_between(chat, range.start, range.end), bos);
}

Status tokenizer_encode_marked(const Tokenizer *tokenizer, const MarkedText *text,
                               TokenList *tokens, Error *error) {
    return encode(tokenizer, text, lacks_bos(tokenizer, text), false, tokens, error);
}

Status tokenizer_encode_unframed(const Tokenizer *tokenizer, const MarkedText *text,
                                 TokenList *tokens, Error *error) {
    return encode(tokenizer, text, false, false, tokens, error);
}

FrameSizes tokenizer_frame_sizes(const Tokenizer *tokenizer) {
    return (FrameSizes){tokenizer->before.count, tokenizer->after.count,
                        tokenizer_has_pairs(tokenizer) ? tokenizer->pair.count - 2 : 0};
}

void tokenizer_frame(const Tokenizer *tokenizer, const TokenList *text, TokenList *tokens) {
    token_list_extend(tokens, &tokenizer->before);
    token_list_extend(tokens, text);
    token_list_extend(tokens, &tokenizer->after);
}

bool tokenizer_has_pairs(const Tokenizer *tokenizer) {
    return tokenizer->pair.count > 0;
}

size_t tokenizer_frame_pair(const Tokenizer *tokenizer, const TokenList *first,
                            const TokenList *second, TokenList *tokens) {
    size_t start = tokens->count;
    size_t untyped = 0;
    for (size_t i = 0; i < tokenizer->pair.count; i++) {
        PairItem item = tokenizer->pair.items[i];
        if (item.id >= 0) {
            token_list_append(tokens, item.id);
        } else {
            token_list_extend(tokens, item.id == PAIR_FIRST ? first : second);
        }
        untyped = item.type == 0 ? tokens->count - start : untyped;
    }
    return untyped;
}

void tokenizer_trust_markup(const Tokenizer *tokenizer, Slice text, Bytes *out) {
    MarkedText whole = {0};
    marked_text_append(&whole, text, false);
    AddedTokenScan scan = {.set = &tokenizer->markup, .text = &whole};
    for (int32_t id = 0; id >= 0;) {
        ByteRange plain;
        id = added_tokens_next(&scan, &plain);
        bytes_append(out, text.data + plain.start, plain.end - plain.start);
        if (id >= 0) {
            bytes_format(out, TRUSTED("%.*s"), (int)(scan.consumed - plain.end),
                         text.data + plain.end);
        }
    }
    marked_text_free(&whole);
}
