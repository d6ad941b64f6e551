// What --usage-db and --tenants name: a file, or a database. A database's URL may hold a password,
// so no message may quote a location but through location_name.
#pragma once

#include <stdbool.h>

// True also of what is only meant as one, such as jdbc:postgresql://..., which must not be taken
// for a file's name and then shown.
bool location_is_url(const char *location);

// A file's path, or fixed words for a URL.
const char *location_name(const char *location);
