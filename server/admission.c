#include "server/admission.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>

#include "config/base/calendar.h"
#include "config/base/numbers.h"
#include "server/share.h"

Status admission_check_ledger(const Service *service, ApiError *error) {
    if (service->tenancy.ledger != NULL && ledger_is_failing(service->tenancy.ledger)) {
        return api_error_ledger_failed(error);
    }
    return STATUS_OK;
}

// A request alone is never refused, since waiting would not help it.
Status admission_check_pictures(Service *service, const Tenant *tenant, int64_t bytes,
                                ApiError *error) {
    int64_t capacity = service->settings->limits.picture_bytes;
    int64_t held = service->settings->tenants != NULL ? tenant->picture_bytes + bytes : 0;
    if (bytes == 0 || service->picture_bytes == 0 ||
        !share_is_exceeded(held, service->picture_bytes + bytes, capacity)) {
        return STATUS_OK;
    }
    metrics_count_queue_refusal(service->metrics);
    return api_error_set(error, 429, "queue_full",
                         "too many pictures are in flight: max_picture_memory is %" PRId64 " bytes",
                         capacity);
}

static bool has_room(const Service *service, const Tenant *tenant, int32_t count) {
    int32_t capacity = service->settings->max_queued_requests;
    int32_t queued = service->generation_count - service->model.info->max_num_seqs;
    if (service->settings->tenants == NULL) {
        return queued < capacity;
    }
    // A tenant with nothing in flight is owed a turn, whatever the others have queued.
    int32_t held = MIN(queued, tenant->generation_count) + count;
    return tenant->generation_count == 0 || !share_is_exceeded(held, queued + count, capacity);
}

// A tenant's queue, like the server's, is what it has in flight beyond what could ever run at once.
static bool fits_own_queue(const Service *service, const Tenant *tenant, int32_t count,
                           QuotaRefusal *refusal) {
    const double *limits = tenant->policy.limits;
    double most = fmin(limits[LIMIT_MAX_RUNNING], service->model.info->max_num_seqs) +
                  limits[LIMIT_MAX_QUEUED];
    *refusal = (QuotaRefusal){LIMIT_MAX_QUEUED, .retry_seconds = 1, .hopeless = count > most};
    return tenant->generation_count + count <= most;
}

static void add_header(HttpExchange *exchange, const char *measure, const char *unit, double number,
                       const char *suffix) {
    char name[64];
    char value[64];
    snprintf(name, sizeof name, "x-ratelimit-%s-%s", measure, unit);
    snprintf(value, sizeof value, "%.15g%s", number, suffix);
    http_add_header(exchange, name, value);
}

static QuotaLevel level_of(Tenant *tenant, Limit limit, double now) {
    if (isinf(tenant->policy.limits[limit])) {
        return (QuotaLevel){.remaining = INFINITY};
    }
    return limit == LIMIT_MAX_QUEUED ? (QuotaLevel){.reset_seconds = 1}
                                     : quota_level(&tenant->quota, &tenant->policy, limit, now);
}

static void describe_limit(Tenant *tenant, Limit limit, const char *unit, double now,
                           HttpExchange *exchange) {
    QuotaLevel level = level_of(tenant, limit, now);
    if (isfinite(level.remaining)) {
        add_header(exchange, "limit", unit, tenant->policy.limits[limit], "");
        add_header(exchange, "remaining", unit, level.remaining, "");
        add_header(exchange, "reset", unit, ceil(1000 * level.reset_seconds) / 1000, "s");
    }
}

// OpenAI has one set of headers for requests and one for tokens. Each describes the limit that
// `refused`, if it is of that kind, or else the one with least remaining.
static void describe_limits(Tenant *tenant, Limit refused, double now, HttpExchange *exchange) {
    describe_limit(tenant, refused == LIMIT_MAX_QUEUED ? refused : LIMIT_REQUESTS_PER_MINUTE,
                   "requests", now, exchange);
    bool daily = refused == LIMIT_TOKENS_PER_DAY ||
                 (refused != LIMIT_TOKENS_PER_MINUTE &&
                  level_of(tenant, LIMIT_TOKENS_PER_DAY, now).remaining <
                      level_of(tenant, LIMIT_TOKENS_PER_MINUTE, now).remaining);
    describe_limit(tenant, daily ? LIMIT_TOKENS_PER_DAY : LIMIT_TOKENS_PER_MINUTE, "tokens", now,
                   exchange);
}

// Why a request that looks small enough may not fit the day's budget.
static const char *daily_hint(QuotaRefusal refusal, int32_t count) {
    if (!refusal.hopeless) {
        return ", counting max_tokens of those in flight";
    }
    return count > 1 ? ", counting max_tokens for all its choices but one" : "";
}

static Status refuse(const Tenant *tenant, int32_t count, QuotaRefusal refusal,
                     HttpExchange *exchange, ApiError *error) {
    const char *name = tenants_limit_name(refusal.limit);
    bool daily = refusal.limit == LIMIT_TOKENS_PER_DAY;
    const char *code = daily && refusal.hopeless ? "insufficient_quota" : "rate_limit_exceeded";
    const char *hint = daily ? daily_hint(refusal, count) : "";
    Status status =
        api_error_set(error, 429, code, "the request would take tenant '%s' past its %s of %.15g%s",
                      tenant->name, name, tenant->policy.limits[refusal.limit], hint);
    error->param = name;
    error->retry_seconds = (int64_t)ceil(refusal.retry_seconds);
    if (refusal.hopeless) {
        http_add_header(exchange, "x-should-retry", "false");
    }
    return status;
}

Status admission_request(Service *service, Tenant *tenant, int32_t count, Demand demand,
                         HttpExchange *exchange, ApiError *error) {
    TRY(admission_check_ledger(service, error));
    if (!has_room(service, tenant, count)) {
        metrics_count_queue_refusal(service->metrics);
        return api_error_set(error, 429, "queue_full",
                             "the queue is full: max_queued_requests is %d",
                             service->settings->max_queued_requests);
    }
    double now = calendar_seconds();
    QuotaRefusal refusal;
    if (fits_own_queue(service, tenant, count, &refusal) &&
        quota_admit(&tenant->quota, &tenant->policy, demand, count, now, &refusal)) {
        describe_limits(tenant, LIMIT_COUNT, now, exchange);
        return STATUS_OK;
    }
    describe_limits(tenant, refusal.limit, now, exchange);
    return refuse(tenant, count, refusal, exchange, error);
}
