// A schema's objects.
#include <stdlib.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "engine/text/grammar/containers.h"
#include "engine/text/grammar/limits.h"
#include "engine/text/grammar/properties.h"
#include "engine/text/grammar/sets.h"
#include "engine/text/grammar/strings.h"
#include "engine/text/grammar/values.h"

// A stage's progress is a bit for each unmet goal, and above those the number of properties.
enum {
    MAX_GOALS = 48,
    MAX_COUNT = UINT16_MAX,
};

// What one property can do for the goals.
typedef struct {
    uint64_t met_by_absence;
    uint64_t met_later; // Those that a later property could still meet.
} Bearing;

typedef struct {
    SchemaCompiler *compiler;
    Properties properties;
    int32_t least;
    int32_t most;
    Constraint goals[MAX_GOALS];
    int32_t goal_count;
    Bearing *bearings;   // [property]
    Constraint *meeting; // [property][goal] The values that meet it.
    ContainerPlan plan;
} Object;

// The first choice that has no facts among its options or, with `is_any`, that is not a goal.
static Constraint find_choice(const SchemaCompiler *compiler, Constraint clause, bool is_any) {
    int32_t goal_count = 0;
    Constraint first = CONSTRAINT_NONE;
    FOR_EACH_CONJUNCT(part, compiler, clause) {
        bool has_fact = false;
        bool has_other = false;
        FOR_EACH_OPTION(option, compiler, goals_is_open(compiler, part) ? part : CONSTRAINT_FALSE) {
            *(goals_is_fact(compiler, option) ? &has_fact : &has_other) = true;
        }
        if (has_other && (is_any || !has_fact)) {
            return part;
        }
        goal_count += has_fact;
        first = first == CONSTRAINT_NONE && constraint_is_choice(compiler, part) ? part : first;
    }
    return is_any && goal_count > MAX_GOALS ? first : CONSTRAINT_NONE;
}

// Its facts stay together as a goal, unless they are all that it has.
static Expression take_each_option(Object *object, Constraint clause, Constraint choice) {
    SchemaCompiler *compiler = object->compiler;
    ConstraintList options = {0};
    ConstraintList facts = {0};
    FOR_EACH_OPTION(option, compiler, choice) {
        expression_list_append(goals_is_fact(compiler, option) ? &facts : &options, option);
    }
    if (options.count > 0) {
        expression_list_append(&options, constraint_any(compiler, &facts));
    } else {
        options = facts;
    }
    return values_of_options(compiler, clause, choice, &options, TYPE_OBJECT,
                             object->properties.depth + 1);
}

// A cheap look, which ends most combinations of branches early.
static bool may_exist(const Object *object) {
    for (size_t i = 0; i < object->properties.count; i++) {
        Property property = object->properties.items[i];
        if (property.is_required && values_are_scalar(object->compiler, property.value) &&
            properties_is_empty(&object->properties, property.value)) {
            return false;
        }
    }
    return object->least <= MIN(object->most, MAX_COUNT);
}

// Goals.

static void add_fact(Object *object, int32_t goal, Constraint fact, size_t place) {
    ConstraintClaim claim = claim_of(object->compiler, fact);
    Constraint *meeting = &object->meeting[place * object->goal_count + goal];
    if (claim.kind == CLAIM_REQUIRED && constraint_is_denial(fact)) {
        object->bearings[place].met_by_absence |= 1ull << goal;
    } else {
        Constraint values =
            claim.kind == CLAIM_REQUIRED ? CONSTRAINT_TRUE : constraint_not(claim.inner);
        *meeting = constraint_or(object->compiler, *meeting, values);
    }
    for (; place > 0 && !(object->bearings[place - 1].met_later >> goal & 1); place--) {
        object->bearings[place - 1].met_later |= 1ull << goal;
    }
}

// Settling has put every name that a goal mentions among the properties.
static void read_goals(Object *object, Constraint clause) {
    SchemaCompiler *compiler = object->compiler;
    Properties *properties = &object->properties;
    FOR_EACH_CONJUNCT(part, compiler, clause) {
        if (goals_is_open(compiler, part) && object->goal_count == MAX_GOALS) {
            compiler_refuse(compiler, claim_of(compiler, part).source,
                            "overlaps too many other branches");
        } else if (goals_is_open(compiler, part)) {
            object->goals[object->goal_count++] = part;
        }
    }
    size_t count = properties->count;
    object->bearings = memory_allocate(count, sizeof(Bearing));
    object->meeting = memory_allocate(count * object->goal_count, sizeof(Constraint));
    compiler->all->work += (int64_t)count * object->goal_count;
    for (size_t i = 0; i < count * object->goal_count; i++) {
        object->meeting[i] = CONSTRAINT_FALSE;
    }
    for (int32_t goal = 0; goal < object->goal_count && !compiler_has_stopped(compiler); goal++) {
        FOR_EACH_OPTION(fact, compiler, object->goals[goal]) {
            ConstraintClaim claim = claim_of(compiler, fact);
            if (claim.kind != CLAIM_MEMBERS) {
                add_fact(object, goal, fact,
                         properties_find(properties, claim.value) - properties->items);
                continue;
            }
            for (size_t i = 0; i < count && !compiler_has_stopped(compiler); i++) {
                Property property = properties->items[i];
                if ((property.is_listed || property.is_required) &&
                    properties_name_meets(compiler, property.name, claim.names)) {
                    add_fact(object, goal, fact, i);
                }
                object->bearings[i].met_later |= 1ull << goal; // By a property with another name.
            }
        }
    }
}

// The named properties.

static uint64_t unmet_in(uint64_t progress) {
    return progress & ((1ull << MAX_GOALS) - 1);
}

static void add_move(Object *object, size_t from, Expression member, uint64_t unmet) {
    ContainerStage stage = object->plan.stages[from];
    int64_t count = (int64_t)(stage.progress >> MAX_GOALS) + (member != EXPRESSION_EMPTY);
    if (count <= object->most && (unmet & ~object->bearings[stage.layer].met_later) == 0) {
        count = object->most < EXPRESSION_UNBOUNDED ? count : MIN(count, object->least);
        plan_move(&object->plan, from, member, (uint64_t)count << MAX_GOALS | unmet);
    }
}

// Plans every way for a property's value to meet the goals from `goal` on.
static void plan_values(Object *object, size_t from, int32_t goal, Constraint value,
                        uint64_t unmet) {
    SchemaCompiler *compiler = object->compiler;
    ContainerStage stage = object->plan.stages[from];
    for (; goal < object->goal_count && !compiler_has_stopped(compiler); goal++) {
        Constraint meeting = object->meeting[stage.layer * object->goal_count + goal];
        if (!(unmet >> goal & 1) || meeting == CONSTRAINT_FALSE) {
            continue;
        }
        Constraint met = constraint_and(compiler, value, meeting);
        if (properties_is_empty(&object->properties,
                                constraint_and(compiler, value, constraint_not(meeting)))) {
            value = met;
            unmet &= ~(1ull << goal);
        } else if (!properties_is_empty(&object->properties, met)) {
            plan_values(object, from, goal + 1, met, unmet & ~(1ull << goal));
        }
    }
    Property property = object->properties.items[stage.layer];
    if (property.is_listed || property.is_required || unmet != unmet_in(stage.progress)) {
        add_move(
            object, from,
            properties_member(&object->properties, strings_name(compiler, property.name), value),
            unmet);
    }
}

// The other properties.

// One property that meets all the `unmet` goals.
static Expression compile_witness(Object *object, uint64_t unmet, Constraint names,
                                  Constraint value) {
    SchemaCompiler *compiler = object->compiler;
    if (unmet == 0 || !properties_have_others(&object->properties) ||
        compiler_has_stopped(compiler)) {
        return properties_other(&object->properties, names, value);
    }
    Expression result = EXPRESSION_NOTHING;
    FOR_EACH_OPTION(fact, compiler, object->goals[__builtin_ctzll(unmet)]) {
        ConstraintClaim claim = claim_of(compiler, fact);
        if (claim.kind == CLAIM_MEMBERS) {
            Expression member = compile_witness(
                object, unmet & (unmet - 1), constraint_and(compiler, names, claim.names),
                constraint_and(compiler, value, constraint_not(claim.inner)));
            result = expression_or(compiler->all, member, result);
        }
    }
    return result;
}

// A name that came twice would be read as one property. Where that matters, names are a set.
static Ending plan_others(Object *object, uint64_t progress) {
    SchemaCompiler *compiler = object->compiler;
    int32_t count = (int32_t)(progress >> MAX_GOALS);
    uint64_t unmet = unmet_in(progress);
    int32_t least = MAX(object->least - count, unmet != 0);
    int32_t most = MIN(object->most - count, GRAMMAR_MAX_OTHER_PROPERTIES);
    Expression slots[] = {compile_witness(object, unmet, CONSTRAINT_TRUE, CONSTRAINT_TRUE),
                          properties_other(&object->properties, CONSTRAINT_TRUE, CONSTRAINT_TRUE)};
    if (slots[0] == EXPRESSION_NOTHING && (unmet & (unmet - 1)) != 0) {
        compiler->unenforced = claim_of(compiler, object->goals[__builtin_ctzll(unmet)]).source;
    }
    if (slots[0] == EXPRESSION_NOTHING || (least <= 1 && unmet == 0 && !compiler->is_compared)) {
        return plan_repeat(&object->plan, slots[0], least, most);
    }
    if (compiler->quoting != NULL) {
        compiler_refuse(compiler, compiler->source, "needs a set of names, which must be in JSON");
    }
    SetShape shape = {least, most, .is_object = true, .gap = compiler->gap,
                      .slot_count = slots[0] == slots[1] ? 1 : 2};
    return (Ending){sets_members(compiler->all, shape, slots, compiler->is_compared), least <= 0};
}

static Expression plan_object(Object *object, Constraint clause) {
    SchemaCompiler *compiler = object->compiler;
    read_goals(object, clause);
    size_t count = object->properties.count;
    int64_t fullest =
        (int64_t)count +
        (properties_have_others(&object->properties) ? GRAMMAR_MAX_OTHER_PROPERTIES : 0);
    object->most = object->most >= fullest ? EXPRESSION_UNBOUNDED : MIN(object->most, MAX_COUNT);
    ContainerPlan *plan = &object->plan;
    *plan = plan_begin(compiler, "{}", (1ull << object->goal_count) - 1);
    for (size_t i = 0; i < plan->stage_count && !compiler_has_stopped(compiler); i++) {
        ContainerStage stage = plan->stages[i];
        if ((size_t)stage.layer == count) {
            plan->stages[i].ending = plan_others(object, stage.progress);
            continue;
        }
        Property property = object->properties.items[stage.layer];
        uint64_t unmet = unmet_in(stage.progress);
        plan_values(object, i, 0, property.value, unmet);
        if (!property.is_required) {
            add_move(object, i, EXPRESSION_EMPTY,
                     unmet & ~object->bearings[stage.layer].met_by_absence);
        }
    }
    free(object->bearings);
    free(object->meeting);
    return plan_finish(plan);
}

// Any order.

// With no goals, and no count that other properties could be needed for.
static Expression compile_unordered(Object *object) {
    SchemaCompiler *compiler = object->compiler;
    AUTO_FREE ExpressionList members = {0};
    SetShape shape = {object->least, object->most, .is_object = true, .gap = compiler->gap};
    bool may_exist = true;
    for (int is_required = 1; is_required >= 0; is_required--) {
        for (size_t i = 0; i < object->properties.count; i++) {
            Property property = object->properties.items[i];
            if (property.is_required == is_required && (is_required || property.is_listed)) {
                Expression member = properties_member(
                    &object->properties, strings_name(compiler, property.name), property.value);
                if (member != EXPRESSION_NOTHING) {
                    expression_list_append(&members, member);
                }
                may_exist &= member != EXPRESSION_NOTHING || !is_required;
                shape.required += is_required;
            }
        }
    }
    Expression other = properties_other(&object->properties, CONSTRAINT_TRUE, CONSTRAINT_TRUE);
    shape.most =
        MIN(shape.most, (int32_t)members.count +
                            (other != EXPRESSION_NOTHING ? GRAMMAR_MAX_OTHER_PROPERTIES : 0));
    expression_list_append(&members, other);
    shape.slot_count = (int32_t)members.count;
    may_exist &= shape.most >= MAX(shape.least, shape.required);
    ContainerPlan plan = plan_begin(compiler, "{}", 0);
    if (may_exist) {
        plan.stages[0].ending = (Ending){unordered_members(compiler->all, shape, members.items),
                                         shape.least == 0 && shape.required == 0};
    }
    return plan_finish(&plan);
}

// Only a plan, which is in order, can keep track of many goals, or of a set's members. Otherwise
// this gives the first goal, which is to be multiplied out, or CONSTRAINT_TRUE if there is none.
static Constraint next_for_any_order(Object *object, Constraint clause) {
    SchemaCompiler *compiler = object->compiler;
    size_t count = object->properties.count;
    if (!compiler->has_any_order || compiler->is_compared || compiler_is_flat(compiler) ||
        count == 0 || count > GRAMMAR_MAX_UNORDERED_PROPERTIES ||
        (properties_have_others(&object->properties) && object->least > 1)) {
        return CONSTRAINT_NONE;
    }
    Constraint first = CONSTRAINT_TRUE;
    size_t combinations = 1;
    FOR_EACH_CONJUNCT(goal, compiler, clause) {
        if (!goals_is_open(compiler, goal)) {
            continue;
        }
        AUTO_FREE ConstraintList ways = goals_ways(&object->properties, goal);
        combinations *= MAX(ways.count, 1);
        FOR_EACH_OPTION(fact, compiler, goal) {
            if (combinations > GRAMMAR_MAX_UNORDERED_CASES ||
                (properties_have_others(&object->properties) &&
                 claim_of(compiler, fact).kind == CLAIM_MEMBERS)) {
                return CONSTRAINT_NONE;
            }
        }
        first = first == CONSTRAINT_TRUE ? goal : first;
    }
    return first;
}

static Expression compile_settled(Object *object, Constraint clause) {
    properties_close(&object->properties);
    Constraint goal = next_for_any_order(object, clause);
    if (goal == CONSTRAINT_NONE) {
        return plan_object(object, clause);
    }
    if (goal == CONSTRAINT_TRUE) {
        return compile_unordered(object);
    }
    ConstraintList ways = goals_ways(&object->properties, goal);
    return values_of_options(object->compiler, clause, goal, &ways, TYPE_OBJECT,
                             object->properties.depth + 1);
}

// Choices with no facts go first, since their branches may list more properties.
static Expression compile_object(Object *object, Constraint clause) {
    SchemaCompiler *compiler = object->compiler;
    if (!may_exist(object)) {
        return EXPRESSION_NOTHING;
    }
    Constraint choice = find_choice(compiler, clause, false);
    if (choice == CONSTRAINT_NONE) {
        Constraint settled = goals_settle(&object->properties, clause);
        if (settled != clause) {
            return values_of_type(compiler, settled, TYPE_OBJECT, object->properties.depth + 1);
        }
        choice = find_choice(compiler, clause, true);
    }
    return choice != CONSTRAINT_NONE ? take_each_option(object, clause, choice)
                                     : compile_settled(object, clause);
}

Expression objects_compile(SchemaCompiler *compiler, Constraint clause, int32_t depth) {
    Object object = {compiler, .properties = properties_read(compiler, clause, depth - 1)};
    constraint_counts(compiler, clause, &object.least, &object.most);
    Expression result = compile_object(&object, clause);
    FOR_EACH_CONJUNCT(part, compiler, result == EXPRESSION_NOTHING ? clause : CONSTRAINT_TRUE) {
        if (claim_of(compiler, part).kind == CLAIM_AT_LEAST) { // It may need an unlisted property.
            compiler->unenforced = claim_of(compiler, part).source;
        }
    }
    properties_free(&object.properties);
    return result;
}
