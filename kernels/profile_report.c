#include "kernels/profile_report.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>

#define NAME(constant, name) name,
static const char *const names[] = {FOR_EACH_ACTIVITY(NAME)};

Status report_open(Report *report, const char *path, const Device *device, Error *error) {
    *report = (Report){.trace = fopen(path, "we"), .device = device};
    if (report->trace == NULL) {
        return error_set(error, STATUS_INVALID, "--profile %s: %s", path, strerror(errno));
    }
    fputs("[", report->trace);
    return STATUS_OK;
}

static double least_seconds(const Device *device, Work work) {
    double for_bytes = device->peak_bandwidth > 0 ? work.bytes / device->peak_bandwidth : 0;
    return fmax(for_bytes,
                device->peak_arithmetic > 0 ? work.operations / device->peak_arithmetic : 0);
}

void report_add(Report *report, const TimedSpan *span, double start, double seconds) {
    Total *total = &report->totals[span->activity];
    total->calls++;
    total->seconds += seconds;
    total->least_seconds += least_seconds(report->device, span->work);
    total->work = work_add(total->work, span->work);
    if (span->activity == ACTIVITY_IDLE || report->events >= REPORT_MOST_EVENTS) {
        return;
    }
    fprintf(report->trace,
            "%s\n{\"name\":\"%s\",\"ph\":\"X\",\"pid\":1,\"tid\":1,\"ts\":%.3f,\"dur\":%.3f,"
            "\"args\":{\"rows\":%d,\"bytes\":%.0f,\"operations\":%.0f}}",
            report->events++ > 0 ? "," : "", names[span->activity], 1e6 * start, 1e6 * seconds,
            span->rows, span->work.bytes, span->work.operations);
}

static void print_total(FILE *table, const char *name, const Total *total, double all_seconds) {
    fprintf(table, "%-20s %9" PRId64 " %11.3f %6.1f%% %9.1f %9.2f", name, total->calls,
            1e3 * total->seconds, 100 * total->seconds / all_seconds,
            total->work.bytes / total->seconds / 1e9,
            total->work.operations / total->seconds / 1e12);
    if (total->least_seconds > 0) {
        fprintf(table, " %8.0f%%", 100 * total->least_seconds / total->seconds);
    }
    fputs("\n", table);
}

void report_close(Report *report, FILE *table) {
    double all_seconds = 0;
    for (int32_t i = 0; i < ACTIVITY_COUNT; i++) {
        all_seconds += report->totals[i].seconds;
    }
    fprintf(table, "%-20s %9s %11s %7s %9s %9s %9s\n", "operation", "calls", "ms", "share", "GB/s",
            "TFLOP/s", "of peak");
    for (int32_t i = 0; i < ACTIVITY_COUNT; i++) {
        if (report->totals[i].seconds > 0) {
            print_total(table, names[i], &report->totals[i], all_seconds);
        }
    }
    fputs("\n]\n", report->trace);
    bool has_failed = ferror(report->trace);
    if (fclose(report->trace) != 0 || has_failed) {
        fprintf(table, "The trace could not be written in full: %s\n", strerror(errno));
    } else if (report->events == REPORT_MOST_EVENTS) {
        fprintf(table, "The trace ends after %d events.\n", REPORT_MOST_EVENTS);
    }
}
