#include "config/cores.h"

#include <math.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "config/base/file.h"
#include "config/base/memory.h"

enum {
    KERNEL_FILE_LIMIT = 1 << 16,
};

// The number at `position` among the file's words, or 0 if there is none.
static double read_number(const char *folder, const char *name, int position) {
    AUTO_FREE char *path = memory_format("%s/%s", folder, name);
    AUTO_FREE Bytes text = {0};
    double number = 0;
    if (file_read_text(path, KERNEL_FILE_LIMIT, &text, &(Error){0}) == STATUS_OK) {
        char *cursor = text.data;
        for (int word = 0; word <= position; word++) {
            number = strtod(cursor, &cursor);
        }
    }
    return number;
}

// No quota is "max" in version 2 of cgroups, and -1 in version 1.
static double folder_quota(const char *folder) {
    double quota = read_number(folder, "cpu.max", 0);
    if (quota > 0) {
        return quota / read_number(folder, "cpu.max", 1);
    }
    quota = read_number(folder, "cpu.cfs_quota_us", 0);
    return quota > 0 ? quota / read_number(folder, "cpu.cfs_period_us", 0) : INFINITY;
}

double cores_quota(const char *mount, const char *path) {
    AUTO_FREE char *folder = memory_format("%s%s", mount, path);
    double least = folder_quota(folder);
    for (char *slash; (slash = strrchr(folder + strlen(mount), '/')) != NULL;) {
        *slash = '\0';
        least = fmin(least, folder_quota(folder));
    }
    return least;
}

// Each line of /proc/self/cgroup is "number:controllers:path". Version 2 names no controllers.
static double own_quota(void) {
    AUTO_FREE Bytes text = {0};
    double least = INFINITY;
    file_read_text("/proc/self/cgroup", KERNEL_FILE_LIMIT, &text, &(Error){0});
    for (char *rest = text.data; rest != NULL;) {
        char *path = strsep(&rest, "\n");
        strsep(&path, ":");
        const char *controllers = strsep(&path, ":");
        if (path != NULL) {
            AUTO_FREE char *mount = memory_format("/sys/fs/cgroup/%s", controllers);
            least = fmin(least, cores_quota(mount, path));
        }
    }
    return least;
}

int32_t cores_available(void) {
    cpu_set_t mask;
    long cores = sched_getaffinity(0, sizeof mask, &mask) == 0 ? CPU_COUNT(&mask)
                                                               : sysconf(_SC_NPROCESSORS_ONLN);
    // Rounded down: a step waits for its slowest thread, so one that is throttled stalls them all.
    return (int32_t)fmax(1, fmin((double)cores, floor(own_quota())));
}
