#include "server/tenants/tenants_store.h"

#include <errno.h>
#include <sys/stat.h>

#include "config/base/memory.h"
#include "config/location.h"
#include "config/stored.h"
#include "server/tenants/postgres_tenants.h"

Status tenants_store_read(const char *location, TenantsFile *file, Error *error) {
    return location_is_url(location) ? postgres_tenants_read(location, file, error)
                                     : tenants_read(location, file, error);
}

static bool is_blank(const char *path) {
    struct stat details;
    return stat(path, &details) == 0 ? S_ISREG(details.st_mode) && details.st_size == 0
                                     : errno == ENOENT;
}

Status tenants_store_edit(const char *location, TenantsEdit *edit, TenantsFile *file,
                          Error *error) {
    if (location_is_url(location)) {
        return postgres_tenants_edit(location, edit, file, error);
    }
    *file = (TenantsFile){0};
    AUTO(stored_unlock) StoredLock lock = {0};
    TRY(stored_lock(location, &lock, error));
    if (!tenants_edit_may_begin(edit) || !is_blank(lock.path)) {
        TRY(tenants_read(lock.path, file, error));
    }
    TRY(error_wrap(error, stored_check_writable(&lock, error), "%s", location));
    TRY(tenants_edit_apply(edit, file, error));
    return edit->record != NULL
               ? stored_replace_with_record(&lock, file->document, edit->record, error)
               : STATUS_OK;
}

Status tenants_store_changes(const char *location, json_t **changes, Error *error) {
    return location_is_url(location)
               ? postgres_tenants_changes(location, TENANTS_STORE_MOST_CHANGES, changes, error)
               : stored_read_records(location, TENANTS_STORE_MOST_CHANGES, changes, error);
}
