// All that passes between the client's thread and the engine's: messages one way, events and
// figures the other. The lock is held only to copy or swap them, never across a step.
#pragma once

#include <pthread.h>

#include "config/base/memory.h"
#include "engine/core/event_list.h"
#include "scheduler/scheduler.h"

typedef enum {
    MESSAGE_SUBMIT,
    MESSAGE_CANCEL,
    MESSAGE_POLICY, // Has no generation.
    MESSAGE_CLOSE,  // Has no generation.
} MessageKind;

typedef struct {
    MessageKind kind;
    Generation *generation;
    int32_t tenant; // With `policy`, for MESSAGE_POLICY.
    SchedulerPolicy policy;
} Message;

typedef ARRAY_OF(Message) MessageList;

typedef struct {
    int32_t max_blocks; // As last sent.
    SchedulerLoad load;
    uint64_t published_in; // Its load is zero unless this is the latest publication.
} MailboxTenant;

typedef struct {
    EngineWake *wake;
    void *context;
    EventList taken; // The client's.

    pthread_mutex_t lock; // Guards the rest.
    pthread_cond_t has_messages;
    MessageList messages;
    EventList events;
    SchedulerStats stats;
    uint64_t publications;
    MailboxTenant *tenants; // By id.
    size_t tenant_count;
    size_t tenant_capacity;
    bool has_failed;
    Error failure;
} Mailbox;

void mailbox_init(Mailbox *mailbox, EngineWake *wake, void *context);
void mailbox_destroy(Mailbox *mailbox);

// For the client.
void mailbox_send(Mailbox *mailbox, Message message);
// A MESSAGE_SUBMIT for each. One mailbox_receive gets them all.
void mailbox_submit(Mailbox *mailbox, Generation *const *generations, size_t count);
// Of the tenant's last policy, or INT32_MAX. For any thread.
int32_t mailbox_max_blocks(Mailbox *mailbox, int32_t tenant);
size_t mailbox_take_events(Mailbox *mailbox, const EngineEvent **events);
SchedulerStats mailbox_stats(Mailbox *mailbox);
SchedulerLoad mailbox_tenant_load(Mailbox *mailbox, int32_t tenant);
const char *mailbox_failure(Mailbox *mailbox);

// For the engine. Replaces `messages` with the new ones; with `wait`, there is at least one.
void mailbox_receive(Mailbox *mailbox, bool wait, MessageList *messages);
// Empties `events`. They arrive together with figures that already reflect them.
void mailbox_publish(Mailbox *mailbox, EventList *events, const Scheduler *scheduler);
void mailbox_report_failure(Mailbox *mailbox, const Error *failure);
