#include "server/tenants/quota.h"

#include <criterion/criterion.h>
#include <math.h>

#include "server/tenants/allowance.h"

enum {
    DAY = 86400,
    NOON = 20000 * DAY + DAY / 2,
};

static TenantPolicy policy;
static Quota quota;
static QuotaRefusal refusal;
static Moment now;
static Price price;

static void set_up(void) {
    policy = tenants_default_policy();
    now = (Moment){1000, NOON};
}

TestSuite(quota, .timeout = 60, .init = set_up);

static void pass(double seconds) {
    now = (Moment){now.clock + seconds, now.calendar + seconds};
}

static bool admit(int64_t prompt, Charge *charge) {
    *charge = (Charge){prompt, 1, money_for_tokens(price, prompt, 0, 1)};
    bool fits = quota_fits(&quota, &policy, *charge, now, &refusal);
    if (fits) {
        quota_admit(&quota, *charge);
    }
    return fits;
}

static void add(Charge *charge, Charge more) {
    quota_add(&quota, &policy, more, now);
    quota_add_to_charge(charge, more);
}

// Returns how many of the tokens are allowed.
static int64_t generate(Charge *charge, int64_t wanted) {
    int64_t made = charge->promised;
    if (made > 0) {
        add(charge, (Charge){1, -1, 0});
    }
    Charge token = {1, 0, price.output};
    for (; made < wanted && quota_fits_more(&quota, &policy, token, now, &refusal.limit); made++) {
        add(charge, token);
    }
    return made;
}

// A whole request. Returns its output, or 0 if it is refused.
static int64_t serve(int64_t prompt, int64_t wanted) {
    Charge charge;
    if (!admit(prompt, &charge)) {
        return 0;
    }
    int64_t made = generate(&charge, wanted);
    quota_settle(&quota, charge, charge, now);
    return made;
}

static void expect_refusal(int64_t made, Limit limit, double seconds, bool hopeless) {
    cr_assert_eq(made, 0);
    cr_expect_eq(refusal.limit, limit);
    cr_expect_float_eq(refusal.retry_seconds, seconds, 1e-6);
    cr_expect_eq(refusal.hopeless, hopeless);
}

Test(quota, requests_come_in_one_burst_and_then_at_the_rate) {
    policy.limits[LIMIT_REQUESTS_PER_MINUTE] = 30;
    for (int i = 0; i < 30; i++) {
        cr_assert(serve(1, 1));
    }
    pass(0.5);
    expect_refusal(serve(1, 1), LIMIT_REQUESTS_PER_MINUTE, 1.5, false);
    pass(0.5);
    QuotaLevel level = quota_level(&quota, &policy, LIMIT_REQUESTS_PER_MINUTE, now);
    cr_expect(level.remaining == 0 && level.reset_seconds == 59);
    int64_t admitted = 0;
    for (int quarter = 5; quarter <= 4 * 600; quarter++) {
        pass(0.25);
        admitted += serve(1, 1);
    }
    cr_expect_eq(admitted, 300);
    pass(6000);
    level = quota_level(&quota, &policy, LIMIT_REQUESTS_PER_MINUTE, now);
    cr_expect_eq(level.remaining, 30, "idle time earns no more than a minute's worth");
}

Test(quota, output_is_a_bounded_debt_that_later_requests_wait_for) {
    policy.limits[LIMIT_TOKENS_PER_MINUTE] = 60;
    expect_refusal(serve(61, 1), LIMIT_TOKENS_PER_MINUTE, 60, true);
    cr_expect_eq(serve(10, 1000), 80);
    cr_expect_eq(refusal.limit, LIMIT_TOKENS_PER_MINUTE);
    expect_refusal(serve(10, 1), LIMIT_TOKENS_PER_MINUTE, 40, false);
    pass(40);
    cr_expect(serve(10, 1));
}

Test(quota, a_reply_that_is_slower_than_the_limit_is_never_cut) {
    policy.limits[LIMIT_TOKENS_PER_MINUTE] = 60;
    Charge charge;
    cr_assert(admit(60, &charge));
    for (int i = 0; i < 1000; i++, pass(1)) {
        cr_assert_eq(generate(&charge, 1), 1);
    }
}

Test(quota, half_a_minute_of_any_demand_stays_within_twice_the_limit) {
    policy.limits[LIMIT_TOKENS_PER_MINUTE] = 240;
    for (int64_t prompt = 1; prompt <= 240; prompt += 7, pass(600)) {
        Charge charges[240];
        int running = 0;
        int64_t total = 0;
        for (int second = 0; second <= 30; second++, pass(1)) {
            for (; admit(prompt, &charges[running]); running++) {
                total += prompt;
            }
            for (int i = 0; i < running; i++) {
                total += generate(&charges[i], 5);
            }
        }
        cr_expect(total > 240 && total <= 480, "%ld with prompts of %ld", total, prompt);
    }
}

Test(quota, no_minute_has_more_than_twice_the_limit) {
    policy.limits[LIMIT_TOKENS_PER_MINUTE] = 600;
    int64_t most = 0;
    // A full bucket, its refill, and then as much debt as one last reply can take.
    for (int last = 0; last <= 60; last++, pass(601)) {
        Charge charge;
        cr_assert(admit(599, &charge));
        int64_t total = 599 + generate(&charge, 1);
        for (int second = 0; second < last; second++) {
            pass(1);
            total += generate(&charge, 10);
        }
        total += generate(&charge, 9999);
        quota_settle(&quota, charge, charge, now);
        cr_expect_geq(total, 900, "a debt is allowed where the minute has room for it");
        most = total > most ? total : most;
    }
    cr_expect_eq(most, 1200 + 1, "with the token that finds the bucket just full");
}

Test(quota, a_refusal_by_one_limit_uses_none_of_another) {
    policy.limits[LIMIT_REQUESTS_PER_MINUTE] = 0;
    policy.limits[LIMIT_TOKENS_PER_MINUTE] = 10;
    policy.limits[LIMIT_TOKENS_PER_DAY] = 11;
    expect_refusal(serve(10, 5), LIMIT_REQUESTS_PER_MINUTE, 60, true);
    policy.limits[LIMIT_REQUESTS_PER_MINUTE] = 1;
    expect_refusal(serve(11, 5), LIMIT_TOKENS_PER_DAY, DAY / 2.0, true);
    policy.limits[LIMIT_TOKENS_PER_DAY] = 12;
    expect_refusal(serve(11, 5), LIMIT_TOKENS_PER_MINUTE, 60, true);
    cr_expect_eq(serve(10, 5), 2);
}

Test(quota, a_crowd_spends_the_day_exactly_and_each_has_its_first_token) {
    policy.limits[LIMIT_TOKENS_PER_DAY] = 1000;
    Charge charges[50];
    for (int i = 0; i < 50; i++) {
        cr_assert(admit(10, &charges[i]));
    }
    for (int i = 0; i < 50; i++) {
        cr_expect_eq(generate(&charges[i], 300), i == 0 ? 300 : i == 1 ? 152 : 1);
        quota_settle(&quota, charges[i], charges[i], now);
    }
    cr_expect_eq(quota.spent.tokens, 1000);
    expect_refusal(serve(1, 1), LIMIT_TOKENS_PER_DAY, DAY / 2.0, true);
    pass(DAY / 2.0 - 1);
    cr_expect_not(serve(1, 1));
    pass(1);
    cr_expect_eq(serve(900, 500), 100);
}

Test(quota, what_is_not_billed_is_free_again_and_a_request_belongs_to_its_last_day) {
    policy.limits[LIMIT_TOKENS_PER_DAY] = 100;
    Charge charge;
    cr_assert(admit(90, &charge));
    quota_settle(&quota, charge, (Charge){0}, now);
    cr_assert(admit(30, &charge));
    cr_assert_eq(generate(&charge, 20), 20);
    cr_assert_eq(serve(40, 99), 10);
    pass(DAY);
    cr_expect_eq(generate(&charge, 99), 50);
}

Test(quota, setting_the_calendar_renews_no_minute_and_no_day_twice) {
    policy.limits[LIMIT_REQUESTS_PER_MINUTE] = 1;
    policy.limits[LIMIT_TOKENS_PER_DAY] = 10;
    cr_assert(serve(4, 1));
    now.calendar -= DAY;
    expect_refusal(serve(1, 1), LIMIT_REQUESTS_PER_MINUTE, 60, false);
    pass(60);
    cr_expect_eq(serve(1, 9), 4);
    expect_refusal(serve(1, 1), LIMIT_TOKENS_PER_DAY, 1.5 * DAY - 60, true);
    now.calendar += DAY;
    expect_refusal(serve(1, 1), LIMIT_TOKENS_PER_DAY, 0.5 * DAY - 60, true);
    now.calendar += DAY;
    expect_refusal(serve(1, 1), LIMIT_REQUESTS_PER_MINUTE, 60, false);
}

// NOON is on 4 October 2024.
Test(quota, a_month_of_money_is_spent_exactly_and_renewed_on_the_first) {
    policy.limits[LIMIT_COST_PER_MONTH] = 0.0003;
    price = (Price){.input = 100000, .output = 700000};
    cr_expect_eq(serve(1000, 100), 100);
    pass(DAY);
    cr_expect_eq(serve(600, 1000), 100);
    cr_expect_eq(refusal.limit, LIMIT_COST_PER_MONTH);
    cr_expect_str_eq(money_format(quota_cost(&quota, now)).text, "0.0003");
    expect_refusal(serve(1, 1), LIMIT_COST_PER_MONTH, 26.5 * DAY, true);
    now.calendar -= 40 * DAY;
    cr_expect_not(serve(1, 1), "an earlier month renews nothing");
    pass(66.5 * DAY - 1);
    cr_expect_not(serve(1, 1));
    pass(1);
    cr_expect_eq(serve(200, 1000), 400);

    policy.limits[LIMIT_COST_PER_MONTH] = 0;
    price = (Price){0};
    cr_expect_eq(serve(5, 5), 5, "a model with no price needs no budget");
}

static int calls_until_debt(Allowance *allowance, double bytes) {
    int calls = 0;
    for (; calls < 1000 && allowance_wait(allowance, &policy, now.clock) <= 0; calls++) {
        allowance_charge(allowance, &policy, (AllowanceCost){1, bytes}, now.clock);
    }
    return calls;
}

Test(quota, an_allowance_is_sized_by_the_tightest_limit) {
    cr_expect_eq(calls_until_debt(&(Allowance){0}, 1e9), 1000, "with no limits there is none");
    policy.limits[LIMIT_REQUESTS_PER_MINUTE] = 120;
    cr_expect_eq(calls_until_debt(&(Allowance){0}, 100), 121);
    cr_expect_eq(calls_until_debt(&(Allowance){0}, 4 << 20), 31);
    policy.limits[LIMIT_TOKENS_PER_DAY] = 1 << 18;
    Allowance allowance = {0};
    cr_expect_eq(calls_until_debt(&allowance, 1 << 20), 9);
    cr_expect_eq(allowance.limit, LIMIT_TOKENS_PER_DAY);
    cr_expect_eq(allowance_wait(&allowance, &policy, now.clock), 7.5);
    cr_expect_eq(calls_until_debt(&(Allowance){0}, 1e9), 3, "two mistakes leave no debt");
    policy.limits[LIMIT_TOKENS_PER_DAY] = INFINITY;
    cr_expect_leq(allowance_wait(&allowance, &policy, now.clock), 0);
}
