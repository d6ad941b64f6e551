// XGrammar, which vLLM and SGLang use, reads the same notation but allows more: an underscore in a
// name, a line break anywhere, and further escapes. All of those are taken.
#include <ctype.h>
#include <jansson.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "engine/text/grammar/gbnf.h"
#include "engine/text/grammar/limits.h"
#include "engine/text/grammar/product.h"

enum {
    LONGEST_NAME_SHOWN = 100,
};

typedef struct {
    Scanner scanner;
    Expressions *all;
    TokenSets token_sets;
    GbnfTree *tree;
    json_t *names; // Of the rules, with their indices.
    int32_t rule;  // That is being read.
    int32_t depth;
    Error *error;
} GbnfParser;

// Errors.

static Status locate(const GbnfTree *tree, const char *place, int32_t rule, Status status,
                     Error *error) {
    int32_t line = 1;
    for (const char *byte = tree->text.data; byte < place; byte++) {
        line += *byte == '\n';
    }
    if (rule == GBNF_NONE) {
        return error_wrap(error, status, "line %d", line);
    }
    Slice name = tree->rules[rule].name;
    int shown = (int)MIN(name.length, (size_t)LONGEST_NAME_SHOWN);
    return error_wrap(error, status, "line %d, rule '%.*s'", line, shown, name.data);
}

Status gbnf_refuse_rule(const GbnfTree *tree, int32_t rule, const char *fault, Error *error) {
    return locate(tree, tree->rules[rule].name.data, rule,
                  error_set(error, STATUS_INVALID, "%s", fault), error);
}

static Status refuse(const GbnfParser *parser, const char *fault) {
    return error_set(parser->error, STATUS_INVALID, "%s", fault);
}

// The tree.

static int32_t add_node(GbnfParser *parser, GbnfKind kind, int32_t last_child) {
    GbnfTree *tree = parser->tree;
    int32_t node = (int32_t)tree->node_count++;
    tree->nodes = memory_grow(tree->nodes, &tree->node_capacity, node + 1, sizeof *tree->nodes);
    tree->nodes[node] = (GbnfNode){kind, parser->rule, .parent = GBNF_NONE,
                                   .last_child = last_child, .earlier_sibling = GBNF_NONE};
    for (; last_child != GBNF_NONE; last_child = tree->nodes[last_child].earlier_sibling) {
        tree->nodes[last_child].parent = node;
    }
    return node;
}

static GbnfNode *newest_node(const GbnfParser *parser) {
    return &parser->tree->nodes[parser->tree->node_count - 1];
}

// Makes the newest node the last of some siblings, and returns it.
static int32_t put_after(const GbnfParser *parser, int32_t sibling) {
    newest_node(parser)->earlier_sibling = sibling;
    return (int32_t)parser->tree->node_count - 1;
}

static int32_t find_rule(GbnfParser *parser, Slice name) {
    GbnfTree *tree = parser->tree;
    const json_t *known = json_object_getn(parser->names, name.data, name.length);
    if (known != NULL) {
        return (int32_t)json_integer_value(known);
    }
    int32_t rule = (int32_t)tree->rule_count;
    MEMORY_APPEND(tree->rules, tree->rule_count, tree->rule_capacity,
                  (GbnfRule){name, GBNF_NONE, GBNF_NONE});
    json_object_setn_new_nocheck(parser->names, name.data, name.length, json_integer(rule));
    return rule;
}

static void add_reference(GbnfParser *parser, Slice name) {
    int32_t target = find_rule(parser, name);
    int32_t node = add_node(parser, GBNF_REFERENCE, GBNF_NONE);
    newest_node(parser)->target = target;
    newest_node(parser)->earlier_reference = parser->tree->rules[target].last_reference;
    parser->tree->rules[target].last_reference = node;
}

// Words.

static void skip_space(Scanner *scanner) {
    for (bool is_comment = false; scanner->next < scanner->end; scanner->next++) {
        char byte = *scanner->next;
        is_comment = byte == '#' || (is_comment && byte != '\n' && byte != '\r');
        if (!is_comment && !isspace((uint8_t)byte)) {
            return;
        }
    }
}

static bool take_word(Scanner *scanner, const char *word) {
    Scanner ahead = *scanner;
    skip_space(&ahead);
    bool found = scanner_take(&ahead, word);
    *scanner = found ? ahead : *scanner;
    return found;
}

// It is empty if there is none.
static Slice take_name(Scanner *scanner) {
    const char *start = scanner->next;
    while (scanner->next < scanner->end &&
           (isalnum((uint8_t)*scanner->next) || *scanner->next == '-' || *scanner->next == '_')) {
        scanner->next++;
    }
    return (Slice){start, scanner->next - start};
}

// Terminals.

static Status parse_escape(GbnfParser *parser, int32_t *character) {
    static const char letters[] = "abefnrtv0";
    static const char meanings[] = "\a\b\033\f\n\r\t\v";
    Scanner *scanner = &parser->scanner;
    int32_t letter = scanner->next < scanner->end ? (uint8_t)*scanner->next++ : '\0';
    int32_t digits = letter == 'x' ? 2 : letter == 'u' ? 4 : letter == 'U' ? 8 : 0;
    const char *found = memchr(letters, letter, strlen(letters));
    if (digits > 0) {
        return scanner_take_number(scanner, 16, digits, character) == digits
                   ? STATUS_OK
                   : error_set(parser->error, STATUS_INVALID, "\\%c needs %d hexadecimal digits",
                               letter, digits);
    }
    *character = found != NULL ? meanings[found - letters] : letter;
    return found != NULL || ispunct(letter)
               ? STATUS_OK
               : error_set(parser->error, STATUS_INVALID, "\\%c is no escape",
                           isprint(letter) ? letter : ' ');
}

static Status parse_character(GbnfParser *parser, const char *opening, int32_t *character) {
    if (!scanner_take_character(&parser->scanner, character)) {
        parser->scanner.next = opening;
        return error_set(parser->error, STATUS_INVALID, "a '%c' is never closed", *opening);
    }
    return *character == '\\' ? parse_escape(parser, character) : STATUS_OK;
}

// After the opening quote.
static Status parse_string(GbnfParser *parser, Bytes *text) {
    const char *opening = parser->scanner.next - 1;
    while (!scanner_take(&parser->scanner, "\"")) {
        int32_t character = 0;
        TRY(parse_character(parser, opening, &character));
        if (!utf8proc_codepoint_valid(character)) {
            return refuse(parser, "an escape stands for no Unicode character");
        }
        uint8_t bytes[4];
        bytes_append(text, bytes, utf8proc_encode_char(character, bytes));
    }
    return STATUS_OK;
}

// After the opening bracket. As in llama.cpp, a range that is out of order holds nothing.
static Status parse_class(GbnfParser *parser, CharacterSet *set) {
    Scanner *scanner = &parser->scanner;
    const char *opening = scanner->next - 1;
    bool is_inverted = scanner_take(scanner, "^");
    while (!scanner_take(scanner, "]")) {
        int32_t low = 0;
        TRY(parse_character(parser, opening, &low));
        int32_t high = low;
        if (!scanner_peek(scanner, "-]") && scanner_take(scanner, "-")) {
            TRY(parse_character(parser, opening, &high));
        }
        if (low <= MIN(high, CHARACTER_LAST)) {
            characters_add(set, low, MIN(high, CHARACTER_LAST));
        }
    }
    if (is_inverted) {
        characters_invert(set);
    }
    return STATUS_OK;
}

static Status refuse_next(GbnfParser *parser) {
    const char *start = parser->scanner.next;
    int32_t character = 0;
    scanner_take_character(&parser->scanner, &character);
    return error_set(parser->error, STATUS_INVALID, "'%.*s' is out of place",
                     (int)(parser->scanner.next - start), start);
}

static Status parse_terminal(GbnfParser *parser) {
    Scanner *scanner = &parser->scanner;
    Expression terminal = EXPRESSION_NOTHING;
    if (scanner_take(scanner, "\"")) {
        AUTO_FREE Bytes text = {0};
        TRY(parse_string(parser, &text));
        terminal = expression_text(parser->all, bytes_slice(&text));
    } else if (scanner_take(scanner, "[")) {
        AUTO_FREE CharacterSet set = {0};
        TRY(parse_class(parser, &set));
        terminal = characters_spell(parser->all, &set, SPELLING_UTF8);
    } else if (scanner_take(scanner, ".")) {
        terminal = characters_spell_range(parser->all, 0, CHARACTER_LAST, SPELLING_UTF8);
    } else if (scanner_peek(scanner, "<") || scanner_peek(scanner, "!<")) {
        TRY(token_sets_parse(&parser->token_sets, scanner, &terminal, parser->error));
    } else {
        return refuse_next(parser);
    }
    add_node(parser, GBNF_TERMINAL, GBNF_NONE);
    newest_node(parser)->terminal = terminal;
    return error_wrap(parser->error, product_check_work(parser->all, parser->error), "the grammar");
}

// Structure. Each of these leaves what it read as the newest node.

static Status parse_choice(GbnfParser *parser);

// After the opening parenthesis.
static Status parse_group(GbnfParser *parser) {
    const char *opening = parser->scanner.next;
    if (++parser->depth > GRAMMAR_MAX_GBNF_NESTING) {
        return error_set(parser->error, STATUS_INVALID, "groups are over %d deep",
                         GRAMMAR_MAX_GBNF_NESTING);
    }
    TRY(parse_choice(parser));
    parser->depth--;
    if (!take_word(&parser->scanner, ")")) {
        parser->scanner.next = opening;
        return refuse(parser, "a '(' is never closed");
    }
    return STATUS_OK;
}

static bool take_count(Scanner *scanner, int32_t *count) {
    skip_space(scanner);
    return scanner_take_number(scanner, 10, INT32_MAX, count) > 0;
}

// After the opening brace.
static Status parse_counts(GbnfParser *parser, int32_t *least, int32_t *most) {
    Scanner *scanner = &parser->scanner;
    bool has_count = take_count(scanner, least);
    *most = *least;
    if (take_word(scanner, ",") && !take_count(scanner, most)) {
        *most = EXPRESSION_UNBOUNDED;
    }
    if (!has_count || !take_word(scanner, "}")) {
        return refuse(parser, "a count must be {m}, {m,} or {m,n}");
    }
    return *least <= *most ? STATUS_OK : refuse(parser, "a count is out of order");
}

static Status parse_quantifiers(GbnfParser *parser) {
    for (Scanner *scanner = &parser->scanner;;) {
        int32_t least = 0;
        int32_t most = EXPRESSION_UNBOUNDED;
        if (take_word(scanner, "{")) {
            TRY(parse_counts(parser, &least, &most));
        } else if (take_word(scanner, "+")) {
            least = 1;
        } else if (take_word(scanner, "?")) {
            most = 1;
        } else if (!take_word(scanner, "*")) {
            return STATUS_OK;
        }
        add_node(parser, GBNF_REPEAT, (int32_t)parser->tree->node_count - 1);
        newest_node(parser)->least = least;
        newest_node(parser)->most = most;
    }
}

static Status parse_item(GbnfParser *parser) {
    Slice name = take_name(&parser->scanner);
    if (name.length > 0) {
        add_reference(parser, name);
    } else {
        TRY(scanner_take(&parser->scanner, "(") ? parse_group(parser) : parse_terminal(parser));
    }
    return parse_quantifiers(parser);
}

static bool ends_sequence(Scanner ahead) {
    return ahead.next == ahead.end || scanner_peek(&ahead, "|") || scanner_peek(&ahead, ")") ||
           (take_name(&ahead).length > 0 && take_word(&ahead, "::="));
}

static Status parse_choice(GbnfParser *parser) {
    Scanner *scanner = &parser->scanner;
    int32_t sequence = GBNF_NONE;
    do {
        int32_t item = GBNF_NONE;
        for (skip_space(scanner); !ends_sequence(*scanner); skip_space(scanner)) {
            TRY(parse_item(parser));
            item = put_after(parser, item);
        }
        add_node(parser, GBNF_SEQUENCE, item);
        sequence = put_after(parser, sequence);
    } while (scanner_take(scanner, "|"));
    add_node(parser, GBNF_CHOICE, sequence);
    return STATUS_OK;
}

// As in llama.cpp, a rule's last definition holds.
static Status parse_rules(GbnfParser *parser) {
    Scanner *scanner = &parser->scanner;
    scanner_take(scanner, "\xEF\xBB\xBF");
    for (skip_space(scanner); scanner->next < scanner->end;) {
        if (scanner_peek(scanner, ")")) {
            return refuse_next(parser);
        }
        Slice name = take_name(scanner);
        if (name.length == 0 || !take_word(scanner, "::=")) {
            return refuse(parser, "a rule must begin with a name and '::='");
        }
        parser->rule = find_rule(parser, name);
        parser->tree->rules[parser->rule].name = name;
        TRY(parse_choice(parser));
        parser->tree->rules[parser->rule].body = (int32_t)parser->tree->node_count - 1;
    }
    return STATUS_OK;
}

static Status find_root(GbnfTree *tree, Error *error) {
    for (int32_t rule = 0; rule < (int32_t)tree->rule_count; rule++) {
        if (tree->rules[rule].body == GBNF_NONE) { // Its name is where it was first used.
            return gbnf_refuse_rule(tree, rule, "it is not defined", error);
        }
        tree->root = slice_equal(tree->rules[rule].name, slice_of("root")) ? rule : tree->root;
    }
    return tree->root != GBNF_NONE ? STATUS_OK
                                   : error_set(error, STATUS_INVALID, "has no rule named 'root'");
}

Status gbnf_parse(Expressions *all, const TokenTrie *trie, Slice text, GbnfTree *tree,
                  Error *error) {
    *tree = (GbnfTree){.text = text, .root = GBNF_NONE};
    GbnfParser parser = {
        .scanner = {text.data, text.data + text.length},
        .all = all,
        .token_sets = {.all = all, .trie = trie},
        .tree = tree,
        .names = json_object(),
        .rule = GBNF_NONE,
        .error = error,
    };
    Status status = parse_rules(&parser);
    json_decref(parser.names);
    token_sets_free(&parser.token_sets);
    TRY(locate(tree, parser.scanner.next, parser.rule, status, error));
    return find_root(tree, error);
}

void gbnf_tree_free(GbnfTree *tree) {
    free(tree->nodes);
    free(tree->rules);
}
