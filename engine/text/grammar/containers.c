#include "engine/text/grammar/containers.h"

#include <stdlib.h>

#include "config/base/memory.h"
#include "config/base/numbers.h"

static size_t add_stage(ContainerPlan *plan, int32_t layer, uint64_t progress) {
    MEMORY_APPEND(plan->stages, plan->stage_count, plan->stage_capacity,
                  (ContainerStage){.layer = layer, .progress = progress});
    return plan->stage_count - 1;
}

ContainerPlan plan_begin(SchemaCompiler *compiler, const char *brackets, uint64_t progress) {
    ContainerPlan plan = {compiler, .opening = EXPRESSION_EMPTY, .comma = EXPRESSION_EMPTY,
                          .gap = EXPRESSION_EMPTY, .closing = EXPRESSION_EMPTY};
    if (!compiler_is_flat(compiler)) {
        Expressions *all = compiler->all;
        plan.gap = compiler->gap;
        plan.opening = expression_text(all, (Slice){brackets, 1});
        plan.comma = expression_then(all, expression_literal(all, ","), plan.gap);
        plan.closing = expression_text(all, (Slice){brackets + 1, 1});
    }
    add_stage(&plan, 0, progress);
    return plan;
}

void plan_move(ContainerPlan *plan, size_t from, Expression member, uint64_t progress) {
    if (member == EXPRESSION_NOTHING) {
        return;
    }
    int32_t layer = plan->stages[from].layer + 1;
    size_t to = plan->stage_count - 1;
    while (plan->stages[to].layer == layer && plan->stages[to].progress != progress) {
        to--;
    }
    plan->compiler->all->work += 1 + (int64_t)(plan->stage_count - to) / 16;
    to = plan->stages[to].layer == layer ? to : add_stage(plan, layer, progress);
    MEMORY_APPEND(plan->moves, plan->move_count, plan->move_capacity, (Move){from, to, member});
}

Ending plan_repeat(const ContainerPlan *plan, Expression member, int32_t least, int32_t most) {
    Expressions *all = plan->compiler->all;
    Ending ending = {.may_close = least <= 0 && most >= 0};
    if (most > 0 && member != EXPRESSION_NOTHING) {
        Expression others =
            expression_repeat(all, expression_then(all, plan->comma, member), MAX(least - 1, 0),
                              most - (most != EXPRESSION_UNBOUNDED));
        ending.members = EXPRESSION_SEQUENCE(all, member, others, plan->gap, plan->closing);
    }
    return ending;
}

Expression plan_finish(ContainerPlan *plan) {
    Expressions *all = plan->compiler->all;
    Expression close = expression_then(all, plan->gap, plan->closing);
    for (size_t i = plan->move_count; i-- > 0 && !compiler_has_stopped(plan->compiler);) {
        Move move = plan->moves[i];
        Ending *ending = &plan->stages[move.from].ending;
        Ending next = plan->stages[move.to].ending;
        if (move.member == EXPRESSION_EMPTY) {
            ending->may_close |= next.may_close;
        } else {
            Expression after = expression_or(all, expression_then(all, plan->comma, next.members),
                                             next.may_close ? close : EXPRESSION_NOTHING);
            next.members = expression_then(all, move.member, after);
        }
        ending->members = expression_or(all, next.members, ending->members);
    }
    Ending whole = plan->stages[0].ending;
    free(plan->stages);
    free(plan->moves);
    Expression none = whole.may_close ? plan->closing : EXPRESSION_NOTHING;
    return EXPRESSION_SEQUENCE(all, plan->opening, plan->gap,
                               expression_or(all, whole.members, none));
}
