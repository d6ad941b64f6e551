#include "server/tenants/listing.h"

#include "config/base/field.h"
#include "config/tenants_edit.h"
#include "server/tenants/account.h"

static const char last_used[] = "last_used";

json_t *listing_of_tenant(const TenantsFile *file, const TenantEntry *tenant, const json_t *uses) {
    const json_t *tenants = json_object_get(file->document, "tenants");
    size_t place = (size_t)(tenant - file->tenants);
    json_t *shown = tenants_without_digests(json_array_get(tenants, place));
    for (size_t i = 0; i < tenant->key_count; i++) {
        const KeyEntry *entry = &tenant->keys[i];
        json_t *key = json_array_get(json_object_get(shown, "keys"), i);
        json_t *time = json_object_get(uses, account_name_of_key(tenant->name, entry->id).text);
        json_object_set_new(key, "role", json_string(tenants_roles[entry->role].word));
        json_object_set(key, last_used, time != NULL ? time : json_null());
    }
    return shown;
}

json_t *listing_of_tenants(const TenantsFile *file, const json_t *uses) {
    json_t *data = json_array();
    for (size_t i = 0; i < file->count; i++) {
        json_array_append_new(data, listing_of_tenant(file, &file->tenants[i], uses));
    }
    return data;
}

static double amount_of(int64_t millionths) {
    return (double)millionths / 1e6;
}

json_t *listing_of_price(const TenantsFile *file, const char *model) {
    Price price;
    return tenants_find_price(file->prices, model, &price)
               ? json_pack("{sssfsfsf}", "model", model, "input", amount_of(price.input), "cached",
                           amount_of(price.cached), "output", amount_of(price.output))
               : NULL;
}

json_t *listing_of_prices(const TenantsFile *file) {
    json_t *data = json_array();
    FOR_EACH_MEMBER(model, object, file->prices) {
        json_array_append_new(data, listing_of_price(file, model));
    }
    return data;
}

void listing_forget(json_t *fields, const char *model) {
    if (model != NULL && field_is_text(json_object_get(fields, "model"), model)) {
        json_object_del(fields, "model");
    }
    json_object_del(fields, last_used);
    const json_t *keys = json_object_get(fields, "keys");
    for (size_t i = 0; i < json_array_size(keys); i++) {
        json_object_del(json_array_get(keys, i), last_used);
    }
}
