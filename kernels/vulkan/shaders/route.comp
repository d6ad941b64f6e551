// Chooses each row's experts, and weighs them. An expert's place is the count of those that outrank
// it.
//
// Grid: [row]
#version 460
#include "common.glsl"

ARGUMENTS(RouteArguments);

shared float scores[MOST_MEMBERS];
shared float ranks[MOST_MEMBERS];
shared float worths[32];
shared int chosen[MOST_CHOSEN];

void score(int row) {
    float best = -FLOAT_MAX;
    SHARED_OUT(i, a.experts) {
        scores[i] = product_at(a.logits, row, i);
        best = max(best, scores[i]);
    }
    best = workgroup_max(best);
    float total = 0;
    SHARED_OUT(i, a.experts) {
        total += exp(scores[i] - best);
    }
    total = workgroup_sum(total);
    SHARED_OUT(i, a.experts) {
        scores[i] = a.is_softmax != 0 ? exp(scores[i] - best) / total : sigmoid(scores[i]);
        float rank = scores[i] + (a.bias != 0 ? Floats(a.bias).at[i] : 0);
        ranks[i] = is_nan(rank) ? -FLOAT_MAX / 4 : max(rank, -FLOAT_MAX / 4);
    }
    barrier();
}

// The experts of the groups that are not chosen then rank below any other.
void choose_groups() {
    int size = a.experts / a.groups;
    SHARED_OUT(group, a.groups) {
        vec2 top = vec2(-FLOAT_MAX);
        for (int i = group * size; i < (group + 1) * size; i++) {
            top = ranks[i] > top.x ? vec2(ranks[i], top.x) : vec2(top.x, max(top.y, ranks[i]));
        }
        worths[group] = top.x + top.y;
    }
    barrier();
    SHARED_OUT(i, a.experts) {
        int own = i / size;
        int place = 0;
        for (int other = 0; other < a.groups; other++) {
            place += int(worths[other] > worths[own] || worths[other] == worths[own] && other < own);
        }
        ranks[i] = place < a.chosen_groups ? ranks[i] : -FLOAT_MAX;
    }
    barrier();
}

void main() {
    int row = GROUP.x;
    score(row);
    if (a.groups > 1) {
        choose_groups();
    }
    SHARED_OUT(own, a.experts) {
        int place = 0;
        for (int other = 0; other < a.experts; other++) {
            place += int(ranks[other] > ranks[own] || ranks[other] == ranks[own] && other < own);
        }
        if (place < a.chosen) {
            chosen[place] = own;
        }
    }
    barrier();
    Ints members = Ints(row_at(a.members, row, 4 * a.row_members));
    Floats weights = Floats(row_at(a.weights, row, 4 * (a.chosen + 1)));
    if (THREAD < a.chosen) {
        float total = a.epsilon;
        for (int i = 0; i < a.chosen; i++) {
            total += scores[chosen[i]];
        }
        int expert = chosen[THREAD];
        float scale = a.scale * (a.expert_scales != 0 ? Floats(a.expert_scales).at[expert] : 1);
        members.at[THREAD] = expert;
        weights.at[THREAD] = scale * scores[expert] / (a.renormalizes != 0 ? total : 1);
    } else if (THREAD == a.chosen) {
        weights.at[THREAD] = a.is_shared_gated != 0 ? sigmoid(product_at(a.logits, row, a.experts)) : 1;
        if (a.row_members > a.chosen) {
            members.at[THREAD] = a.experts;
        }
    }
}
