// Three replicas' quotas, with a few lines in place of the database, and syncs in any order.
#include <criterion/criterion.h>
#include <stdlib.h>

#include "server/tenants/quota.h"

enum {
    REPLICAS = 3,
    DAY = 86400,
    PROMPT = 10,
    OUTPUT = 40,
};

static TenantPolicy policy;
static Quota quotas[REPLICAS];
static QuotaRefusal refusal;
static Moment now;

static int64_t recorded;
static int64_t unrecorded[REPLICAS];
static double left[REPLICAS];

static void sync_replica(int replica) {
    QuotaReport report = quota_report(&quotas[replica], &policy, now);
    recorded += unrecorded[replica];
    unrecorded[replica] = 0;
    left[replica] = report.left.of[LIMIT_TOKENS_PER_DAY];
    QuotaNews news = {.spent = {quota_day(now), recorded, 0}};
    for (int other = 0; other < REPLICAS; other++) {
        news.others_left.of[LIMIT_TOKENS_PER_DAY] += other != replica ? left[other] : 0;
    }
    quota_take_news(&quotas[replica], &policy, &news, now);
}

static void set_up(void) {
    policy = tenants_default_policy();
    now = (Moment){1000, 20000.5 * DAY};
    for (int replica = 0; replica < REPLICAS; replica++) {
        quotas[replica].lease.replicas = REPLICAS;
    }
}

TestSuite(lease, .timeout = 60, .init = set_up);

// Returns the tokens of one request, or 0 if it is refused.
static int64_t serve(int replica, int64_t prompt) {
    Quota *quota = &quotas[replica];
    if (!quota_fits(quota, &policy, (Charge){prompt, 1, 0}, now, &refusal)) {
        return 0;
    }
    quota_admit(quota, (Charge){prompt, 1, 0});
    quota_add(quota, &policy, (Charge){1, -1, 0}, now);
    Charge charge = {.tokens = prompt + 1};
    const Charge token = {.tokens = 1};
    while (charge.tokens < prompt + OUTPUT &&
           quota_fits_more(quota, &policy, token, now, &refusal.limit)) {
        quota_add(quota, &policy, token, now);
        charge.tokens++;
    }
    quota_settle(quota, charge, charge, now);
    unrecorded[replica] += charge.tokens;
    return charge.tokens;
}

static int64_t serve_until_refused(int replica) {
    int64_t total = 0;
    for (int64_t more; (more = serve(replica, PROMPT)) > 0;) {
        total += more;
    }
    return total;
}

Test(lease, a_budget_holds_however_fast_it_is_spent_between_syncs) {
    policy.limits[LIMIT_TOKENS_PER_DAY] = 30000;
    for (unsigned seed = 0; seed < 50; seed++, now.calendar += DAY) {
        recorded = 0;
        for (int replica = 0; replica < REPLICAS; replica++) {
            sync_replica(replica);
        }
        int64_t delivered = 0;
        unsigned state = seed;
        for (int event = 0; event < 600; event++) {
            int replica = rand_r(&state) % REPLICAS;
            if (rand_r(&state) % 2 == 0) {
                sync_replica(replica);
            } else if (seed % 2 == 0 || replica == 0) {
                delivered += serve_until_refused(replica);
            }
        }
        cr_expect(delivered >= 29900 && delivered <= 30000 + REPLICAS * (PROMPT + 2),
                  "%ld with seed %u", delivered, seed);
        for (int replica = 0; replica < REPLICAS; replica++) {
            unrecorded[replica] = 0;
        }
    }
}

Test(lease, with_no_sync_a_replica_has_its_share_of_each_day) {
    policy.limits[LIMIT_TOKENS_PER_DAY] = 30000;
    recorded = 18000;
    sync_replica(0);
    cr_expect_eq(serve_until_refused(0), 3000, "three quarters of its slice admit requests");
    cr_expect(refusal.limit == LIMIT_TOKENS_PER_DAY && !refusal.hopeless);
    now.calendar += DAY;
    cr_expect_eq(serve_until_refused(0), 7500);
}

Test(lease, with_no_sync_a_replica_has_its_share_of_each_minute) {
    policy.limits[LIMIT_REQUESTS_PER_MINUTE] = 90;
    cr_expect_eq(serve_until_refused(0), 30 * (PROMPT + OUTPUT));
    int64_t later = 0;
    for (int second = 0; second < 600; second++) {
        now.clock += 1;
        later += serve_until_refused(0);
    }
    cr_expect_eq(later, 300 * (PROMPT + OUTPUT));
}

Test(lease, one_prompt_may_be_larger_than_the_slice_but_not_than_what_is_left) {
    policy.limits[LIMIT_TOKENS_PER_DAY] = 3000;
    cr_expect_eq(serve(0, 3000), 0);
    cr_expect(refusal.hopeless);
    cr_expect_eq(serve(0, 2000), 2000 + OUTPUT);
    cr_expect_eq(serve(0, 1), 0);
    cr_expect_not(refusal.hopeless);
    sync_replica(0);
    cr_expect_eq(serve(0, 1), 1 + OUTPUT);
}
