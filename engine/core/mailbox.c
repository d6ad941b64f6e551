#include "engine/core/mailbox.h"

#include <stdlib.h>
#include <time.h>

#include "config/base/deadline.h"
#include "config/base/numbers.h"

enum {
    LONGEST_WAIT_SECONDS = 3600,
};

void mailbox_init(Mailbox *mailbox, EngineWake *wake, void *context) {
    *mailbox = (Mailbox){.wake = wake, .context = context};
    pthread_mutex_init(&mailbox->lock, NULL);
    pthread_cond_init(&mailbox->has_messages, NULL);
}

void mailbox_destroy(Mailbox *mailbox) {
    pthread_cond_destroy(&mailbox->has_messages);
    pthread_mutex_destroy(&mailbox->lock);
    event_list_free(&mailbox->taken);
    event_list_free(&mailbox->events);
    free(mailbox->messages.items);
    free(mailbox->tenants);
}

static MailboxTenant *find_tenant(Mailbox *mailbox, size_t id) {
    while (mailbox->tenant_count <= id) {
        MEMORY_APPEND(mailbox->tenants, mailbox->tenant_count, mailbox->tenant_capacity,
                      (MailboxTenant){.max_kv_share = 1});
    }
    return &mailbox->tenants[id];
}

double mailbox_max_kv_share(Mailbox *mailbox, int32_t tenant) {
    pthread_mutex_lock(&mailbox->lock);
    double share = find_tenant(mailbox, tenant)->max_kv_share;
    pthread_mutex_unlock(&mailbox->lock);
    return share;
}

void mailbox_send(Mailbox *mailbox, Message message) {
    pthread_mutex_lock(&mailbox->lock);
    ARRAY_APPEND(&mailbox->messages, message);
    if (message.kind == MESSAGE_SHARE) {
        find_tenant(mailbox, message.share.id)->max_kv_share = message.share.max_kv_share;
    }
    pthread_mutex_unlock(&mailbox->lock);
    pthread_cond_signal(&mailbox->has_messages);
}

void mailbox_submit(Mailbox *mailbox, Generation *const *generations, size_t count) {
    pthread_mutex_lock(&mailbox->lock);
    for (size_t i = 0; i < count; i++) {
        ARRAY_APPEND(&mailbox->messages, (Message){MESSAGE_SUBMIT, .generation = generations[i]});
    }
    pthread_mutex_unlock(&mailbox->lock);
    pthread_cond_signal(&mailbox->has_messages);
}

static void await_message(Mailbox *mailbox, double seconds) {
    struct timespec end = deadline_in(MIN(seconds, LONGEST_WAIT_SECONDS));
    mailbox->is_idle = true;
    pthread_cond_clockwait(&mailbox->has_messages, &mailbox->lock, CLOCK_MONOTONIC, &end);
    mailbox->is_idle = false;
}

void mailbox_receive(Mailbox *mailbox, double seconds, MessageList *messages) {
    MessageList empty = {.items = messages->items, .capacity = messages->capacity};
    pthread_mutex_lock(&mailbox->lock);
    if (seconds > 0 && mailbox->messages.count == 0) {
        await_message(mailbox, seconds);
    }
    *messages = mailbox->messages;
    mailbox->messages = empty;
    pthread_mutex_unlock(&mailbox->lock);
}

static void copy_figures(Mailbox *mailbox, EngineModel *model) {
    const Scheduler *scheduler = model->tracker.scheduler;
    model->stats = dispatcher_model_stats(model->queue);
    for (int32_t id = -1; (id = scheduler_next_tenant(scheduler, id)) >= 0;) {
        MailboxTenant *tenant = find_tenant(mailbox, id);
        if (tenant->published_in != mailbox->publications) {
            tenant->published_in = mailbox->publications;
            tenant->load = (SchedulerLoad){0};
        }
        scheduler_add_load(&tenant->load, scheduler_tenant_load(scheduler, id));
    }
}

void mailbox_publish(Mailbox *mailbox, const ModelList *models, const Dispatcher *dispatcher) {
    bool has_events = false;
    pthread_mutex_lock(&mailbox->lock);
    mailbox->stats = dispatcher_stats(dispatcher);
    mailbox->publications++;
    for (size_t i = 0; i < models->count; i++) {
        EngineModel *model = models->items[i];
        has_events |= model->tracker.events.count > 0;
        event_list_move(&model->tracker.events, &mailbox->events);
        copy_figures(mailbox, model);
    }
    pthread_mutex_unlock(&mailbox->lock);
    if (has_events) {
        mailbox->wake(mailbox->context);
    }
}

size_t mailbox_take_events(Mailbox *mailbox, const EngineEvent **events) {
    EventList *taken = &mailbox->taken;
    event_list_clear(taken);
    pthread_mutex_lock(&mailbox->lock);
    event_list_move(&mailbox->events, taken);
    pthread_mutex_unlock(&mailbox->lock);
    event_list_link(taken);
    *events = taken->events;
    return taken->count;
}

SchedulerStats mailbox_stats(Mailbox *mailbox) {
    pthread_mutex_lock(&mailbox->lock);
    SchedulerStats stats = mailbox->stats;
    pthread_mutex_unlock(&mailbox->lock);
    return stats;
}

ModelStats mailbox_model_stats(Mailbox *mailbox, const EngineModel *model) {
    pthread_mutex_lock(&mailbox->lock);
    ModelStats stats = model->stats;
    pthread_mutex_unlock(&mailbox->lock);
    return stats;
}

bool mailbox_is_idle(Mailbox *mailbox) {
    pthread_mutex_lock(&mailbox->lock);
    bool is_idle = mailbox->is_idle;
    pthread_mutex_unlock(&mailbox->lock);
    return is_idle;
}

SchedulerLoad mailbox_tenant_load(Mailbox *mailbox, int32_t tenant) {
    pthread_mutex_lock(&mailbox->lock);
    const MailboxTenant *found = find_tenant(mailbox, tenant);
    SchedulerLoad load =
        found->published_in == mailbox->publications ? found->load : (SchedulerLoad){0};
    pthread_mutex_unlock(&mailbox->lock);
    return load;
}

void mailbox_report_failure(Mailbox *mailbox, const Error *failure) {
    pthread_mutex_lock(&mailbox->lock);
    mailbox->failure = *failure;
    mailbox->has_failed = true;
    pthread_mutex_unlock(&mailbox->lock);
}

const char *mailbox_failure(Mailbox *mailbox) {
    pthread_mutex_lock(&mailbox->lock);
    bool has_failed = mailbox->has_failed;
    pthread_mutex_unlock(&mailbox->lock);
    return has_failed ? mailbox->failure.message : NULL;
}
