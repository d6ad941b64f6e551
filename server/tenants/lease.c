#include "server/tenants/lease.h"

void lease_count(Lease *lease, Amounts more) {
    for (Limit limit = 0; limit < LIMIT_QUOTA_COUNT; limit++) {
        lease->recent.of[limit] += more.of[limit];
        lease->assumed.of[limit] += lease->replicas * more.of[limit];
    }
}

void lease_admit(Lease *lease, Amounts demand) {
    lease_count(lease, demand);
    lease->excused = demand;
}

Limit lease_check_request(const Lease *lease, Amounts demand, Amounts used, Amounts most) {
    for (Limit limit = 0; lease->replicas > 1 && limit < LIMIT_QUOTA_COUNT; limit++) {
        double assumed = lease->assumed.of[limit];
        // Replies cannot take a budget into debt, so the end of its slice is kept for them.
        bool is_budget = limit == LIMIT_TOKENS_PER_DAY || limit == LIMIT_COST_PER_MONTH;
        double kept = is_budget && assumed > used.of[limit] ? (assumed - used.of[limit]) / 2 : 0;
        if (demand.of[limit] > 0 && (assumed + kept >= most.of[limit] ||
                                     used.of[limit] + lease->claimed.of[limit] >= most.of[limit])) {
            return limit;
        }
    }
    return LIMIT_COUNT;
}

Limit lease_check_output(const Lease *lease, Amounts more, Amounts used, Amounts most) {
    for (Limit limit = 0; lease->replicas > 1 && limit < LIMIT_QUOTA_COUNT; limit++) {
        double excused = lease->excused.of[limit];
        if (more.of[limit] > 0 &&
            (lease->assumed.of[limit] - lease->replicas * excused >= most.of[limit] ||
             used.of[limit] + lease->claimed.of[limit] - excused >= most.of[limit])) {
            return limit;
        }
    }
    return LIMIT_COUNT;
}

void lease_begin_period(Lease *lease, Limit limit, Amounts used) {
    lease->assumed.of[limit] = lease->replicas * used.of[limit];
    lease->claimed.of[limit] = 0;
}

void lease_renew(Lease *lease, Amounts used, Amounts others_left) {
    for (Limit limit = 0; limit < LIMIT_QUOTA_COUNT; limit++) {
        lease->claimed.of[limit] = others_left.of[limit] / lease->replicas;
        lease->assumed.of[limit] = used.of[limit] + (lease->replicas - 1) * lease->recent.of[limit];
    }
}
