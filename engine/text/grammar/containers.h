// What arrays and objects share. Either is planned as stages, one layer of them for each place in
// it, and then built from the closing bracket back.
#pragma once

#include "engine/text/grammar/constraints.h"

// The end of a container, from some member on.
typedef struct {
    Expression members; // At least one of them, and the closing bracket.
    bool may_close;     // With none.
} Ending;

typedef struct {
    int32_t layer;
    uint64_t progress; // What the planner needs to know of the members so far.
    Ending ending;     // The planner may set one, to which the stage's moves are added.
} ContainerStage;

typedef struct {
    size_t from;
    size_t to;
    Expression member; // EXPRESSION_EMPTY passes over the place.
} Move;

typedef struct {
    SchemaCompiler *compiler;
    Expression opening;
    Expression comma; // What stands between two members.
    Expression gap;   // Inside the brackets.
    Expression closing;
    ContainerStage *stages; // By layer. The planner visits them in order, as its moves add more.
    size_t stage_count;
    size_t stage_capacity;
    Move *moves;
    size_t move_count;
    size_t move_capacity;
} ContainerPlan;

ContainerPlan plan_begin(SchemaCompiler *compiler, const char *brackets, uint64_t progress);
// Leads to a stage in the next layer.
void plan_move(ContainerPlan *plan, size_t from, Expression member, uint64_t progress);
// From `least` to `most` alike.
Ending plan_repeat(const ContainerPlan *plan, Expression member, int32_t least, int32_t most);
// The whole container. Frees the plan.
Expression plan_finish(ContainerPlan *plan);

// arrays.c and objects.c

// `clause` is a conjunction of claims about arrays, and of their denials. `depth` counts the array.
Expression arrays_compile(SchemaCompiler *compiler, Constraint clause, int32_t depth);
// `clause` may still hold choices. `depth` counts the object.
Expression objects_compile(SchemaCompiler *compiler, Constraint clause, int32_t depth);
