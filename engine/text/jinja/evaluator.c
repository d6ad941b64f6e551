// Walks the syntax tree.
#include "engine/text/jinja/builtins.h"
#include "engine/text/jinja/syntax.h"

typedef struct Variable Variable;
struct Variable {
    Slice name;
    Value value;
    Variable *next;
};

// The template, each turn of a loop, each block and each call of a macro has one.
typedef struct Scope Scope;
struct Scope {
    const Scope *outer; // Around it in the source.
    size_t serial;
    Variable *variables;
};

typedef struct {
    Run *run;
    const Dict *request;
    const Dict *defaults;
    size_t scope_count;
    Variable *spare; // From closed scopes, so that a loop's turns need no new memory.
} Evaluator;

typedef enum {
    FLOW_ONWARD,
    FLOW_BREAK,
    FLOW_CONTINUE
} Flow;

static Value evaluate(Evaluator *evaluator, const Scope *scope, const ExpressionNode *expression);
static Flow execute(Evaluator *evaluator, Scope *scope, const Statement *body, String *output);

static Scope open_scope(Evaluator *evaluator, const Scope *outer) {
    return (Scope){.outer = outer, .serial = evaluator->scope_count++};
}

static void close_scope(Evaluator *evaluator, Scope *scope) {
    while (scope->variables != NULL) {
        Variable *variable = scope->variables;
        scope->variables = variable->next;
        variable->next = evaluator->spare;
        evaluator->spare = variable;
    }
}

static Variable *find_variable(Run *run, const Scope *scope, Slice name) {
    Variable *variable = scope->variables;
    size_t passed = 0;
    for (; variable != NULL && !slice_equal(variable->name, name); variable = variable->next) {
        passed++;
    }
    jinja_spend_bytes(run, passed * name.length);
    return variable;
}

static void define(Evaluator *evaluator, Scope *scope, Slice name, Value value) {
    Variable *variable = find_variable(evaluator->run, scope, name);
    if (variable == NULL) {
        variable = evaluator->spare != NULL ? evaluator->spare
                                            : jinja_allocate(evaluator->run, 1, sizeof *variable);
        evaluator->spare = variable->next;
        *variable = (Variable){.name = name, .next = scope->variables};
        scope->variables = variable;
    }
    variable->value = value;
}

static Value look_up(Evaluator *evaluator, const Scope *scope, Value key) {
    Slice name = jinja_bytes(key.string);
    for (; scope != NULL; scope = scope->outer) {
        const Variable *variable = find_variable(evaluator->run, scope, name);
        if (variable != NULL) {
            return variable->value;
        }
    }
    const Value *given = jinja_dict_find(evaluator->run, evaluator->request, key);
    given = given != NULL ? given : jinja_dict_find(evaluator->run, evaluator->defaults, key);
    if (given != NULL) {
        return *given;
    }
    const Builtin *function = jinja_find_builtin(jinja_functions, name);
    return function != NULL ? (Value){.kind = VALUE_FUNCTION, .builtin = function}
                            : (Value){.kind = VALUE_UNDEFINED, .missing = name};
}

static void assign(Evaluator *evaluator, Scope *scope, const ExpressionNode *target, Value value) {
    Run *run = evaluator->run;
    if (target->kind == EXPRESSION_VARIABLE) {
        define(evaluator, scope, jinja_bytes(target->value.string), value);
    } else if (target->kind == EXPRESSION_ATTRIBUTE) {
        Value holder = evaluate(evaluator, scope, target->left);
        if (holder.kind != VALUE_NAMESPACE) {
            jinja_expected(run, "a namespace", holder);
        }
        jinja_dict_set(run, holder.dict, target->value, value);
    } else {
        List list = jinja_iterate(run, value);
        const ExpressionNode *part = target->items;
        size_t index = 0;
        for (; part != NULL && index < list.count; part = part->next) {
            assign(evaluator, scope, part, list.items[index++]);
        }
        if (part != NULL || index < list.count) {
            jinja_fail(run, "the names to unpack into do not match %zu values", list.count);
        }
    }
}

static Value call_macro(Evaluator *evaluator, const Scope *scope, Macro macro,
                        const BuiltinCall *call) {
    Slice name = jinja_bytes(macro.definition->target->value.string);
    while (scope != NULL && scope->serial != macro.scope) {
        scope = scope->outer;
    }
    if (scope == NULL) {
        jinja_fail(call->run, "the macro '%.*s' is called outside its scope", QUOTED(name));
    }
    Scope inner = open_scope(evaluator, scope);
    size_t position = 0;
    size_t used = 0;
    for (const ExpressionNode *parameter = macro.definition->parameters; parameter != NULL;
         parameter = parameter->next) {
        const Value *given = jinja_find_argument(call, position++, parameter->keyword);
        used += given != NULL;
        define(evaluator, &inner, parameter->keyword,
               given != NULL ? *given : evaluate(evaluator, &inner, parameter));
    }
    if (used < call->count) {
        jinja_fail(call->run, "the macro '%.*s' does not take these arguments", QUOTED(name));
    }
    Value text = evaluate(evaluator, &inner, macro.definition->value);
    close_scope(evaluator, &inner);
    return text;
}

// A call, a method, a filter or a test. Not inlined, so that only these pay for its stack.
__attribute__((noinline)) static Value evaluate_call(Evaluator *evaluator, const Scope *scope,
                                                     const ExpressionNode *expression, Value left) {
    Argument arguments[JINJA_ARGUMENT_LIMIT];
    BuiltinCall call = {evaluator->run, expression->builtin, left, arguments, 0};
    for (const ExpressionNode *item = expression->items; item != NULL; item = item->next) {
        arguments[call.count++] = (Argument){item->keyword, evaluate(evaluator, scope, item)};
    }
    call.run->line = expression->line;
    if (expression->kind == EXPRESSION_METHOD) {
        return jinja_call_method(&call, jinja_bytes(expression->value.string));
    }
    if (expression->kind == EXPRESSION_FILTER) {
        return call.builtin->function(&call);
    }
    if (left.kind == VALUE_MACRO) {
        return call_macro(evaluator, scope, left.macro, &call);
    }
    if (left.kind != VALUE_FUNCTION) {
        jinja_expected(call.run, "a macro or a function", left);
    }
    call.builtin = left.builtin;
    jinja_check_call(&call);
    return call.builtin->function(&call);
}

static Value evaluate_list(Evaluator *evaluator, const Scope *scope,
                           const ExpressionNode *expression) {
    List list = {.style = expression->kind == EXPRESSION_TUPLE ? LIST_TUPLE : LIST_PLAIN};
    for (const ExpressionNode *item = expression->items; item != NULL; item = item->next) {
        list.count++;
    }
    Value *items = jinja_allocate(evaluator->run, list.count, sizeof *items);
    list.items = items;
    for (const ExpressionNode *item = expression->items; item != NULL; item = item->next) {
        *items++ = evaluate(evaluator, scope, item);
    }
    return LIST(list);
}

static Value evaluate_dict(Evaluator *evaluator, const Scope *scope,
                           const ExpressionNode *expression) {
    Value result = jinja_dict_new(evaluator->run, VALUE_DICT, 0);
    for (const ExpressionNode *item = expression->items; item != NULL; item = item->next->next) {
        Value key = evaluate(evaluator, scope, item);
        jinja_dict_set(evaluator->run, result.dict, key, evaluate(evaluator, scope, item->next));
    }
    return result;
}

static Value evaluate_slice(Evaluator *evaluator, const Scope *scope, const ExpressionNode *bounds,
                            Value subject) {
    Value start = evaluate(evaluator, scope, bounds);
    Value stop = evaluate(evaluator, scope, bounds->next);
    Value step = evaluate(evaluator, scope, bounds->next->next);
    return jinja_slice(evaluator->run, subject, start, stop, step);
}

static String execute_block(Evaluator *evaluator, const Scope *outer, const Statement *body) {
    Scope scope = open_scope(evaluator, outer);
    String output = {0};
    execute(evaluator, &scope, body, &output);
    close_scope(evaluator, &scope);
    return output;
}

// The kinds of expression that begin with the value of their `left`.
static Value evaluate_after(Evaluator *evaluator, const Scope *scope,
                            const ExpressionNode *expression, Value left) {
    Run *run = evaluator->run;
    switch (expression->kind) {
    case EXPRESSION_ATTRIBUTE:
        return jinja_attribute(run, left, expression->value);
    case EXPRESSION_ITEM:
        return jinja_item(run, left, evaluate(evaluator, scope, expression->right));
    case EXPRESSION_SLICE:
        return evaluate_slice(evaluator, scope, expression->items, left);
    case EXPRESSION_OPERATION:
        return jinja_operate(run, expression->operation, left,
                             evaluate(evaluator, scope, expression->right));
    case EXPRESSION_NOT:
        return BOOLEAN(!jinja_truth(left));
    case EXPRESSION_AND:
        return jinja_truth(left) ? evaluate(evaluator, scope, expression->right) : left;
    case EXPRESSION_OR:
        return jinja_truth(left) ? left : evaluate(evaluator, scope, expression->right);
    default:
        return evaluate_call(evaluator, scope, expression, left);
    }
}

static bool holds(Evaluator *evaluator, const Scope *scope, const ExpressionNode *condition) {
    return jinja_truth(evaluate(evaluator, scope, condition));
}

static Value evaluate_kind(Evaluator *evaluator, const Scope *scope,
                           const ExpressionNode *expression) {
    switch (expression->kind) {
    case EXPRESSION_LITERAL:
        return expression->value;
    case EXPRESSION_VARIABLE:
        return look_up(evaluator, scope, expression->value);
    case EXPRESSION_LIST:
    case EXPRESSION_TUPLE:
        return evaluate_list(evaluator, scope, expression);
    case EXPRESSION_DICT:
        return evaluate_dict(evaluator, scope, expression);
    case EXPRESSION_CHOICE:
        return evaluate(evaluator, scope,
                        holds(evaluator, scope, expression->condition) ? expression->left
                                                                       : expression->right);
    case EXPRESSION_BLOCK:
        return STRING(execute_block(evaluator, scope, expression->body));
    default:
        return evaluate_after(evaluator, scope, expression,
                              evaluate(evaluator, scope, expression->left));
    }
}

static Value evaluate(Evaluator *evaluator, const Scope *scope, const ExpressionNode *expression) {
    Run *run = evaluator->run;
    int outer_line = run->line;
    run->line = expression->line;
    jinja_enter(run);
    Value value = evaluate_kind(evaluator, scope, expression);
    jinja_leave(run);
    run->line = outer_line;
    return value;
}

// What a loop visits. Its condition is applied first, so that `loop.last` is right.
static List items_of_loop(Evaluator *evaluator, const Scope *scope, const Statement *statement) {
    List all = jinja_iterate(evaluator->run, evaluate(evaluator, scope, statement->value));
    if (statement->condition == NULL) {
        return all;
    }
    List chosen = {0};
    Scope inner = open_scope(evaluator, scope);
    for (size_t index = 0; index < all.count; index++) {
        assign(evaluator, &inner, statement->target, all.items[index]);
        if (holds(evaluator, &inner, statement->condition)) {
            jinja_list_append(evaluator->run, &chosen, all.items[index]);
        }
    }
    close_scope(evaluator, &inner);
    return chosen;
}

static Flow execute_for(Evaluator *evaluator, const Scope *scope, const Statement *statement,
                        String *output) {
    Loop *loop = jinja_allocate(evaluator->run, 1, sizeof *loop);
    loop->items = items_of_loop(evaluator, scope, statement);
    Flow flow = FLOW_ONWARD;
    bool finished_a_turn = false;
    for (size_t index = 0; index < loop->items.count && flow != FLOW_BREAK; index++) {
        Scope turn = open_scope(evaluator, scope);
        loop->index = index;
        define(evaluator, &turn, slice_of("loop"), (Value){.kind = VALUE_LOOP, .loop = loop});
        assign(evaluator, &turn, statement->target, loop->items.items[index]);
        flow = execute(evaluator, &turn, statement->body, output);
        finished_a_turn = finished_a_turn || flow == FLOW_ONWARD;
        close_scope(evaluator, &turn);
    }
    // Jinja runs the `else` unless some turn reached the end of the body.
    Scope last = open_scope(evaluator, scope);
    flow = execute(evaluator, &last, finished_a_turn ? NULL : statement->otherwise, output);
    close_scope(evaluator, &last);
    return flow;
}

static Flow execute_one(Evaluator *evaluator, Scope *scope, const Statement *statement,
                        String *output) {
    Run *run = evaluator->run;
    switch (statement->kind) {
    case STATEMENT_OUTPUT:
        jinja_append(run, output, jinja_print(run, evaluate(evaluator, scope, statement->value)));
        break;
    case STATEMENT_IF:
        return execute(evaluator, scope,
                       holds(evaluator, scope, statement->condition) ? statement->body
                                                                     : statement->otherwise,
                       output);
    case STATEMENT_FOR:
        return execute_for(evaluator, scope, statement, output);
    case STATEMENT_SET:
        assign(evaluator, scope, statement->target, evaluate(evaluator, scope, statement->value));
        break;
    case STATEMENT_MACRO:
        assign(evaluator, scope, statement->target,
               (Value){.kind = VALUE_MACRO, .macro = {statement, scope->serial}});
        break;
    case STATEMENT_BREAK:
        return FLOW_BREAK;
    case STATEMENT_CONTINUE:
        return FLOW_CONTINUE;
    }
    return FLOW_ONWARD;
}

static Flow execute(Evaluator *evaluator, Scope *scope, const Statement *body, String *output) {
    Flow flow = FLOW_ONWARD;
    jinja_enter(evaluator->run);
    for (; body != NULL && flow == FLOW_ONWARD; body = body->next) {
        evaluator->run->line = body->line;
        flow = execute_one(evaluator, scope, body, output);
    }
    jinja_leave(evaluator->run);
    return flow;
}

String jinja_execute(Run *run, const Statement *body, const Dict *request, const Dict *defaults) {
    return execute_block(&(Evaluator){run, request, defaults, 0, NULL}, NULL, body);
}
