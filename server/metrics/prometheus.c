#include "server/metrics/prometheus.h"

#include <inttypes.h>
#include <math.h>

void histogram_observe(Histogram *histogram, double value) {
    size_t bucket = 0;
    while (value > histogram->bounds[bucket]) {
        bucket++;
    }
    histogram->counts[bucket]++;
    histogram->sum += value;
}

void prometheus_add_label(Bytes *labels, const char *name, const char *value) {
    bytes_format(labels, "%s%s=\"", labels->length > 0 ? "," : "", name);
    for (; *value != '\0'; value++) {
        if (*value == '\\' || *value == '"' || *value == '\n') {
            bytes_append(labels, "\\", 1);
        }
        bytes_append(labels, *value == '\n' ? "n" : value, 1);
    }
    bytes_append(labels, "\"", 1);
}

void prometheus_write_family(Bytes *page, const char *name, const char *type, const char *help) {
    bytes_format(page, "# HELP %s %s\n# TYPE %s %s\n", name, help, name, type);
}

void prometheus_write_value(Bytes *page, const char *name, const Bytes *labels, double value) {
    bytes_format(page, "%s{%s} %.15g\n", name, labels->data, value);
}

void prometheus_write_histogram(Bytes *page, const char *name, const Bytes *labels,
                                const Histogram *histogram) {
    uint64_t total = 0;
    size_t bucket = 0;
    for (; !isinf(histogram->bounds[bucket]); bucket++) {
        double bound = histogram->bounds[bucket];
        total += histogram->counts[bucket];
        // A label is matched as text, so a whole bound ends in ".0", as it does in vLLM.
        bytes_format(page, "%s_bucket{%s,le=\"%.15g%s\"} %" PRIu64 "\n", name, labels->data, bound,
                     bound == floor(bound) ? ".0" : "", total);
    }
    total += histogram->counts[bucket];
    bytes_format(page, "%s_bucket{%s,le=\"+Inf\"} %" PRIu64 "\n", name, labels->data, total);
    bytes_format(page, "%s_count{%s} %" PRIu64 "\n", name, labels->data, total);
    bytes_format(page, "%s_sum{%s} %.15g\n", name, labels->data, histogram->sum);
}
