// Prometheus's text format.
#pragma once

#include <stdint.h>

#include "config/base/bytes.h"

enum {
    HISTOGRAM_MAX_BOUNDS = 32,
};

typedef struct {
    const double *bounds;                  // Rising, and ended by INFINITY. Someone else owns them.
    uint64_t counts[HISTOGRAM_MAX_BOUNDS]; // Of values above the bound before, and at most this.
    double sum;
} Histogram;

void histogram_observe(Histogram *histogram, double value);

// Appends `name="value"` to a list of labels. Whatever the value holds stays inside the quotes.
void prometheus_add_label(Bytes *labels, const char *name, const char *value);

// Goes once before the series of one name.
void prometheus_write_family(Bytes *page, const char *name, const char *type, const char *help);
void prometheus_write_value(Bytes *page, const char *name, const Bytes *labels, double value);
void prometheus_write_histogram(Bytes *page, const char *name, const Bytes *labels,
                                const Histogram *histogram);
