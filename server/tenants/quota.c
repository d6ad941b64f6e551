#include "server/tenants/quota.h"

#include <math.h>

#include "config/base/numbers.h"

enum {
    MINUTE = 60,
    DAY = 86400,
    HELD_RETRY_SECONDS = 1,
};

static double drained(double used, double per_minute, double seconds) {
    return isinf(per_minute) ? 0 : fmax(0, used - per_minute * seconds / MINUTE);
}

static void advance(Quota *quota, const TenantPolicy *policy, double now) {
    double seconds = fmax(0, now - quota->time); // The clock may have been set back.
    quota->recent_requests =
        drained(quota->recent_requests, policy->limits[LIMIT_REQUESTS_PER_MINUTE], seconds);
    quota->recent_tokens =
        drained(quota->recent_tokens, policy->limits[LIMIT_TOKENS_PER_MINUTE], seconds);
    if (floor(now / DAY) > floor(quota->time / DAY)) {
        quota->spent_today = 0;
    }
    quota->time = now;
}

static double until_midnight(double now) {
    return DAY - fmod(now, DAY);
}

static bool fits_minute(const TenantPolicy *policy, Limit limit, double used, double wanted,
                        QuotaRefusal *refusal) {
    double most = policy->limits[limit];
    if (wanted > most) {
        *refusal = (QuotaRefusal){limit, MINUTE, .hopeless = true};
    } else if (used + wanted > most) {
        *refusal = (QuotaRefusal){limit, (used + wanted - most) * MINUTE / most, false};
    }
    return used + wanted <= most;
}

static bool fits_day(const Quota *quota, const TenantPolicy *policy, int64_t wanted,
                     QuotaRefusal *refusal) {
    double room = policy->limits[LIMIT_TOKENS_PER_DAY] - (double)(quota->spent_today + wanted);
    if (room < 0) {
        *refusal =
            (QuotaRefusal){LIMIT_TOKENS_PER_DAY, until_midnight(quota->time), .hopeless = true};
    } else if (room < (double)quota->held) {
        // Running requests may yet leave room, by ending early.
        *refusal = (QuotaRefusal){LIMIT_TOKENS_PER_DAY, HELD_RETRY_SECONDS, false};
    }
    return room >= (double)quota->held;
}

bool quota_admit(Quota *quota, const TenantPolicy *policy, Demand demand, int32_t count, double now,
                 QuotaRefusal *refusal) {
    advance(quota, policy, now);
    double prompt = (double)demand.prompt_tokens;
    int64_t other_outputs = demand.most_output_tokens - demand.most_output_tokens / count;
    if (!fits_day(quota, policy, demand.prompt_tokens + other_outputs, refusal) ||
        !fits_minute(policy, LIMIT_TOKENS_PER_MINUTE, quota->recent_tokens, prompt, refusal) ||
        !fits_minute(policy, LIMIT_REQUESTS_PER_MINUTE, quota->recent_requests, 1, refusal)) {
        return false;
    }
    quota->recent_requests += 1;
    quota->recent_tokens += prompt;
    quota->held += demand.prompt_tokens + demand.most_output_tokens;
    return true;
}

void quota_settle(Quota *quota, const TenantPolicy *policy, Demand demand, int64_t used_tokens,
                  double now) {
    advance(quota, policy, now);
    quota->recent_tokens += (double)MAX(0, used_tokens - demand.prompt_tokens);
    quota->held -= demand.prompt_tokens + demand.most_output_tokens;
    quota->spent_today += used_tokens;
}

QuotaLevel quota_level(Quota *quota, const TenantPolicy *policy, Limit limit, double now) {
    advance(quota, policy, now);
    double most = policy->limits[limit];
    if (limit == LIMIT_TOKENS_PER_DAY) {
        double used = (double)(quota->spent_today + quota->held);
        return (QuotaLevel){fmax(0, most - used), until_midnight(now)};
    }
    double used = limit == LIMIT_TOKENS_PER_MINUTE ? quota->recent_tokens : quota->recent_requests;
    return (QuotaLevel){fmax(0, floor(most - used)), most > 0 ? used * MINUTE / most : MINUTE};
}
