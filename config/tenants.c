#include "config/tenants.h"

#include <gnutls/crypto.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "config/base/date.h"
#include "config/base/field.h"
#include "config/base/memory.h"
#include "config/spelling.h"
#include "config/stored.h"

const OptionChoice tenants_roles[] = {
    {"user", ROLE_USER}, {"admin", ROLE_ADMIN}, {"gateway", ROLE_GATEWAY}, {0}};

static const char *const limit_names[LIMIT_COUNT + 1] = {
    [LIMIT_REQUESTS_PER_MINUTE] = "requests_per_minute",
    [LIMIT_TOKENS_PER_MINUTE] = "tokens_per_minute",
    [LIMIT_TOKENS_PER_DAY] = "tokens_per_day",
    [LIMIT_COST_PER_MONTH] = "cost_per_month",
    [LIMIT_MAX_RUNNING] = "max_running",
    [LIMIT_MAX_QUEUED] = "max_queued",
    [LIMIT_MAX_KV_SHARE] = "max_kv_share",
};

typedef enum {
    NUMBER_ANY,
    NUMBER_WHOLE,
    NUMBER_AMOUNT, // Of money.
} NumberKind;

typedef struct {
    double least, most;
    NumberKind kind;
} Range;

static const Range weight_range = {0.001, 1e6, NUMBER_ANY};
static const Range price_range = {0, MONEY_MOST_AMOUNT, NUMBER_AMOUNT};
static const Range limit_ranges[LIMIT_COUNT] = {
    [LIMIT_REQUESTS_PER_MINUTE] = {0, 1e14, NUMBER_WHOLE},
    [LIMIT_TOKENS_PER_MINUTE] = {0, 1e14, NUMBER_WHOLE},
    [LIMIT_TOKENS_PER_DAY] = {0, 1e14, NUMBER_WHOLE},
    [LIMIT_COST_PER_MONTH] = {0, MONEY_MOST_AMOUNT, NUMBER_AMOUNT},
    [LIMIT_MAX_RUNNING] = {1, 1e9, NUMBER_WHOLE},
    [LIMIT_MAX_QUEUED] = {0, 1e9, NUMBER_WHOLE},
    [LIMIT_MAX_KV_SHARE] = {0.0001, 1, NUMBER_ANY},
};

const char *tenants_limit_name(Limit limit) {
    return limit_names[limit];
}

TenantPolicy tenants_default_policy(void) {
    TenantPolicy policy = {.weight = 1};
    for (Limit limit = 0; limit < LIMIT_COUNT; limit++) {
        policy.limits[limit] = INFINITY;
    }
    return policy;
}

KeyDigest tenants_digest(Slice key) {
    KeyDigest digest;
    int result = gnutls_hash_fast(GNUTLS_DIG_SHA256, key.data, key.length, digest.bytes);
    INVARIANT(result == 0);
    return digest;
}

static Status check_text(const char *name, bool is_trimmed, Error *error) {
    size_t length = strlen(name);
    if (length == 0 || length >= TENANTS_NAME_SIZE) {
        return error_set(error, STATUS_INVALID, "must be 1 to %d bytes long",
                         TENANTS_NAME_SIZE - 1);
    }
    for (const char *cursor = name; *cursor != '\0';) {
        utf8proc_int32_t character = 0;
        utf8proc_ssize_t size = utf8proc_iterate((const uint8_t *)cursor, -1, &character);
        if (size < 0 || utf8proc_category(character) == UTF8PROC_CATEGORY_CC) {
            return error_set(error, STATUS_INVALID, "must be UTF-8 with no control character");
        }
        bool outermost = cursor == name || cursor[size] == '\0';
        if (is_trimmed && outermost && utf8proc_category(character) == UTF8PROC_CATEGORY_ZS) {
            return error_set(error, STATUS_INVALID, "must not begin or end with a space");
        }
        cursor += size;
    }
    return STATUS_OK;
}

Status tenants_check_name(const char *name, Error *error) {
    return check_text(name, true, error);
}

// `fields` ends with NULL. An unknown field is refused, since a misspelt limit would be no limit.
static Status check_fields(json_t *object, const char *const *fields, Error *error) {
    if (!json_is_object(object)) {
        return error_set(error, STATUS_INVALID, "must be an object");
    }
    FOR_EACH_MEMBER(key, value, object) {
        SpellingHint spelling = {.typed = key};
        for (const char *const *field = fields; *field != NULL; field++) {
            spelling_offer(&spelling, *field);
        }
        if (spelling.nearest == NULL || strcmp(spelling.nearest, key) != 0) {
            return spelling_refuse(&spelling, "field", error);
        }
    }
    return STATUS_OK;
}

// Leaves `*number` as it is if the field is absent.
static Status read_number(const json_t *object, const char *field, Range range, double *number,
                          Error *error) {
    const json_t *value = field_get(object, field);
    if (value == NULL) {
        return STATUS_OK;
    }
    *number = json_is_number(value) ? json_number_value(value) : NAN;
    bool in_range = *number >= range.least && *number <= range.most;
    if (in_range && (range.kind != NUMBER_WHOLE || *number == floor(*number)) &&
        (range.kind != NUMBER_AMOUNT || money_is_amount(*number))) {
        return STATUS_OK;
    }
    AUTO_FREE char *given = json_dumps(value, JSON_ENCODE_ANY | JSON_REAL_PRECISION(15));
    return error_set(error, STATUS_INVALID, "%s: must be a %s from %.15g to %.15g%s, not %.40s",
                     field, range.kind == NUMBER_WHOLE ? "whole number" : "number", range.least,
                     range.most, range.kind == NUMBER_AMOUNT ? " with at most 6 decimals" : "",
                     given);
}

static Status read_string(const json_t *object, const char *field, const char **text,
                          Error *error) {
    const json_t *value = field_get(object, field);
    *text = json_string_value(value);
    if (*text == NULL) {
        return error_set(error, STATUS_INVALID, "%s: %s", field,
                         value == NULL ? "is missing" : "must be a string");
    }
    return STATUS_OK;
}

static Status read_name(const json_t *object, const char *field, const char **name, Error *error) {
    const char *text = NULL;
    TRY(read_string(object, field, &text, error));
    TRY(error_wrap(error, tenants_check_name(text, error), "%s", field));
    *name = text;
    return STATUS_OK;
}

static Status read_list(const json_t *object, const char *field, json_t **list, Error *error) {
    *list = field_get(object, field);
    if (!json_is_array(*list)) {
        return error_set(error, STATUS_INVALID, "%s: %s", field,
                         *list == NULL ? "is missing" : "must be a list");
    }
    return STATUS_OK;
}

// Adds to the set `seen` a value of some kind, within some scope. False if it was there already.
static bool is_first(json_t *seen, const char *kind, const char *scope, Slice value) {
    AUTO_FREE Bytes key = {0};
    bytes_format(&key, "%s\n%s\n", kind, scope);
    bytes_append(&key, value.data, value.length);
    size_t before = json_object_size(seen);
    json_object_setn_new_nocheck(seen, key.data, key.length, json_null());
    return json_object_size(seen) > before;
}

// The limits from `count` on are refused.
static Status read_limits(json_t *object, Limit count, double *limits, Error *error) {
    TRY(check_fields(object, limit_names, error));
    for (Limit limit = 0; limit < LIMIT_COUNT; limit++) {
        if (limit >= count && field_get(object, limit_names[limit]) != NULL) {
            return error_set(error, STATUS_INVALID, "%s: is for a tenant, not for a key",
                             limit_names[limit]);
        }
        TRY(read_number(object, limit_names[limit], limit_ranges[limit], &limits[limit], error));
    }
    return STATUS_OK;
}

static Status read_policy(const json_t *object, Limit count, TenantPolicy *policy, Error *error) {
    *policy = tenants_default_policy();
    TRY(read_number(object, "weight", weight_range, &policy->weight, error));
    json_t *limits = field_get(object, "limits");
    return limits == NULL
               ? STATUS_OK
               : error_wrap(error, read_limits(limits, count, policy->limits, error), "limits");
}

static Status check_label(const json_t *object, Error *error) {
    const char *label = "";
    if (field_get(object, "label") != NULL) {
        TRY(read_string(object, "label", &label, error));
    }
    return *label == '\0' ? STATUS_OK : error_wrap(error, check_text(label, false, error), "label");
}

static Status read_expiry(const json_t *object, double *expires, Error *error) {
    const json_t *value = field_get(object, "expires");
    *expires = INFINITY;
    if (value == NULL ||
        (json_is_string(value) && date_parse_time(json_string_value(value), expires))) {
        return STATUS_OK;
    }
    AUTO_FREE char *given = json_dumps(value, JSON_ENCODE_ANY | JSON_ENSURE_ASCII);
    return error_set(error, STATUS_INVALID,
                     "expires: must be a date as 2027-06-01, or a time with its zone as "
                     "2027-06-01T09:30:00Z, not %.40s",
                     given);
}

static Status read_key(json_t *object, const char *tenant, json_t *seen, KeyEntry *key,
                       Error *error) {
    static const char *const fields[] = {"id",      "sha256", "role", "label",
                                         "expires", "limits", NULL};
    TRY(check_fields(object, fields, error));
    TRY(read_name(object, "id", &key->id, error));
    if (!is_first(seen, "id", tenant, slice_of(key->id))) {
        return error_set(error, STATUS_INVALID, "duplicate id '%s'", key->id);
    }
    const char *text = NULL;
    TRY(read_string(object, "sha256", &text, error));
    size_t size = sizeof key->digest;
    gnutls_datum_t digits = {(unsigned char *)text, (unsigned)strlen(text)};
    if (digits.size != 2 * size || gnutls_hex_decode(&digits, key->digest.bytes, &size) != 0) {
        // It is not quoted, since it may be the key itself.
        return error_set(error, STATUS_INVALID, "sha256: must be 64 hexadecimal digits");
    }
    if (!is_first(seen, "sha256", "", (Slice){(const char *)key->digest.bytes, size})) {
        return error_set(error, STATUS_INVALID, "duplicate sha256: '%s' repeats an earlier key",
                         key->id);
    }
    TRY(check_label(object, error));
    TRY(read_expiry(object, &key->expires, error));
    TRY(read_policy(object, LIMIT_QUOTA_COUNT, &key->policy, error));
    if (field_get(object, "role") == NULL) {
        return STATUS_OK;
    }
    TRY(read_string(object, "role", &text, error));
    const Option roles = {.choices = tenants_roles};
    return error_wrap(error, option_parse_enum(&roles, text, &key->role, error), "role");
}

static Status read_models(const json_t *object, json_t **models, Error *error) {
    if (field_get(object, "models") == NULL) {
        return STATUS_OK;
    }
    json_t *list = NULL;
    TRY(read_list(object, "models", &list, error));
    *models = json_object();
    for (size_t i = 0; i < json_array_size(list); i++) {
        const char *name = json_string_value(json_array_get(list, i));
        if (name == NULL || *name == '\0') {
            return error_set(error, STATUS_INVALID, "models[%zu]: must be a model's name", i);
        }
        json_object_set_new(*models, name, json_true());
    }
    return STATUS_OK;
}

static Status read_tenant(json_t *object, json_t *seen, TenantEntry *tenant, Error *error) {
    // The name comes first so that messages can use it, but a misspelt field explains more.
    Status named = read_name(object, "name", &tenant->name, error);
    static const char *const fields[] = {"name", "weight", "keys", "limits", "models", NULL};
    TRY(check_fields(object, fields, error));
    TRY(named);
    if (!is_first(seen, "name", "", slice_of(tenant->name))) {
        return error_set(error, STATUS_INVALID, "duplicate name");
    }
    TRY(read_policy(object, LIMIT_COUNT, &tenant->policy, error));
    TRY(read_models(object, &tenant->models, error));
    json_t *keys = NULL;
    TRY(read_list(object, "keys", &keys, error));
    tenant->key_count = json_array_size(keys);
    tenant->keys = memory_allocate(tenant->key_count, sizeof *tenant->keys);
    for (size_t i = 0; i < tenant->key_count; i++) {
        Status status =
            read_key(json_array_get(keys, i), tenant->name, seen, &tenant->keys[i], error);
        TRY(error_wrap(error, status, "keys[%zu]", i));
    }
    return STATUS_OK;
}

static Status read_price(json_t *object, Price *price, Error *error) {
    TRY(check_fields(object, (const char *[]){"input", "cached", "output", NULL}, error));
    if (field_get(object, "input") == NULL) {
        return error_set(error, STATUS_INVALID, "input: is missing");
    }
    double input = 0;
    TRY(read_number(object, "input", price_range, &input, error));
    double cached = input;
    TRY(read_number(object, "cached", price_range, &cached, error));
    double output = 0;
    TRY(read_number(object, "output", price_range, &output, error));
    *price = (Price){money_millionths(input), money_millionths(cached), money_millionths(output)};
    return STATUS_OK;
}

bool tenants_find_price(const json_t *prices, const char *model, Price *price) {
    json_t *object = field_get(prices, model);
    return object != NULL && read_price(object, price, &(Error){0}) == STATUS_OK;
}

static Status check_prices(json_t *prices, Error *error) {
    if (prices != NULL && !json_is_object(prices)) {
        return error_set(error, STATUS_INVALID, "must be an object, with a member for each model");
    }
    FOR_EACH_MEMBER(model, object, prices) {
        Status status = json_is_null(object) ? STATUS_OK : read_price(object, &(Price){0}, error);
        TRY(error_wrap(error, status, "'%s'", model));
    }
    return STATUS_OK;
}

static Status read_tenants(TenantsFile *file, Error *error) {
    static const char *const fields[] = {"version", "prices", "tenants", NULL};
    TRY(check_fields(file->document, fields, error));
    file->prices = field_get(file->document, "prices");
    TRY(error_wrap(error, check_prices(file->prices, error), "prices"));
    json_t *list = NULL;
    TRY(read_list(file->document, "tenants", &list, error));
    json_auto_t *seen = json_object();
    file->count = json_array_size(list);
    file->tenants = memory_allocate(file->count, sizeof *file->tenants);
    for (size_t i = 0; i < file->count; i++) {
        TenantEntry *tenant = &file->tenants[i];
        Status status = read_tenant(json_array_get(list, i), seen, tenant, error);
        TRY(tenant->name != NULL ? error_wrap(error, status, "tenant '%s'", tenant->name)
                                 : error_wrap(error, status, "tenants[%zu]", i));
    }
    return STATUS_OK;
}

Status tenants_parse(json_t *document, TenantsFile *file, Error *error) {
    *file = (TenantsFile){.document = document};
    Status status = read_tenants(file, error);
    if (status != STATUS_OK) {
        tenants_free(file);
    }
    return status;
}

Status tenants_read(const char *path, TenantsFile *file, Error *error) {
    *file = (TenantsFile){0};
    json_t *document = NULL;
    TRY(stored_read(path, TENANTS_VERSION, &document, error));
    return error_wrap(error, tenants_parse(document, file, error), "%s", path);
}

const TenantEntry *tenants_find(const TenantsFile *file, const char *name) {
    for (size_t i = 0; i < file->count; i++) {
        if (strcmp(file->tenants[i].name, name) == 0) {
            return &file->tenants[i];
        }
    }
    return NULL;
}

void tenants_free(TenantsFile *file) {
    for (size_t i = 0; i < file->count; i++) {
        free(file->tenants[i].keys);
        json_decref(file->tenants[i].models);
    }
    free(file->tenants);
    json_decref(file->document);
    *file = (TenantsFile){0};
}
