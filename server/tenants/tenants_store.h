// Where the tenants' document is kept, with the record of its changes. `location` is the value of
// --tenants. Each call waits for the disk or the network.
#pragma once

#include "config/tenants_edit.h"

enum {
    TENANTS_STORE_MOST_CHANGES = 1000, // That are read at once.
};

// Leaves `file` empty if it fails.
Status tenants_store_read(const char *location, TenantsFile *file, Error *error);

// Applies the edit and keeps its record, while other edits wait. STATUS_UNSUPPORTED if the store
// may not be changed, with the reason. `*file` becomes the result, which the caller frees.
Status tenants_store_edit(const char *location, TenantsEdit *edit, TenantsFile *file, Error *error);

// Gives a list of the latest records, oldest first, which the caller releases.
Status tenants_store_changes(const char *location, json_t **changes, Error *error);
