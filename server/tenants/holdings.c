#include "server/tenants/holdings.h"

#include <math.h>
#include <stdlib.h>

#include "config/base/numbers.h"

static const double linger_seconds = 1; // For which an account that is not used keeps its lease.

void holdings_free(Holdings *holdings) {
    free(holdings->held.items);
}

void holdings_greet_accounts(Holdings *holdings) {
    const Account *accounts;
    size_t count = directory_accounts(holdings->directory, &accounts);
    for (; holdings->greeted_count < count; holdings->greeted_count++) {
        accounts[holdings->greeted_count].quota->lease.replicas = holdings->replicas;
    }
}

void holdings_hold(Holdings *holdings, Account account) {
    for (Limit limit = 0; !account.quota->lease.is_held && limit < LIMIT_QUOTA_COUNT; limit++) {
        if (isfinite(account.policy->limits[limit])) {
            account.quota->lease.is_held = true;
            ARRAY_APPEND(&holdings->held, (HeldAccount){.account = account});
        }
    }
}

static bool is_in_use(const Quota *quota) {
    const double *recent = quota->lease.recent.of;
    return quota->in_flight.tokens > 0 || recent[LIMIT_REQUESTS_PER_MINUTE] > 0 ||
           recent[LIMIT_TOKENS_PER_MINUTE] > 0;
}

// Reports.

// Of what was used while the database was away, a bucket can still hold only this replica's share.
static double still_in_bucket(const Holdings *holdings, double amount, double per_minute) {
    return holdings->is_in_step ? amount : fmin(amount, ceil(per_minute / holdings->replicas));
}

static json_t *report_on(const Holdings *holdings, HeldAccount *holding, Moment now) {
    Quota *quota = holding->account.quota;
    const double *limits = holding->account.policy->limits;
    if (is_in_use(quota)) {
        holding->used_at = now.clock;
    }
    holding->is_ending = now.clock - holding->used_at > linger_seconds;
    QuotaReport report = quota_report(quota, holding->account.policy, now);
    double most_requests = limits[LIMIT_REQUESTS_PER_MINUTE];
    double most_tokens = limits[LIMIT_TOKENS_PER_MINUTE];
    holding->requests = still_in_bucket(holdings, holding->requests, most_requests) +
                        report.recent.of[LIMIT_REQUESTS_PER_MINUTE];
    holding->tokens = still_in_bucket(holdings, holding->tokens, most_tokens) +
                      report.recent.of[LIMIT_TOKENS_PER_MINUTE];
    Charge pending = quota->in_flight;
    // json_real gives NULL for a limit that is infinite.
    return json_pack(
        "{ss sf sI so? so? so? ss sf sf}", "name", holding->account.name, "requests",
        holding->requests, "tokens", (json_int_t)holding->tokens, "requests_per_minute",
        json_real(most_requests), "tokens_per_minute", json_real(most_tokens), "pending_tokens",
        holding->is_ending ? NULL : json_integer(pending.tokens + pending.promised), "pending_cost",
        money_format(pending.cost).text, "left_tokens", report.left.of[LIMIT_TOKENS_PER_DAY],
        "left_cost", report.left.of[LIMIT_COST_PER_MONTH]);
}

json_t *holdings_report(Holdings *holdings, Moment now) {
    holdings->day = quota_day(now);
    json_t *reports = json_array();
    for (size_t i = 0; i < holdings->held.count; i++) {
        json_array_append_new(reports, report_on(holdings, &holdings->held.items[i], now));
    }
    return reports;
}

// Answers.

static void note_delivery(Holdings *holdings) {
    size_t kept = 0;
    for (size_t i = 0; i < holdings->held.count; i++) {
        HeldAccount holding = holdings->held.items[i];
        Lease *lease = &holding.account.quota->lease;
        lease->known_tokens += (int64_t)holding.tokens;
        holding.requests = holding.tokens = 0;
        lease->is_held = !holding.is_ending || is_in_use(holding.account.quota);
        if (lease->is_held) {
            holdings->held.items[kept++] = holding;
        }
    }
    holdings->held.count = kept;
}

static void take_news(Holdings *holdings, json_t *item, Moment now) {
    QuotaNews news = {.spent.day = holdings->day};
    const char *name = NULL;
    const char *cost = NULL;
    json_int_t reported_tokens = 0;
    json_int_t spent_tokens = 0;
    if (json_unpack(item, "[sFFIIsFF]", &name, &news.recent_requests, &news.recent_tokens,
                    &reported_tokens, &spent_tokens, &cost,
                    &news.others_left.of[LIMIT_TOKENS_PER_DAY],
                    &news.others_left.of[LIMIT_COST_PER_MONTH]) != 0) {
        return;
    }
    Account account = directory_account(holdings->directory, name);
    holdings_greet_accounts(holdings);
    Lease *lease = &account.quota->lease;
    if (!lease->is_held) {
        quota_report(account.quota, account.policy, now); // Its rows have said all that matters.
    }
    news.spent.tokens = spent_tokens;
    news.spent.cost = money_parse(cost);
    // After a gap, it is not known how long ago the others used them.
    news.others_tokens = holdings->is_in_step ? MAX(0, reported_tokens - lease->known_tokens) : 0;
    lease->known_tokens = reported_tokens;
    quota_take_news(account.quota, account.policy, &news, now);
}

void holdings_take_answer(Holdings *holdings, json_t *answer, Moment now) {
    if (answer != NULL) {
        int32_t replicas = (int32_t)json_integer_value(json_object_get(answer, "replicas"));
        if (replicas != holdings->replicas) {
            holdings->replicas = replicas;
            holdings->greeted_count = 0;
            holdings_greet_accounts(holdings);
        }
        note_delivery(holdings);
        const json_t *accounts = json_object_get(answer, "accounts");
        for (size_t i = 0; i < json_array_size(accounts); i++) {
            take_news(holdings, json_array_get(accounts, i), now);
        }
    }
    holdings->is_in_step = answer != NULL;
}
