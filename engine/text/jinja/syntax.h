// A compiled template. Beside each kind of node stands the syntax that its fields come from.
#pragma once

#include "engine/text/jinja/operations.h"

typedef enum {
    EXPRESSION_LITERAL,   // value
    EXPRESSION_VARIABLE,  // value, which is its name
    EXPRESSION_LIST,      // [items]
    EXPRESSION_TUPLE,     // (items)
    EXPRESSION_DICT,      // {items}, which are keys and values in turn
    EXPRESSION_ATTRIBUTE, // left.value
    EXPRESSION_ITEM,      // left[right]
    EXPRESSION_SLICE,     // left[items], which are the start, the stop and the step
    EXPRESSION_CALL,      // left(items)
    EXPRESSION_METHOD,    // left.value(items)
    EXPRESSION_FILTER,    // left | builtin(items), or left is builtin(items)
    EXPRESSION_OPERATION, // left operation right
    EXPRESSION_NOT,       // not left
    EXPRESSION_AND,       // left and right
    EXPRESSION_OR,        // left or right
    EXPRESSION_CHOICE,    // left if condition else right
    EXPRESSION_BLOCK,     // The text that body writes, in a scope of its own.
} ExpressionKind;

typedef struct ExpressionNode ExpressionNode;
struct ExpressionNode {
    ExpressionKind kind;
    int line;
    Value value;
    Operator operation;
    const Builtin *builtin;
    const ExpressionNode *left;
    const ExpressionNode *right;
    const ExpressionNode *condition;
    const ExpressionNode *items;
    const Statement *body;
    Slice keyword;              // Of an argument or a parameter: keyword=this.
    const ExpressionNode *next; // Among its parent's items.
};

// A target is a variable, a tuple of targets, or a namespace's attribute.
typedef enum {
    STATEMENT_OUTPUT, // {{ value }}, and plain text
    STATEMENT_IF,     // {% if condition %} body {% else %} otherwise
    STATEMENT_FOR,    // {% for target in value if condition %} body {% else %} otherwise
    STATEMENT_SET,    // {% set target = value %}
    STATEMENT_MACRO,  // {% macro target(parameters) %}, where value is its block
    STATEMENT_BREAK,
    STATEMENT_CONTINUE,
} StatementKind;

struct Statement {
    StatementKind kind;
    int line;
    const ExpressionNode *target;
    const ExpressionNode *value;
    const ExpressionNode *condition;
    const ExpressionNode
        *parameters; // Each is a default, with the parameter's name as its keyword.
    const Statement *body;
    const Statement *otherwise;
    const Statement *next;
};

// Returns what `body` writes. A variable that it has not set is looked for in `request`, then in
// `defaults`, and then among the builtin functions.
String jinja_execute(Run *run, const Statement *body, const Dict *request, const Dict *defaults);
