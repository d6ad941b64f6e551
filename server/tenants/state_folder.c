#include "server/tenants/state_folder.h"

#include <errno.h>
#include <libgen.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "config/base/memory.h"
#include "config/location.h"

bool state_folder_make(const char *path) {
    AUTO_FREE char *copy = memory_format("%s", path);
    for (char *slash = strchr(copy + 1, '/'); slash != NULL; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        mkdir(copy, S_IRWXU);
        *slash = '/';
    }
    return mkdir(path, S_IRWXU) == 0 || errno == EEXIST;
}

// NULL if the user has no home.
static char *folder_in_home(void) {
    const char *state = getenv("XDG_STATE_HOME");
    const char *home = getenv("HOME");
    if (state != NULL && state[0] == '/') {
        return memory_format("%s/pagoda", state);
    }
    return home != NULL ? memory_format("%s/.local/state/pagoda", home) : NULL;
}

static bool can_use(const char *folder) {
    AUTO_FREE char *copy = memory_format("%s", folder);
    return access(folder, W_OK) == 0 || (errno == ENOENT && access(dirname(copy), W_OK) == 0);
}

char *state_folder_choose(const Settings *settings) {
    const char *tenants = settings->tenants;
    if (settings->state_dir != NULL) {
        return memory_format("%s", settings->state_dir);
    }
    AUTO_FREE char *in_home = folder_in_home();
    if (tenants == NULL || location_is_url(tenants)) {
        return memory_format("%s", in_home != NULL ? in_home : "pagoda.state");
    }
    char *beside = memory_format("%s.state", tenants);
    if (can_use(beside) || in_home == NULL) {
        return beside;
    }
    free(beside);
    // After the file's whole path, since other servers' tenants may have the same names.
    AUTO_FREE char *current = tenants[0] == '/' ? NULL : getcwd(NULL, 0);
    return memory_format("%s%s/%s.state", in_home, current != NULL ? current : "", tenants);
}
