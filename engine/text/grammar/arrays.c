// A schema's arrays.
#include <stdlib.h>

#include "config/base/numbers.h"
#include "engine/text/grammar/containers.h"
#include "engine/text/grammar/limits.h"
#include "engine/text/grammar/sets.h"
#include "engine/text/grammar/values.h"

enum {
    MAX_TALLIES = 64,
};

// Counts the items of some kind, as for `contains`. It is one digit of a stage's progress.
typedef struct {
    Constraint kind;
    int32_t first; // Index that counts.
    int32_t count; // That there must be, or with `is_limit` may be.
    bool is_limit;
    uint64_t unit; // Of its digit.
} ArrayTally;

typedef struct {
    SchemaCompiler *compiler;
    int32_t depth; // Of the items.
    int32_t least;
    int32_t most;
    ConstraintList slots; // What each item must meet. The last is for all the rest.
    ArrayTally tallies[MAX_TALLIES];
    int32_t tally_count;
    Source unique; // Its keyword is NULL if items may repeat.
    ContainerPlan plan;
} Array;

static Constraint slot_at(const Array *array, int32_t index) {
    return array->slots.items[MIN((size_t)index, array->slots.count - 1)];
}

// Adds to what the items from `first` on must meet, or only that one.
static void restrict_slots(Array *array, int32_t first, bool is_alone, Constraint added) {
    ConstraintList *slots = &array->slots;
    while (slots->count <= (size_t)first + is_alone) {
        expression_list_append(slots, slots->items[slots->count - 1]);
        array->compiler->all->work++;
    }
    for (size_t i = first; i < (is_alone ? (size_t)first + 1 : slots->count); i++) {
        slots->items[i] = constraint_and(array->compiler, slots->items[i], added);
    }
}

static void add_tally(Array *array, ConstraintClaim claim, bool is_denied) {
    uint64_t unit = 1;
    if (array->tally_count > 0) {
        ArrayTally last = array->tallies[array->tally_count - 1];
        unit = last.unit * ((uint64_t)last.count + 1);
    }
    int64_t count = (int64_t)claim.count + is_denied;
    if (count > GRAMMAR_MAX_COUNTED_ITEMS || unit > UINT64_MAX / (count + 1)) {
        compiler_refuse(array->compiler, claim.source, "asks for too many items to be counted");
        return;
    }
    restrict_slots(array, claim.index, false, CONSTRAINT_TRUE);
    array->tallies[array->tally_count++] =
        (ArrayTally){constraint_not(claim.inner), claim.index, (int32_t)count, !is_denied, unit};
}

static void read_clause(Array *array, Constraint clause) {
    SchemaCompiler *compiler = array->compiler;
    constraint_counts(compiler, clause, &array->least, &array->most);
    expression_list_append(&array->slots, CONSTRAINT_TRUE);
    FOR_EACH_CONJUNCT(part, compiler, clause) {
        ConstraintClaim claim = claim_of(compiler, part);
        bool is_denied = constraint_is_denial(part);
        if (claim.kind == CLAIM_ITEM) {
            restrict_slots(array, claim.index, true, claim.inner ^ is_denied);
            array->least = MAX(array->least, is_denied ? claim.index + 1 : 0);
        } else if (claim.kind == CLAIM_ITEMS && claim.count == 0 && !is_denied) {
            restrict_slots(array, claim.index, false, claim.inner);
        } else if (claim.kind == CLAIM_ITEMS) {
            add_tally(array, claim, is_denied);
        } else if (claim.kind == CLAIM_UNIQUE) {
            array->unique = claim.source;
        }
    }
}

static int32_t count_in(const ArrayTally *tally, uint64_t progress) {
    return (int32_t)(progress / tally->unit % ((uint64_t)tally->count + 1));
}

// Plans every way for an item to count in the tallies from `next` on. A way that counts in none is
// returned, and left to the caller.
static Constraint plan_item(Array *array, size_t from, int32_t next, Constraint item,
                            uint64_t progress, Expression before) {
    SchemaCompiler *compiler = array->compiler;
    ContainerStage stage = array->plan.stages[from];
    Expression texts = values_compile(compiler, item, array->depth);
    if (texts == EXPRESSION_NOTHING || compiler_has_stopped(compiler)) {
        return CONSTRAINT_FALSE;
    }
    if (next == array->tally_count) {
        if (progress != stage.progress) {
            plan_move(&array->plan, from, expression_then(compiler->all, before, texts), progress);
        }
        return item;
    }
    const ArrayTally *tally = &array->tallies[next];
    bool has_room = count_in(tally, progress) < tally->count;
    if (stage.layer < tally->first || (!has_room && !tally->is_limit)) {
        return plan_item(array, from, next + 1, item, progress, before);
    }
    Constraint unlike = constraint_and(compiler, item, constraint_not(tally->kind));
    if (has_room) {
        Constraint like = tally->is_limit ? item : constraint_and(compiler, item, tally->kind);
        plan_item(array, from, next + 1, like, progress + tally->unit, before);
    }
    bool always_counts = values_compile(compiler, unlike, array->depth) == EXPRESSION_NOTHING;
    return plan_item(array, from, next + 1, tally->is_limit || always_counts ? unlike : item,
                     progress, before);
}

// Items that leave the tallies as they are.
static Expression plain_items(Array *array, ContainerStage stage) {
    Constraint item = slot_at(array, stage.layer);
    for (int32_t i = 0; i < array->tally_count; i++) {
        const ArrayTally *tally = &array->tallies[i];
        if (tally->is_limit && stage.layer >= tally->first) {
            item = constraint_and(array->compiler, item, constraint_not(tally->kind));
        }
    }
    return values_compile(array->compiler, item, array->depth);
}

static void plan_stage(Array *array, size_t index) {
    Expressions *all = array->compiler->all;
    ContainerPlan *plan = &array->plan;
    ContainerStage stage = plan->stages[index];
    bool is_met = true;
    bool is_counting = false;
    for (int32_t i = 0; i < array->tally_count; i++) {
        const ArrayTally *tally = &array->tallies[i];
        bool has_room = count_in(tally, stage.progress) < tally->count;
        is_met &= tally->is_limit || !has_room;
        is_counting |= has_room;
    }
    int32_t least = array->least - stage.layer;
    int32_t most = array->most - (array->most != EXPRESSION_UNBOUNDED ? stage.layer : 0);
    Expression plain = most > 0 ? plain_items(array, stage) : EXPRESSION_NOTHING;
    int32_t past_tuple = stage.layer - ((int32_t)array->slots.count - 1);
    // Where the number of items no longer matters, plain ones need no stages of their own.
    bool is_loop = past_tuple >= 0 && least <= 0 && most == EXPRESSION_UNBOUNDED;
    bool is_last = most == 0 || (past_tuple >= 0 && !is_counting) ||
                   (past_tuple >= GRAMMAR_MAX_COUNTED_ITEMS && !is_loop);
    if (is_met) {
        plan->stages[index].ending = plan_repeat(plan, plain, least, is_last || is_loop ? most : 0);
    }
    if (!is_last) {
        Expression before =
            is_loop ? expression_any_number(all, expression_then(all, plain, plan->comma))
                    : EXPRESSION_EMPTY;
        Constraint uncounted =
            plan_item(array, index, 0, slot_at(array, stage.layer), stage.progress, before);
        if (!is_loop) {
            plan_move(plan, index, values_compile(array->compiler, uncounted, array->depth),
                      stage.progress);
        }
    }
}

// A set keeps no tallies, so the items that count in them come first.
static Ending plan_set(Array *array) {
    SchemaCompiler *compiler = array->compiler;
    int32_t taken = 0;
    for (int32_t i = 0; i < array->tally_count; i++) {
        ArrayTally tally = array->tallies[i];
        if (tally.is_limit) {
            restrict_slots(array, tally.first + tally.count, false, constraint_not(tally.kind));
        }
        for (taken = MAX(taken, tally.first); !tally.is_limit && tally.count-- > 0;) {
            restrict_slots(array, taken++, true, tally.kind);
            array->least = MAX(array->least, taken);
        }
    }
    for (size_t i = 0; i < array->slots.count; i++) {
        array->slots.items[i] =
            values_compile_json(compiler, array->slots.items[i], array->depth, true);
    }
    SetShape shape = {array->least, MIN(array->most, GRAMMAR_MAX_UNIQUE_ITEMS),
                      .gap = compiler->gap, .slot_count = (int32_t)array->slots.count};
    Ending ending = {sets_members(compiler->all, shape, array->slots.items, compiler->is_compared),
                     array->least == 0};
    compiler_check_work(compiler, array->unique);
    if (ending.members == EXPRESSION_NOTHING) {
        compiler->unenforced = array->unique;
    }
    return ending;
}

Expression arrays_compile(SchemaCompiler *compiler, Constraint clause, int32_t depth) {
    Array array = {.compiler = compiler, .depth = depth - 1, .plan = plan_begin(compiler, "[]", 0)};
    read_clause(&array, clause);
    if (array.unique.keyword != NULL && array.most > 1) {
        array.plan.stages[0].ending = plan_set(&array);
    } else if (array.least <= array.most) {
        for (size_t i = 0; i < array.plan.stage_count && !compiler_has_stopped(compiler); i++) {
            plan_stage(&array, i);
        }
    }
    free(array.slots.items);
    return plan_finish(&array.plan);
}
