#include "server/tenants/quota.h"

#include <criterion/criterion.h>

enum {
    DAY = 86400,
    NOON = 20000 * DAY + DAY / 2,
};

static TenantPolicy policy;
static Quota quota;
static QuotaRefusal refusal;

static void set_up(void) {
    policy = tenants_default_policy();
}

TestSuite(quota, .timeout = 60, .init = set_up);

static bool admit(int64_t prompt, int64_t output, double now) {
    return quota_admit(&quota, &policy, (Demand){prompt, output}, 1, now, &refusal);
}

static void expect_refusal(bool admitted, Limit limit, double seconds, bool hopeless) {
    cr_assert_not(admitted);
    cr_expect_eq(refusal.limit, limit);
    cr_expect_float_eq(refusal.retry_seconds, seconds, 1e-6);
    cr_expect_eq(refusal.hopeless, hopeless);
}

Test(quota, requests_come_in_one_burst_and_then_at_the_rate) {
    policy.limits[LIMIT_REQUESTS_PER_MINUTE] = 30;
    for (int i = 0; i < 30; i++) {
        cr_assert(admit(1, 1, NOON));
    }
    expect_refusal(admit(1, 1, NOON + 0.5), LIMIT_REQUESTS_PER_MINUTE, 1.5, false);
    QuotaLevel level = quota_level(&quota, &policy, LIMIT_REQUESTS_PER_MINUTE, NOON + 1);
    cr_expect(level.remaining == 0 && level.reset_seconds == 59);
    int admitted = 0;
    for (int quarter = 5; quarter <= 4 * 600; quarter++) {
        admitted += admit(1, 1, NOON + quarter / 4.0);
    }
    cr_expect_eq(admitted, 300);
    level = quota_level(&quota, &policy, LIMIT_REQUESTS_PER_MINUTE, NOON + 6000);
    cr_expect_eq(level.remaining, 30, "idle time earns no more than a minute's worth");
}

Test(quota, output_is_a_debt_that_later_requests_wait_for) {
    policy.limits[LIMIT_TOKENS_PER_MINUTE] = 60;
    expect_refusal(admit(61, 0, NOON), LIMIT_TOKENS_PER_MINUTE, 60, true);
    cr_assert(admit(10, 1000, NOON));
    quota_settle(&quota, &policy, (Demand){10, 1000}, 210, NOON);
    expect_refusal(admit(10, 1, NOON), LIMIT_TOKENS_PER_MINUTE, 160, false);
    cr_expect(admit(10, 1, NOON + 160));
}

Test(quota, a_refusal_by_one_limit_uses_none_of_another) {
    policy.limits[LIMIT_REQUESTS_PER_MINUTE] = 0;
    policy.limits[LIMIT_TOKENS_PER_MINUTE] = policy.limits[LIMIT_TOKENS_PER_DAY] = 10;
    expect_refusal(admit(10, 5, NOON), LIMIT_REQUESTS_PER_MINUTE, 60, true);
    policy.limits[LIMIT_REQUESTS_PER_MINUTE] = 1;
    expect_refusal(admit(11, 5, NOON), LIMIT_TOKENS_PER_DAY, DAY / 2.0, true);
    policy.limits[LIMIT_TOKENS_PER_DAY] = 11;
    expect_refusal(admit(11, 5, NOON), LIMIT_TOKENS_PER_MINUTE, 60, true);
    cr_expect(admit(10, 5, NOON));
}

Test(quota, a_crowd_overruns_the_day_by_less_than_one_output) {
    policy.limits[LIMIT_TOKENS_PER_DAY] = 1000;
    int running = 0;
    for (int i = 0; i < 500; i++) {
        running += admit(10, 290, NOON);
    }
    cr_assert_eq(running, 4);
    expect_refusal(admit(10, 290, NOON), LIMIT_TOKENS_PER_DAY, 1, false);
    quota_settle(&quota, &policy, (Demand){10, 290}, 20, NOON);
    cr_expect_eq(quota_level(&quota, &policy, LIMIT_TOKENS_PER_DAY, NOON).remaining, 80);
    cr_assert(admit(10, 290, NOON), "what a request did not use is free again");
    for (int i = 0; i < 4; i++) {
        quota_settle(&quota, &policy, (Demand){10, 290}, 300, NOON);
    }
    cr_expect_eq(quota.spent_today, 1220);
    expect_refusal(admit(1, 1, NOON), LIMIT_TOKENS_PER_DAY, DAY / 2.0, true);
    cr_expect_not(admit(1, 1, NOON + DAY / 2.0 - 1));
    cr_expect(admit(1000, 1, NOON + DAY / 2.0));
}

Test(quota, a_list_of_prompts_overruns_the_day_no_more_than_a_crowd) {
    policy.limits[LIMIT_TOKENS_PER_DAY] = 1000;
    bool admitted = quota_admit(&quota, &policy, (Demand){50, 1450}, 5, NOON, &refusal);
    expect_refusal(admitted, LIMIT_TOKENS_PER_DAY, DAY / 2.0, true);
    cr_expect(quota_admit(&quota, &policy, (Demand){40, 1160}, 4, NOON, &refusal));
}

Test(quota, setting_the_clock_back_frees_nothing_and_adds_no_debt) {
    policy.limits[LIMIT_REQUESTS_PER_MINUTE] = 1;
    cr_assert(admit(1, 1, NOON));
    expect_refusal(admit(1, 1, NOON - 3600), LIMIT_REQUESTS_PER_MINUTE, 60, false);
    cr_expect(admit(1, 1, NOON - 3540));
}
