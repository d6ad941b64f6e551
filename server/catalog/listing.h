// The names that requests may give as their `model`, and what each stands for. A listing that is in
// force never changes, so the work pool may read one that its call holds. Only the loop's thread
// holds and releases.
#pragma once

#include "server/catalog/deployment.h"

// One name.
typedef struct {
    const char *name;
    const char *tenant; // The only one that may use it, or NULL.
    Deployment *deployment;
    uint64_t next_load; // If not 0, the load of its next version, which requests should wait for.
    bool is_ready;      // If not, requests wait for it.
    bool is_public;     // Every tenant may use it.
    bool is_added;      // It is an adapter that came by the route, and not by the settings.
    bool is_on_trial;   // Its first load has not ended.
} Offer;

typedef struct {
    int32_t holders;
    ARRAY_OF(Offer) offers;
    json_t *places; // Among them, by name.
} ModelListing;

#define FOR_EACH_OFFER(offer, listing)                                                             \
    for (Offer *offer = (listing)->offers.items;                                                   \
         offer != NULL && offer < (listing)->offers.items + (listing)->offers.count; offer++)

// Whom a listing is read for. Zeroed, that is someone with no key.
typedef struct {
    const char *tenant;
    json_t *models; // The set of those that the tenant may use, or NULL for all.
} Viewer;

ModelListing *listing_create(void);
ModelListing *listing_hold(ModelListing *listing);
void listing_release(ModelListing *listing);

// Copies the offer over any of its name, or else to the end, and holds its deployment.
void listing_put(ModelListing *listing, Offer offer);
// Releases `listing`, and returns another that lacks the name.
ModelListing *listing_without(ModelListing *listing, const char *name);
// NULL if there is none of that name.
const Offer *listing_get(const ModelListing *listing, const char *name);

bool offer_is_open_to(const Offer *offer, Viewer viewer);
// Whether it is ready, and under its deployment's own name.
bool offer_is_primary(const Offer *offer);

// Fails with the same 404 for a name that the viewer may not use as for one that does not exist.
// With no `name.data`, finds the viewer's first model, or its first of the best of `kinds`, a set
// of ModelKind, if it has any.
Status listing_find(const ModelListing *listing, Viewer viewer, Slice name, int kinds,
                    const Offer **found, ApiError *error);

// The replies of /v1/models/NAME, for an offer that is ready, and of /v1/models.
void offer_write(const Offer *offer, Bytes *out);
void listing_write(const ModelListing *listing, Viewer viewer, Bytes *out);
