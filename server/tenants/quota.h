// One tenant's use of its limits by the minute and by the day. Times are seconds since 1970, and
// are passed in, as is the policy, which may change between calls.
//
// A minute's limit is a bucket that holds a minute's worth and refills evenly. A prompt is charged
// on admission and the output at the end, which may leave the bucket in debt.
//
// A day runs from midnight UTC. An admitted request holds its prompt and all the output that it may
// make, and the next is admitted only if its prompt fits beside what is spent and held. So however
// many run at once, they overrun the budget by less than the output of one. A list of prompts is
// held to the same: all its outputs but one must fit too.
#pragma once

#include "config/tenants.h"

// `(Quota){0}` has used nothing.
typedef struct {
    double time; // When the rest was last brought up to date.
    double recent_requests;
    double recent_tokens;
    int64_t spent_today;
    int64_t held;
} Quota;

typedef struct {
    int64_t prompt_tokens;
    int64_t most_output_tokens;
} Demand;

typedef struct {
    Limit limit;
    double retry_seconds;
    bool hopeless; // A client should not retry: the day's budget is spent, or it can never fit.
} QuotaRefusal;

// Charges the demand, which is that of `count` generations, or else describes the refusal and
// charges nothing.
bool quota_admit(Quota *quota, const TenantPolicy *policy, Demand demand, int32_t count, double now,
                 QuotaRefusal *refusal);
// Replaces an admitted demand with the tokens that it used.
void quota_settle(Quota *quota, const TenantPolicy *policy, Demand demand, int64_t used_tokens,
                  double now);

typedef struct {
    double remaining;
    double reset_seconds; // Until the whole limit is free again.
} QuotaLevel;

// `limit` is one of the three that a quota counts, and is set.
QuotaLevel quota_level(Quota *quota, const TenantPolicy *policy, Limit limit, double now);
