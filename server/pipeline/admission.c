#include "server/pipeline/admission.h"

#include <math.h>
#include <stdio.h>

#include "config/base/numbers.h"
#include "server/base/share.h"

enum {
    MOST_WAIT_SECONDS = 2, // For an allowance.
};

Status admission_check_ledger(const Service *service, ApiError *error) {
    if (service->tenancy.ledger != NULL && ledger_is_failing(service->tenancy.ledger)) {
        return api_error_ledger_failed(error);
    }
    return STATUS_OK;
}

Status admission_refuse_full(Service *service, const char *limit, const char *message,
                             ApiError *error) {
    service->queue_refusals++;
    Status status = api_error_set(error, 429, "queue_full", "%s: %s", limit, message);
    error->param = limit;
    return status;
}

// A request alone is never refused, since waiting would not help it.
Status admission_check_images(Service *service, const Tenant *tenant, int64_t bytes,
                              ApiError *error) {
    int64_t capacity = service->settings->limits.image_bytes;
    int64_t held = service->settings->tenants != NULL ? tenant->image_bytes + bytes : 0;
    if (bytes == 0 || service->image_bytes == 0 ||
        !share_is_exceeded(held, service->image_bytes + bytes, capacity)) {
        return STATUS_OK;
    }
    return admission_refuse_full(service, "max_picture_memory", "too many pictures are in flight",
                                 error);
}

static bool has_free_slot(const Deployment *deployment) {
    const Deployment *model = deployment_model(deployment);
    return metrics_in_flight(model->metrics) < model->served.info->max_num_seqs;
}

// With no deployment, whether any request could.
static bool would_start(const Service *service, const Deployment *deployment) {
    if (deployment != NULL) {
        return has_free_slot(deployment);
    }
    FOR_EACH_OFFER(offer, service->catalog.listing) {
        if (offer->is_ready && has_free_slot(offer->deployment)) {
            return true;
        }
    }
    return false;
}

static bool has_room(const Service *service, const Tenant *tenant, const Deployment *deployment,
                     int32_t count) {
    int32_t capacity = service->settings->max_queued_requests;
    int32_t queued = service->generation_count - service->catalog.sequence_count;
    if (service->settings->tenants == NULL) {
        // So that one model's backlog does not shut out the others.
        return queued < capacity || would_start(service, deployment);
    }
    // A tenant with nothing in flight is owed a turn, whatever the others have queued.
    int32_t held = MIN(queued, tenant->generation_count) + count;
    return tenant->generation_count == 0 || !share_is_exceeded(held, queued + count, capacity);
}

// A tenant's queue, like the server's, is what it has in flight beyond what could ever run at once.
static bool fits_own_queue(const Service *service, const Tenant *tenant, int32_t count,
                           QuotaRefusal *refusal) {
    const double *limits = tenant->policy.limits;
    double most =
        fmin(limits[LIMIT_MAX_RUNNING], service->catalog.sequence_count) + limits[LIMIT_MAX_QUEUED];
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

typedef struct {
    double most;
    QuotaLevel level;
} Gauge;

static Gauge gauge_of(const Account *account, Limit limit, Moment now) {
    double most = account->policy->limits[limit];
    if (isinf(most)) {
        return (Gauge){most, {.remaining = INFINITY}};
    }
    return (Gauge){most, limit == LIMIT_MAX_QUEUED
                             ? (QuotaLevel){.reset_seconds = 1}
                             : quota_level(account->quota, account->policy, limit, now)};
}

// Of the limits from `first` to `last`, in all of the payer's accounts.
static Gauge least_remaining(const Payer *payer, Limit first, Limit last, Moment now) {
    Gauge least = {INFINITY, {.remaining = INFINITY}};
    for (const Account *account = payer->accounts; account->quota != NULL; account++) {
        for (Limit limit = first; limit <= last; limit++) {
            Gauge gauge = gauge_of(account, limit, now);
            least = gauge.level.remaining < least.level.remaining ? gauge : least;
        }
    }
    return least;
}

static void describe_gauge(Gauge gauge, const char *unit, HttpExchange *exchange) {
    if (isfinite(gauge.most)) {
        add_header(exchange, "limit", unit, gauge.most, "");
        add_header(exchange, "remaining", unit, gauge.level.remaining, "");
        add_header(exchange, "reset", unit, ceil(1000 * gauge.level.reset_seconds) / 1000, "s");
    }
}

// OpenAI has one set of headers for requests and one for tokens. Each describes the limit that
// `refused`, if it is of that kind, or else the one with least remaining.
static void describe_limits(const Payer *payer, Limit refused, Moment now, HttpExchange *exchange) {
    Limit requests = refused == LIMIT_MAX_QUEUED ? refused : LIMIT_REQUESTS_PER_MINUTE;
    describe_gauge(least_remaining(payer, requests, requests, now), "requests", exchange);
    Limit first = refused == LIMIT_TOKENS_PER_DAY ? refused : LIMIT_TOKENS_PER_MINUTE;
    Limit last = refused == LIMIT_TOKENS_PER_MINUTE ? refused : LIMIT_TOKENS_PER_DAY;
    describe_gauge(least_remaining(payer, first, last, now), "tokens", exchange);
}

static Status refuse(const Payer *payer, const Account *account, QuotaRefusal refusal,
                     const char *cause, Moment now, HttpExchange *exchange, ApiError *error) {
    const char *name = tenants_limit_name(refusal.limit);
    bool is_budget = refusal.limit == LIMIT_TOKENS_PER_DAY || refusal.limit == LIMIT_COST_PER_MONTH;
    const char *code = is_budget && refusal.hopeless ? "insufficient_quota" : "rate_limit_exceeded";
    Status status = api_error_set(error, 429, code, "%s %s its %s of %.15g",
                                  account_describe(account->name).text, cause, name,
                                  account->policy->limits[refusal.limit]);
    error->param = name;
    error->retry_seconds = (int64_t)ceil(refusal.retry_seconds);
    describe_limits(payer, refusal.limit, now, exchange);
    if (refusal.hopeless) {
        http_add_header(exchange, "x-should-retry", "false");
    }
    return status;
}

static Status check_job(Service *service, const Caller *caller, const Deployment *deployment,
                        int32_t count, Charge demand, Moment now, HttpExchange *exchange,
                        ApiError *error) {
    TRY(admission_check_ledger(service, error));
    if (!has_room(service, caller->tenant, deployment, count)) {
        return admission_refuse_full(service, "max_queued_requests", "the queue is full", error);
    }
    const Payer *payer = &caller->payer;
    QuotaRefusal refusal;
    const Account *full = fits_own_queue(service, caller->tenant, count, &refusal)
                              ? payer_find_full(payer, demand, now, &refusal)
                              : &payer->accounts[0];
    return full == NULL ? STATUS_OK
                        : refuse(payer, full, refusal, "has no room for the request in", now,
                                 exchange, error);
}

Status admission_screen(Service *service, const Caller *caller, size_t bytes,
                        HttpExchange *exchange, ApiError *error) {
    Moment now = quota_now();
    Status status =
        check_job(service, caller, NULL, 1, (Charge){.tokens = 1}, now, exchange, error);
    for (const Account *account = caller->payer.accounts;
         status != STATUS_OK && account->quota != NULL; account++) {
        // Retry-After must last until the prompt fits, which may have a token for each byte.
        double most = fmin((double)bytes, account->policy->limits[LIMIT_TOKENS_PER_MINUTE]);
        QuotaRefusal refusal;
        if (!quota_fits(account->quota, account->policy, (Charge){.tokens = (int64_t)most}, now,
                        &refusal) &&
            error->param == tenants_limit_name(refusal.limit)) {
            error->retry_seconds = MAX(error->retry_seconds, (int64_t)ceil(refusal.retry_seconds));
        }
    }
    return status;
}

Status admission_check_budget(const Caller *caller, HttpExchange *exchange, ApiError *error) {
    Moment now = quota_now();
    for (const Account *account = caller->payer.accounts; account->quota != NULL; account++) {
        QuotaRefusal refusal;
        if (!quota_fits_budgets(account->quota, account->policy, (Charge){.tokens = 1}, now,
                                &refusal)) {
            return refuse(&caller->payer, account, refusal, "has spent", now, exchange, error);
        }
    }
    return STATUS_OK;
}

Status admission_check_allowance(Tenant *tenant, const Allowance *allowance, HttpExchange *exchange,
                                 ApiError *error) {
    Moment now = quota_now();
    double wait = allowance_wait(allowance, &tenant->policy, now.clock);
    if (wait <= MOST_WAIT_SECONDS) {
        return STATUS_OK;
    }
    const char *cause = allowance == &tenant->wasted
                            ? "has had more requests prepared in vain than is allowed by"
                            : "has made more calls that generate nothing than is allowed by";
    Payer payer = {{tenant_account(tenant)}};
    return refuse(&payer, payer.accounts, (QuotaRefusal){allowance->limit, wait, false}, cause, now,
                  exchange, error);
}

Status admission_request(Service *service, const Caller *caller, const Deployment *deployment,
                         int32_t count, Charge demand, HttpExchange *exchange, ApiError *error) {
    Moment now = quota_now();
    TRY(check_job(service, caller, deployment, count, demand, now, exchange, error));
    tenancy_admit(&service->tenancy, &caller->payer, demand);
    describe_limits(&caller->payer, LIMIT_COUNT, now, exchange);
    return STATUS_OK;
}
