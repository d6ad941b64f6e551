#include "server/pipeline/request_log.h"

#include <ctype.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "config/base/clock.h"
#include "config/base/memory.h"
#include "config/base/random.h"
#include "server/base/log_queue.h"

static const char id_header[] = "X-Request-Id";

static bool is_fit_id(const char *id) {
    size_t length = 0;
    while (id != NULL && isgraph((unsigned char)id[length])) {
        length++;
    }
    return length > 0 && length < REQUEST_ID_SIZE && id[length] == '\0';
}

RequestLog *request_log_open(const Settings *settings, HttpExchange *exchange) {
    RequestLog *entry = memory_allocate(1, sizeof *entry);
    *entry = (RequestLog){
        .log = &settings->log,
        .level = settings->disable_log_requests ? LOG_LEVEL_DEBUG : LOG_LEVEL_INFO,
        .holders = 1,
        .began = clock_seconds(),
    };
    snprintf(entry->method, sizeof entry->method, "%s", http_method(exchange));
    snprintf(entry->path, sizeof entry->path, "%s", http_path(exchange));
    const char *given = http_header(exchange, id_header);
    if (is_fit_id(given)) {
        snprintf(entry->id, sizeof entry->id, "%s", given);
    } else {
        char digits[16 + 1];
        random_word(RANDOM_HEX_DIGITS, digits, sizeof digits);
        snprintf(entry->id, sizeof entry->id, "req-%s", digits);
    }
    http_add_header(exchange, id_header, entry->id);
    return entry;
}

RequestLog *request_log_of(const HttpExchange *exchange) {
    return http_tag(exchange);
}

// The names are copied, since the line may outlast the model.
void request_log_name_model(RequestLog *entry, const ServedModel *model) {
    entry->model = memory_format("%s", model->base_name);
    entry->adapter = memory_format("%s", model->adapter_name != NULL ? model->adapter_name : "");
}

RequestLog *request_log_retain(RequestLog *entry) {
    entry->holders++;
    return entry;
}

static int64_t milliseconds_until(const RequestLog *entry, double time) {
    return llround(1000 * (time - entry->began));
}

static void write_line(const RequestLog *entry) {
    bool ran = entry->outcome != NULL;
    const LogField fields[] = {
        {"id", .text = entry->id},
        {"method", .text = entry->method},
        {"path", .text = entry->path},
        {"status", .number = entry->status, .is_number = entry->status != 0},
        {"error", .text = entry->error},
        {"limit", .text = entry->limit},
        {"tenant", .text = entry->tenant != NULL ? entry->tenant->name : NULL},
        {"key_id", .text = entry->key_id},
        {"model", .text = entry->model},
        {"adapter", .text = entry->adapter},
        {"reply_id", .text = entry->reply_id},
        {"outcome", .text = entry->outcome},
        {"prompt_tokens", .number = entry->tokens.prompt, .is_number = ran},
        {"cached_tokens", .number = entry->tokens.cached, .is_number = ran},
        {"completion_tokens", .number = entry->tokens.completion, .is_number = ran},
        {"first_token_ms", .number = milliseconds_until(entry, entry->first_token),
         .is_number = entry->first_token > 0},
        {"total_ms", .number = milliseconds_until(entry, clock_seconds()), .is_number = true},
    };
    Log log = log_queue_charge(entry->log,
                               entry->tenant != NULL ? entry->tenant->id : LOG_QUEUE_NO_TENANT);
    log_write_fields(&log, entry->level, "request", fields, COUNT_OF(fields));
}

void request_log_release(RequestLog *entry) {
    if (--entry->holders == 0) {
        write_line(entry);
        free(entry->model);
        free(entry->adapter);
        free(entry);
    }
}
