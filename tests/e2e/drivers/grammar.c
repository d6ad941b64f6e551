// Tries texts on grammars, for the tests of structured output: `driver-grammar TOKENIZER_FOLDER`.
//
// Each line of input has a `rule` and `texts`. Each line of output has `error`, or says of each
// text whether the masks `allowed` it, in the tokenizer's own tokens. With `audit`, every mask on
// the way must also agree with trying each token of the vocabulary by itself. With `draws`, it
// gives that many `replies` of tokens drawn from the masks by `seed`, less those that grow too
// long.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "config/base/field.h"
#include "config/base/memory.h"
#include "engine/text/grammar/edges.h"
#include "engine/text/grammar/grammar.h"
#include "engine/text/grammar/sets.h"
#include "kernels/batch.h"

enum {
    LONGEST_REPLY = 1500, // Bytes.
};

typedef struct {
    const Tokenizer *tokenizer;
    TokenTrie *trie;
    uint32_t *mask;
    Grammar *grammar;
    unsigned seed;
    Expressions audit;      // The same rule, compiled apart.
    Expression audit_start; // Or EXPRESSION_NOTHING for no audit.
} Driver;

static Slice text_of(const Driver *driver, int32_t token) {
    return tokenizer_is_special(driver->tokenizer, token)
               ? (Slice){0}
               : tokenizer_token_bytes(driver->tokenizer, token, false);
}

static void audit_mask(Driver *driver, Expression state) {
    for (int32_t token = 0; token < tokenizer_size(driver->tokenizer); token++) {
        bool fits = edges_follow_token(&driver->audit, state, token, text_of(driver, token)) !=
                    EXPRESSION_NOTHING;
        INVARIANT(STEP_MASK_ALLOWS(driver->mask, token) == fits);
    }
}

static bool is_allowed(Driver *driver, const json_t *text) {
    TokenList tokens = {0};
    Error error;
    Slice bytes = field_slice(text);
    INVARIANT(tokenizer_encode(driver->tokenizer, bytes, false, &tokens, &error) == STATUS_OK);
    Matcher *matcher = matcher_create(driver->grammar);
    Expression state = driver->audit_start;
    Bytes reply = {0};
    bool fits = true;
    for (size_t i = 0; fits && i < tokens.count; i++) {
        matcher_mask(matcher, driver->mask);
        if (state != EXPRESSION_NOTHING) {
            audit_mask(driver, state);
            state = sets_follow_token(&driver->audit, state, tokens.ids[i],
                                      text_of(driver, tokens.ids[i]), &reply);
        }
        fits = STEP_MASK_ALLOWS(driver->mask, tokens.ids[i]);
        INVARIANT(!fits || matcher_advance(matcher, tokens.ids[i]));
    }
    MatchStatus status = matcher_status(matcher);
    matcher_free(matcher);
    bytes_free(&reply);
    token_list_free(&tokens);
    return fits && (status == MATCH_ENDED || status == MATCH_MAY_END);
}

// A quote or a bracket is drawn often, so that most replies end. -1 if the mask is empty.
static int32_t draw_token(Driver *driver) {
    bool is_closing = rand_r(&driver->seed) % 6 == 0;
    int32_t drawn[2] = {-1, -1};
    int32_t counts[2] = {0};
    for (int32_t token = 0; token < tokenizer_size(driver->tokenizer); token++) {
        if (STEP_MASK_ALLOWS(driver->mask, token)) {
            Slice text = text_of(driver, token);
            bool closes = is_closing && text.length > 0 && memchr("\"]}", text.data[0], 3) != NULL;
            drawn[closes] = rand_r(&driver->seed) % ++counts[closes] == 0 ? token : drawn[closes];
        }
    }
    return drawn[counts[true] > 0];
}

static void draw_reply(Driver *driver, json_t *replies) {
    Matcher *matcher = matcher_create(driver->grammar);
    Bytes text = {0};
    while (text.length < LONGEST_REPLY) {
        matcher_mask(matcher, driver->mask);
        MatchStatus status = matcher_status(matcher);
        if (status == MATCH_ENDED || (status == MATCH_MAY_END && rand_r(&driver->seed) % 3 == 0)) {
            json_array_append_new(replies, json_stringn(bytes_slice(&text).data, text.length));
            break;
        }
        int32_t token = draw_token(driver);
        INVARIANT(token >= 0 && matcher_advance(matcher, token));
        bytes_append(&text, text_of(driver, token).data, text_of(driver, token).length);
    }
    bytes_free(&text);
    matcher_free(matcher);
}

static json_t *answer(Driver *driver, const json_t *job) {
    const Rule *rule = json_object_get(job, "rule");
    const json_t *texts = json_object_get(job, "texts");
    Error error;
    if (grammar_compile(driver->trie, rule, &driver->grammar, &error) != STATUS_OK) {
        return json_pack("{ss}", "error", error.message);
    }
    expressions_init(&driver->audit, driver->trie->usable_bytes);
    driver->audit_start = EXPRESSION_NOTHING;
    if (json_is_true(json_object_get(job, "audit"))) {
        compile_rule(&driver->audit, driver->trie, rule, &driver->audit_start, &error);
    }
    json_t *verdicts = json_array();
    for (size_t i = 0; i < json_array_size(texts); i++) {
        json_array_append_new(verdicts, json_boolean(is_allowed(driver, json_array_get(texts, i))));
    }
    json_t *replies = json_array();
    driver->seed = (unsigned)json_integer_value(json_object_get(job, "seed"));
    for (json_int_t i = 0; i < json_integer_value(json_object_get(job, "draws")); i++) {
        draw_reply(driver, replies);
    }
    expressions_free(&driver->audit);
    grammar_release(driver->grammar);
    return json_pack("{soso}", "allowed", verdicts, "replies", replies);
}

int main(int count, char **arguments) {
    Tokenizer *tokenizer = NULL;
    Error error;
    INVARIANT(count == 2 && tokenizer_load(arguments[1], &tokenizer, &error) == STATUS_OK);
    Driver driver = {
        .tokenizer = tokenizer,
        .trie = token_trie_create(tokenizer, tokenizer_size(tokenizer), NULL, 0),
        .mask = memory_allocate(STEP_MASK_WORDS(tokenizer_size(tokenizer)), sizeof(uint32_t)),
    };
    char *line = NULL;
    for (size_t capacity = 0; getline(&line, &capacity, stdin) > 0;) {
        json_error_t fault;
        json_t *job = json_loads(line, JSON_ALLOW_NUL, &fault);
        json_t *result =
            job != NULL ? answer(&driver, job) : json_pack("{ss}", "error", fault.text);
        INVARIANT(result != NULL); // Messages are valid UTF-8.
        json_dumpf(result, stdout, JSON_ENSURE_ASCII);
        putchar('\n');
        fflush(stdout);
        json_decref(result);
        json_decref(job);
    }
    free(line);
    free(driver.mask);
    token_trie_free(driver.trie);
    tokenizer_free(tokenizer);
    return 0;
}
