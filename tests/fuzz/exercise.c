#include "tests/fuzz/exercise.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "config/base/memory.h"
#include "engine/image/encoder.h"
#include "engine/models/model.h"
#include "engine/models/registry.h"
#include "engine/text/grammar/grammar.h"

enum {
    MOST_TOKENS_LOOKED_UP = 2000,
    MOST_TOKENS_FOLLOWED = 48,
    SEED_HIDDEN = 16, // Of the seeds' text models, which an encoder must suit.
};

char *exercise_fixture(const char *name) {
    int length = (int)(program_invocation_short_name - program_invocation_name);
    return memory_format("%.*sfixtures/%s", length, program_invocation_name, name);
}

const Tokenizer *exercise_fixed_tokenizer(void) {
    static Tokenizer *tokenizer;
    if (tokenizer == NULL) {
        char *folder = exercise_fixture("");
        INVARIANT(tokenizer_load(folder, &tokenizer, &(Error){0}) == STATUS_OK);
        free(folder);
    }
    return tokenizer;
}

const Processor *exercise_fixed_processor(size_t choice) {
    static Processor processors[] = {
        {.filter = FILTER_LANCZOS,
         .patch = 4,
         .merge = 2,
         .tile = 16,
         .row_width = 1,
         .splits = true,
         .has_only_squares = true,
         .resizes_as_pillow = true,
         .longest_side = 40},
        {.filter = FILTER_BICUBIC,
         .patch = 4,
         .merge = 2,
         .tile = 24,
         .row_width = 1,
         .splits = true,
         .least_tiles = 1,
         .most_tiles = 6,
         .least_rows = 2,
         .most_rows = 6,
         .tolerance = 2,
         .adds_overview = true},
    };
    choice %= COUNT_OF(processors);
    const Family *family = NULL;
    INVARIANT(family_find(choice == 0 ? "smolvlm" : "lfm2_vl", &family, &(Error){0}) == STATUS_OK);
    processors[choice].plan = family->vision->defaults.processor.plan;
    processors[choice].spell = family->vision->defaults.processor.spell;
    processors[choice].token = family->vision->defaults.processor.token;
    return &processors[choice];
}

// So that ASan checks both ends.
static void touch(const volatile char *data, size_t length) {
    if (length > 0) {
        (void)data[0];
        (void)data[length - 1];
    }
}

void exercise_model(const char *path) {
    Model *model = NULL;
    Error error = {0};
    if (model_open(path, &model, &error) == STATUS_OK) {
        for (size_t i = 0; i < model->tensors.count; i++) {
            const HostTensor *used = &model->tensors.items[i].host;
            if (used->data != NULL) { // A coded matrix has none until it is loaded.
                touch(used->data, format_bytes(used->format, (size_t)used->rows * used->columns));
            }
        }
        for (size_t i = 0; i < model->checkpoint.tensor_count; i++) {
            touch(model->checkpoint.tensors[i].host.data, model->checkpoint.tensors[i].bytes);
        }
    } else {
        INVARIANT(error.message[0] != '\0');
    }
    model_free(model);
}

static void plan_images(const Processor *processor) {
    static const Size sizes[] = {{1, 1}, {400, 300}, {BITMAP_MAX_SIDE, 1}, {9000, BITMAP_MAX_SIDE}};
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        ImageTiling tiling;
        if (processor_plan(processor, sizes[i], &tiling, &(Error){0}) == STATUS_OK) {
            INVARIANT(size_area(tiling.scaled) > 0);
            INVARIANT(size_area(tiling.grid) > 0 ||
                      processor_tile_rows(processor, tiling.overview) > 0);
        }
    }
}

void exercise_encoder(const char *path, const char *mmproj) {
    static const Log quiet = {.level = LOG_LEVEL_ERROR};
    VisionReader reader = {path, mmproj, .hidden = SEED_HIDDEN, .families = FAMILIES};
    StoredEncoder stored = {0};
    if (stored_encoder_open(&reader, &quiet, &stored, &(Error){0}) == STATUS_OK &&
        stored.checkpoint.tensor_count > 0) {
        plan_images(&stored.description.processor);
    }
    checkpoint_close(&stored.checkpoint);
}

static void encode(const Tokenizer *tokenizer, Slice text) {
    TokenList tokens = {0};
    Error error;
    if (tokenizer_encode(tokenizer, text, true, &tokens, &error) != STATUS_OK) {
        INVARIANT(tokens.count == 0);
    }
    MarkedText marked = {0};
    size_t half = text.length / 2;
    marked_text_append(&marked, (Slice){text.data, half}, false);
    marked_text_append(&marked, (Slice){text.data + half, text.length - half}, true);
    tokenizer_encode_marked(tokenizer, &marked, &tokens, &error);
    AUTO(token_list_free) TokenList plain = {.context = 64};
    tokenizer_encode_unframed(tokenizer, &marked, &plain, &error);
    size_t untyped = tokenizer_frame_pair(tokenizer, &plain, &plain, &tokens);
    INVARIANT(untyped <= tokens.count);
    for (size_t i = 0; i < tokens.count; i++) {
        INVARIANT(tokens.ids[i] >= 0 && tokens.ids[i] < tokenizer_size(tokenizer));
    }
    marked_text_free(&marked);
    token_list_free(&tokens);
}

void exercise_tokenizer(const char *path, Slice text) {
    Tokenizer *tokenizer;
    if (tokenizer_load(path, &tokenizer, &(Error){0}) != STATUS_OK) {
        return;
    }
    encode(tokenizer, text);
    for (int32_t id = 0; id <= tokenizer_size(tokenizer) && id < MOST_TOKENS_LOOKED_UP; id++) {
        Slice bytes = tokenizer_token_bytes(tokenizer, id, id % 2 == 0);
        touch(bytes.data, bytes.length);
    }
    tokenizer_free(tokenizer);
}

static int32_t pick(const uint32_t *mask, int32_t size, unsigned *seed) {
    int32_t token = rand_r(seed) % size;
    for (int32_t tried = 1; (mask[token / 32] >> token % 32 & 1) == 0; tried++) {
        INVARIANT(tried < size);
        token = (token + 1) % size;
    }
    return token;
}

static bool follow(const TokenTrie *trie, Grammar *grammar, unsigned seed, Bytes *text) {
    Matcher *matcher = matcher_create(grammar);
    uint32_t *mask = memory_allocate(trie->mask_words, sizeof *mask);
    MatchStatus status = matcher_status(matcher);
    for (int i = 0; i < MOST_TOKENS_FOLLOWED && status < MATCH_ENDED; i++) {
        matcher_mask(matcher, mask);
        if ((status = matcher_status(matcher)) >= MATCH_ENDED) {
            break;
        }
        int32_t token = pick(mask, tokenizer_size(trie->tokenizer), &seed);
        INVARIANT(matcher_advance(matcher, token));
        Slice bytes = tokenizer_token_bytes(trie->tokenizer, token, false);
        bytes_append(text, bytes.data, bytes.length);
        status = matcher_status(matcher);
    }
    free(mask);
    matcher_free(matcher);
    return status == MATCH_MAY_END || status == MATCH_ENDED;
}

bool exercise_rule(Rule *rule, unsigned seed, Bytes *text) {
    static TokenTrie *trie;
    if (trie == NULL) {
        const Tokenizer *tokenizer = exercise_fixed_tokenizer();
        trie = token_trie_create(tokenizer, tokenizer_size(tokenizer), NULL, 0);
    }
    Grammar *grammar = NULL;
    bool matched = grammar_compile(trie, rule, &grammar, &(Error){0}) == STATUS_OK &&
                   follow(trie, grammar, seed, text);
    grammar_release(grammar);
    json_decref(rule);
    return matched;
}

void exercise_json(Slice text) {
    json_error_t cause;
    size_t flags = JSON_DECODE_ANY | JSON_ALLOW_NUL | JSON_DECODE_INT_AS_REAL;
    json_t *value = json_loadb(text.data, text.length, flags, &cause);
    if (value == NULL && json_error_code(&cause) != json_error_numeric_overflow &&
        json_error_code(&cause) != json_error_null_byte_in_key) {
        fprintf(stderr, "%s: %.*s\n", cause.text, (int)text.length, text.data);
        abort();
    }
    json_decref(value);
}
