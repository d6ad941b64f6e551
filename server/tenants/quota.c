#include "server/tenants/quota.h"

#include <math.h>

#include "config/base/calendar.h"
#include "config/base/clock.h"
#include "config/base/date.h"

enum {
    MINUTE = 60,
    DAY = DATE_DAY_SECONDS,
};

static const double most_with_debt = 1.5; // Of tokens_per_minute.

Moment quota_now(void) {
    return (Moment){clock_seconds(), calendar_seconds()};
}

int64_t quota_day(Moment moment) {
    return (int64_t)(moment.calendar / DAY);
}

void quota_add_to_day(DayTotal *total, DayTotal more) {
    if (more.day > total->day) {
        bool is_same_month = date_month_start(more.day, 0) <= total->day;
        *total = (DayTotal){more.day, .cost = is_same_month ? total->cost : 0};
    }
    total->tokens += more.tokens;
    total->cost += more.cost;
}

static void spend(Quota *quota, Charge billed, Moment now) {
    quota_add_to_day(&quota->spent, (DayTotal){quota_day(now), billed.tokens, billed.cost});
}

static double drained(double used, double per_minute, double seconds) {
    return isinf(per_minute) ? 0 : fmax(0, used - per_minute * seconds / MINUTE);
}

static void advance(Quota *quota, const TenantPolicy *policy, Moment now) {
    double seconds = fmax(0, now.clock - quota->clock);
    quota->recent_requests =
        drained(quota->recent_requests, policy->limits[LIMIT_REQUESTS_PER_MINUTE], seconds);
    quota->recent_tokens =
        drained(quota->recent_tokens, policy->limits[LIMIT_TOKENS_PER_MINUTE], seconds);
    quota->clock += seconds;
    spend(quota, (Charge){0}, now);
}

static double until_renewal(const Quota *quota, Limit limit, Moment now) {
    int64_t day = quota->spent.day;
    int64_t next = limit == LIMIT_COST_PER_MONTH ? date_month_start(day, 1) : day + 1;
    return (double)next * DAY - now.calendar;
}

Money quota_cost(Quota *quota, Moment now) {
    spend(quota, (Charge){0}, now);
    return quota->spent.cost + quota->in_flight.cost;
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

bool quota_fits_budgets(Quota *quota, const TenantPolicy *policy, Charge demand, Moment now,
                        QuotaRefusal *refusal) {
    advance(quota, policy, now);
    double budget = policy->limits[LIMIT_COST_PER_MONTH];
    bool fits_month = demand.cost == 0 || isinf(budget) ||
                      quota_cost(quota, now) + demand.cost <= money_of_amount(budget);
    int64_t tokens = quota->spent.tokens + quota->in_flight.tokens + quota->in_flight.promised +
                     demand.tokens + demand.promised;
    if (fits_month && (double)tokens <= policy->limits[LIMIT_TOKENS_PER_DAY]) {
        return true;
    }
    Limit limit = fits_month ? LIMIT_TOKENS_PER_DAY : LIMIT_COST_PER_MONTH;
    *refusal = (QuotaRefusal){limit, until_renewal(quota, limit, now), .hopeless = true};
    return false;
}

static double minute_tokens(const Quota *quota) {
    return quota->recent_tokens + (double)quota->in_flight.promised;
}

bool quota_fits(Quota *quota, const TenantPolicy *policy, Charge demand, Moment now,
                QuotaRefusal *refusal) {
    return quota_fits_budgets(quota, policy, demand, now, refusal) &&
           fits_minute(policy, LIMIT_TOKENS_PER_MINUTE, minute_tokens(quota), (double)demand.tokens,
                       refusal) &&
           fits_minute(policy, LIMIT_REQUESTS_PER_MINUTE, quota->recent_requests, 1, refusal);
}

void quota_add_to_charge(Charge *charge, Charge more) {
    charge->tokens += more.tokens;
    charge->promised += more.promised;
    charge->cost += more.cost;
}

void quota_admit(Quota *quota, Charge demand) {
    quota->recent_requests += 1;
    quota->recent_tokens += (double)demand.tokens;
    quota_add_to_charge(&quota->in_flight, demand);
}

bool quota_fits_more(Quota *quota, const TenantPolicy *policy, Charge more, Moment now,
                     Limit *limit) {
    QuotaRefusal refusal = {.limit = LIMIT_TOKENS_PER_MINUTE};
    bool fits = quota_fits_budgets(quota, policy, more, now, &refusal) &&
                minute_tokens(quota) + (double)more.tokens <=
                    most_with_debt * policy->limits[LIMIT_TOKENS_PER_MINUTE];
    *limit = refusal.limit;
    return fits;
}

void quota_add(Quota *quota, const TenantPolicy *policy, Charge more, Moment now) {
    advance(quota, policy, now);
    quota->recent_tokens += (double)more.tokens;
    quota_add_to_charge(&quota->in_flight, more);
}

void quota_settle(Quota *quota, Charge charge, Charge billed, Moment now) {
    quota_add_to_charge(&quota->in_flight,
                        (Charge){-charge.tokens, -charge.promised, -charge.cost});
    spend(quota, billed, now);
}

QuotaLevel quota_level(Quota *quota, const TenantPolicy *policy, Limit limit, Moment now) {
    advance(quota, policy, now);
    double most = policy->limits[limit];
    if (limit == LIMIT_TOKENS_PER_DAY || limit == LIMIT_COST_PER_MONTH) {
        double used = limit == LIMIT_COST_PER_MONTH
                          ? money_to_double(quota_cost(quota, now))
                          : (double)(quota->spent.tokens + quota->in_flight.tokens);
        return (QuotaLevel){fmax(0, most - used), until_renewal(quota, limit, now)};
    }
    double used = limit == LIMIT_TOKENS_PER_MINUTE ? quota->recent_tokens : quota->recent_requests;
    return (QuotaLevel){fmax(0, floor(most - used)), most > 0 ? used * MINUTE / most : MINUTE};
}
