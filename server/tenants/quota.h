// One tenant's or key's use of its limits by the minute, the day and the month. The time is passed
// in, as is the policy, which may change between calls.
//
// A prompt counts on admission, and output token by token. Nothing is held for output that a
// request only might make. Each prompt's first token is sure to come, so admission promises it.
//
// A minute's limit is a bucket that holds a minute's worth and refills evenly. Output may take it
// into debt by half as much again, but only while the last minute stays within twice the limit.
//
// Days and months run from midnight UTC, and output never passes their budgets. As in the ledger, a
// request belongs to the day on which it ends.
//
// Among replicas, a quota is the use of all of them as far as this one knows, and its lease says
// how much of the rest this one may take.
#pragma once

#include "config/tenants.h"
#include "server/tenants/lease.h"
#include "server/tenants/window.h"

typedef struct {
    double clock;    // From clock_seconds. Minutes follow it, so setting the date does not matter.
    double calendar; // From calendar_seconds.
} Moment;

Moment quota_now(void);
// Since 1970.
int64_t quota_day(Moment moment);

// The tokens of the latest day that has been seen, even if the clock has since been set back, and
// the cost of that day's month.
typedef struct {
    int64_t day;
    int64_t tokens;
    Money cost;
} DayTotal;

typedef void DayTotalVisit(void *context, const char *account, DayTotal total);

// Starts afresh only if `more` is of a later day, or for the cost, of a later month.
void quota_add_to_day(DayTotal *total, DayTotal more);

// What requests in flight have counted against a quota.
typedef struct {
    int64_t tokens;
    int64_t promised; // First tokens that are still to come.
    Money cost;       // Of both.
} Charge;

void quota_add_to_charge(Charge *charge, Charge more);

// `(Quota){0}` has used nothing.
typedef struct {
    double clock; // When the minutes were last brought up to date.
    double recent_requests;
    double recent_tokens;
    MinuteWindow last_minute; // Of tokens.
    DayTotal spent;           // By requests that have ended, and by other replicas.
    Charge in_flight;
    DayTotal unreported; // The part of `spent` that has ended here since the last report.
    Lease lease;
} Quota;

typedef struct {
    Limit limit;
    double retry_seconds;
    bool hopeless; // A client should not retry: a budget is spent, or it can never fit.
} QuotaRefusal;

// Whether there is room for a request with this demand. If not, describes the refusal.
bool quota_fits(Quota *quota, const TenantPolicy *policy, Charge demand, Moment now,
                QuotaRefusal *refusal);
// As quota_fits, of the day's and the month's budgets alone. What is free always fits the month's.
bool quota_fits_budgets(Quota *quota, const TenantPolicy *policy, Charge demand, Moment now,
                        QuotaRefusal *refusal);
// Counts a request that has just been found to fit. Its demand becomes its charge.
void quota_admit(Quota *quota, Charge demand);

// Whether a request in flight has room for more. If not, names the limit that it would pass.
bool quota_fits_more(Quota *quota, const TenantPolicy *policy, Charge more, Moment now,
                     Limit *limit);
// Counts more for a request in flight, whatever the limits.
void quota_add(Quota *quota, const TenantPolicy *policy, Charge more, Moment now);
// Replaces the charge of a request that has ended with what it is billed.
void quota_settle(Quota *quota, Charge charge, Charge billed, Moment now);

typedef struct {
    double remaining;
    double reset_seconds; // Until the whole limit is free again.
} QuotaLevel;

// `limit` is one of those that a quota counts, and is set.
QuotaLevel quota_level(Quota *quota, const TenantPolicy *policy, Limit limit, Moment now);
// This month's so far, with that of requests in flight.
Money quota_cost(Quota *quota, Moment now);

// Among replicas.

typedef struct {
    Amounts recent; // The use since the last report.
    Amounts left;   // 0 where there is no limit.
} QuotaReport;

QuotaReport quota_report(Quota *quota, const TenantPolicy *policy, Moment now);

// The use of all replicas, with this one's as of its last report.
typedef struct {
    double recent_requests;
    double recent_tokens;
    DayTotal spent;        // With what the others have in flight.
    int64_t others_tokens; // Since the last news.
    Amounts others_left;   // The sum of their last reports'.
} QuotaNews;

void quota_take_news(Quota *quota, const TenantPolicy *policy, const QuotaNews *news, Moment now);
