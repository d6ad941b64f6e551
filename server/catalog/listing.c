#include "server/catalog/listing.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "server/base/json_text.h"

ModelListing *listing_create(void) {
    ModelListing *listing = memory_allocate(1, sizeof *listing);
    listing->places = json_object();
    return listing_hold(listing);
}

ModelListing *listing_hold(ModelListing *listing) {
    listing->holders++;
    return listing;
}

static void free_offer(const Offer *offer) {
    free((char *)offer->name);
    free((char *)offer->tenant);
    deployment_release(offer->deployment);
}

void listing_release(ModelListing *listing) {
    if (listing == NULL || --listing->holders > 0) {
        return;
    }
    FOR_EACH_OFFER(offer, listing) {
        free_offer(offer);
    }
    free(listing->offers.items);
    json_decref(listing->places);
    free(listing);
}

static Offer *look_up(const ModelListing *listing, Slice name) {
    const json_t *place = json_object_getn(listing->places, name.data, name.length);
    return place != NULL ? &listing->offers.items[json_integer_value(place)] : NULL;
}

const Offer *listing_get(const ModelListing *listing, const char *name) {
    return look_up(listing, slice_of(name));
}

static const char *copy_text(const char *text) {
    return text != NULL ? memory_format("%s", text) : NULL;
}

void listing_put(ModelListing *listing, Offer offer) {
    offer.name = copy_text(offer.name);
    offer.tenant = copy_text(offer.tenant);
    deployment_hold(offer.deployment);
    Offer *earlier = look_up(listing, slice_of(offer.name));
    if (earlier != NULL) {
        free_offer(earlier);
        *earlier = offer;
        return;
    }
    json_object_set_new_nocheck(listing->places, offer.name,
                                json_integer((json_int_t)listing->offers.count));
    ARRAY_APPEND(&listing->offers, offer);
}

ModelListing *listing_without(ModelListing *listing, const char *name) {
    ModelListing *rest = listing_create();
    FOR_EACH_OFFER(offer, listing) {
        if (strcmp(offer->name, name) != 0) {
            listing_put(rest, *offer);
        }
    }
    listing_release(listing);
    return rest;
}

// A model's name grants its aliases and adapters too. Any other name grants only itself.
bool offer_is_open_to(const Offer *offer, Viewer viewer) {
    if (viewer.tenant == NULL) {
        return offer->is_public;
    }
    if (offer->tenant != NULL && strcmp(offer->tenant, viewer.tenant) != 0) {
        return false;
    }
    return viewer.models == NULL || json_object_get(viewer.models, offer->name) != NULL ||
           json_object_get(viewer.models, deployment_model(offer->deployment)->name) != NULL;
}

bool offer_is_primary(const Offer *offer) {
    return offer->is_ready && strcmp(offer->name, offer->deployment->name) == 0;
}

// A request that names none would rather not wait for a download, nor get an adapter.
static int32_t rank_of(const Offer *offer, int kinds) {
    if (!offer->is_ready) {
        return 1;
    }
    int fit = kinds != 0 ? kinds & (int)served_model_kind(&offer->deployment->served) : 1;
    return fit > 0 ? 2 * fit + (offer->deployment->base == NULL) : 0;
}

static const Offer *find_first(const ModelListing *listing, Viewer viewer, int kinds) {
    const Offer *best = NULL;
    int32_t best_rank = -1;
    FOR_EACH_OFFER(offer, listing) {
        int32_t rank = rank_of(offer, kinds);
        if (rank > best_rank && offer_is_open_to(offer, viewer)) {
            best = offer;
            best_rank = rank;
        }
    }
    return best;
}

static Status refuse(const ModelListing *listing, Viewer viewer, ApiError *error) {
    const Offer *first = find_first(listing, viewer, 0);
    bool has_more = false;
    FOR_EACH_OFFER(offer, listing) {
        has_more = has_more || (offer != first && offer_is_open_to(offer, viewer));
    }
    Status status =
        first == NULL
            ? api_error_set(error, 404, "model_not_found", "model: there is none for this caller")
            : api_error_set(error, 404, "model_not_found", "model: this server has only \"%s\"%s",
                            first->name, has_more ? " and the others in /v1/models" : "");
    error->param = "model";
    return status;
}

Status listing_find(const ModelListing *listing, Viewer viewer, Slice name, int kinds,
                    const Offer **found, ApiError *error) {
    const Offer *offer =
        name.data != NULL ? look_up(listing, name) : find_first(listing, viewer, kinds);
    if (offer == NULL || !offer_is_open_to(offer, viewer)) {
        return refuse(listing, viewer, error);
    }
    *found = offer;
    return STATUS_OK;
}

void offer_write(const Offer *offer, Bytes *out) {
    static const char *const kinds[] = {[MODEL_GENERATOR] = "generator",
                                        [MODEL_EMBEDDER] = "embedder",
                                        [MODEL_RERANKER] = "reranker",
                                        [MODEL_CLASSIFIER] = "classifier"};
    const ServedModel *model = &offer->deployment->served;
    json_text_literal(out, "{\"object\":\"model\",\"id\":");
    json_text_string(out, slice_of(offer->name));
    json_text_literal(out, ",\"root\":");
    json_text_string(out, slice_of(model->root));
    bytes_format(out, ",\"kind\":\"%s\"", kinds[served_model_kind(model)]);
    if (strcmp(offer->name, offer->deployment->name) != 0) {
        json_text_literal(out, ",\"alias_of\":");
        json_text_string(out, slice_of(offer->deployment->name));
    }
    if (model->adapter_name != NULL) {
        json_text_literal(out, ",\"parent\":");
        json_text_string(out, slice_of(model->base_name));
    }
    bytes_format(out, ",\"created\":%" PRId64 ",\"owned_by\":\"pagoda\",\"max_model_len\":%d}",
                 model->loaded, model->info->max_model_len);
}

void listing_write(const ModelListing *listing, Viewer viewer, Bytes *out) {
    json_text_literal(out, "{\"object\":\"list\",\"data\":[");
    size_t start = out->length;
    FOR_EACH_OFFER(offer, listing) {
        if (offer->is_ready && offer_is_open_to(offer, viewer)) {
            bytes_append(out, ",", out->length > start);
            offer_write(offer, out);
        }
    }
    json_text_literal(out, "]}");
}
