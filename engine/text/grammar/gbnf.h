// Context-free grammars in GBNF, llama.cpp's notation.
#pragma once

#include "engine/text/grammar/scanner.h"
#include "engine/text/grammar/token_trie.h"

// The expression is that of the rule `root`.
Status gbnf_compile(Expressions *all, const TokenTrie *trie, Slice text, Expression *expression,
                    Error *error);

// gbnf_parser.c: reads the text into a syntax tree.

enum {
    GBNF_NONE = -1,
};

typedef enum {
    GBNF_TERMINAL,
    GBNF_REFERENCE,
    GBNF_SEQUENCE,
    GBNF_CHOICE, // Of sequences. A rule's body is one.
    GBNF_REPEAT,
} GbnfKind;

// A node comes after its children. Nodes and rules are named by their indices, or GBNF_NONE.
typedef struct {
    GbnfKind kind;
    int32_t rule; // In whose body it is.
    int32_t parent;
    int32_t last_child;
    int32_t earlier_sibling;
    Expression terminal;
    int32_t target;            // The rule that a reference names,
    int32_t earlier_reference; // and the reference to it before this one.
    int32_t least;             // Times that it repeats.
    int32_t most;
} GbnfNode;

typedef struct {
    Slice name; // In the text, where it is defined.
    int32_t body;
    int32_t last_reference;
} GbnfRule;

typedef struct {
    Slice text;
    GbnfNode *nodes;
    size_t node_count;
    size_t node_capacity;
    GbnfRule *rules; // Each has a body.
    size_t rule_count;
    size_t rule_capacity;
    int32_t root;
} GbnfTree;

// Whether or not this succeeds, the caller frees `tree`, which points into `text`.
Status gbnf_parse(Expressions *all, const TokenTrie *trie, Slice text, GbnfTree *tree,
                  Error *error);
void gbnf_tree_free(GbnfTree *tree);

// Fails with a message that begins with the rule's line and name.
Status gbnf_refuse_rule(const GbnfTree *tree, int32_t rule, const char *fault, Error *error);

// token_sets.c: terminals of one whole token: <think>, <[7]>, <[7,10-12]>, and each after a `!`.

typedef struct {
    Expressions *all;
    const TokenTrie *trie;
    // Masks, made when they are first needed.
    uint32_t *shown;   // The tokens that a reply can show.
    uint32_t *written; // `shown`, and the control tokens.
} TokenSets;

// A `!` means any other token that a reply can show, and so never one that ends it.
Status token_sets_parse(TokenSets *sets, Scanner *scanner, Expression *expression, Error *error);
void token_sets_free(TokenSets *sets);
