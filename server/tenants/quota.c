#include "server/tenants/quota.h"

#include <math.h>
#include <string.h>

#include "config/base/calendar.h"
#include "config/base/clock.h"
#include "config/base/date.h"

enum {
    MINUTE = 60,
    DAY = DATE_DAY_SECONDS,
};

// Of tokens_per_minute. The second is what a full bucket and a minute's refill come to with no
// debt.
static const double most_with_debt = 1.5;
static const double most_in_a_minute = 2;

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

static Amounts amounts_of(Charge charge, double requests) {
    return (Amounts){{
        [LIMIT_REQUESTS_PER_MINUTE] = requests,
        [LIMIT_TOKENS_PER_MINUTE] = (double)charge.tokens,
        [LIMIT_TOKENS_PER_DAY] = (double)(charge.tokens + charge.promised),
        [LIMIT_COST_PER_MONTH] = money_to_double(charge.cost),
    }};
}

static Amounts amounts_used(const Quota *quota) {
    Charge total = {quota->spent.tokens, 0, quota->spent.cost};
    quota_add_to_charge(&total, quota->in_flight);
    Amounts used = amounts_of(total, quota->recent_requests);
    used.of[LIMIT_TOKENS_PER_MINUTE] = quota->recent_tokens;
    return used;
}

static Amounts amounts_allowed(const TenantPolicy *policy) {
    Amounts most;
    memcpy(most.of, policy->limits, sizeof most.of);
    return most;
}

static void spend(Quota *quota, Charge billed, Moment now) {
    DayTotal before = quota->spent;
    DayTotal more = {quota_day(now), billed.tokens, billed.cost};
    quota_add_to_day(&quota->spent, more);
    quota_add_to_day(&quota->unreported, more);
    if (more.day > before.day) {
        lease_begin_period(&quota->lease, LIMIT_TOKENS_PER_DAY, amounts_used(quota));
    }
    if (more.day > before.day && date_month_start(more.day, 0) > before.day) {
        lease_begin_period(&quota->lease, LIMIT_COST_PER_MONTH, amounts_used(quota));
    }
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
    for (Limit limit = LIMIT_REQUESTS_PER_MINUTE; limit <= LIMIT_TOKENS_PER_MINUTE; limit++) {
        double *assumed = &quota->lease.assumed.of[limit];
        *assumed = drained(*assumed, policy->limits[limit], seconds);
    }
    quota->clock += seconds;
    window_advance(&quota->last_minute, quota->clock);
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

// The next sync brings another slice, if there is any to be had.
static bool fits_slice(const Quota *quota, const TenantPolicy *policy, Charge demand,
                       QuotaRefusal *refusal) {
    Limit limit = lease_check_request(&quota->lease, amounts_of(demand, 1), amounts_used(quota),
                                      amounts_allowed(policy));
    if (limit != LIMIT_COUNT) {
        *refusal = (QuotaRefusal){limit, .retry_seconds = 1};
    }
    return limit == LIMIT_COUNT;
}

bool quota_fits(Quota *quota, const TenantPolicy *policy, Charge demand, Moment now,
                QuotaRefusal *refusal) {
    return quota_fits_budgets(quota, policy, demand, now, refusal) &&
           fits_minute(policy, LIMIT_TOKENS_PER_MINUTE, minute_tokens(quota), (double)demand.tokens,
                       refusal) &&
           fits_minute(policy, LIMIT_REQUESTS_PER_MINUTE, quota->recent_requests, 1, refusal) &&
           fits_slice(quota, policy, demand, refusal);
}

void quota_add_to_charge(Charge *charge, Charge more) {
    charge->tokens += more.tokens;
    charge->promised += more.promised;
    charge->cost += more.cost;
}

static void count(Quota *quota, Charge more) {
    quota->recent_tokens += (double)more.tokens;
    window_add(&quota->last_minute, more.tokens);
    quota_add_to_charge(&quota->in_flight, more);
}

void quota_admit(Quota *quota, Charge demand) {
    quota->recent_requests += 1;
    count(quota, demand);
    lease_admit(&quota->lease, amounts_of(demand, 1));
}

static bool output_fits_minute(const Quota *quota, double most, int64_t tokens) {
    double last_minute = (double)(quota->last_minute.sum + quota->in_flight.promised + tokens);
    bool takes_debt = minute_tokens(quota) + (double)(tokens - 1) > most;
    return minute_tokens(quota) + (double)tokens <= most_with_debt * most &&
           (!takes_debt || last_minute <= most_in_a_minute * most);
}

bool quota_fits_more(Quota *quota, const TenantPolicy *policy, Charge more, Moment now,
                     Limit *limit) {
    QuotaRefusal refusal = {.limit = LIMIT_TOKENS_PER_MINUTE};
    if (!quota_fits_budgets(quota, policy, more, now, &refusal) ||
        !output_fits_minute(quota, policy->limits[LIMIT_TOKENS_PER_MINUTE], more.tokens)) {
        *limit = refusal.limit;
        return false;
    }
    Amounts most = amounts_allowed(policy);
    most.of[LIMIT_TOKENS_PER_MINUTE] *= most_with_debt;
    Limit spent = lease_check_output(&quota->lease, amounts_of(more, 0), amounts_used(quota), most);
    if (spent != LIMIT_COUNT) {
        *limit = spent;
    }
    return spent == LIMIT_COUNT;
}

void quota_add(Quota *quota, const TenantPolicy *policy, Charge more, Moment now) {
    advance(quota, policy, now);
    count(quota, more);
    lease_count(&quota->lease, amounts_of(more, 0));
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

QuotaReport quota_report(Quota *quota, const TenantPolicy *policy, Moment now) {
    advance(quota, policy, now);
    QuotaReport report = {.recent = quota->lease.recent};
    Amounts used = amounts_used(quota);
    for (Limit limit = 0; limit < LIMIT_QUOTA_COUNT; limit++) {
        double most = policy->limits[limit];
        report.left.of[limit] = isinf(most) ? 0 : fmax(0, most - used.of[limit]);
    }
    quota->lease.recent = (Amounts){0};
    quota->unreported = (DayTotal){0};
    return report;
}

void quota_take_news(Quota *quota, const TenantPolicy *policy, const QuotaNews *news, Moment now) {
    advance(quota, policy, now);
    const double *recent = quota->lease.recent.of;
    quota->recent_requests = news->recent_requests + recent[LIMIT_REQUESTS_PER_MINUTE];
    quota->recent_tokens = news->recent_tokens + recent[LIMIT_TOKENS_PER_MINUTE];
    window_add(&quota->last_minute, news->others_tokens);
    quota->spent = news->spent;
    quota_add_to_day(&quota->spent, quota->unreported);
    lease_renew(&quota->lease, amounts_used(quota), news->others_left);
}
