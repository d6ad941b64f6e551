// All that passes between the client's thread and the engine's: messages one way, events and
// figures the other. The lock is held only to copy or swap them, never across a step.
#pragma once

#include <pthread.h>
#include <semaphore.h>

#include "config/base/memory.h"
#include "engine/core/model.h"

typedef enum {
    MESSAGE_SUBMIT, // With a generation.
    MESSAGE_CANCEL, // With a generation.
    MESSAGE_SHARE,
    MESSAGE_LOAD,
    MESSAGE_UNLOAD, // With a model.
    MESSAGE_MOVED,  // The mover has ended a transfer.
    MESSAGE_WAKE,   // The offloader has something to go on with.
    MESSAGE_CLOSE,
} MessageKind;

// What the thread that is loading a model waits for: room for so many bytes, or, once there is a
// model, for it to be ready.
typedef struct {
    size_t bytes;
    EngineModel *model;
    Status status;
    Error *error;
    sem_t answered;
} LoadRequest;

typedef struct {
    MessageKind kind;
    union {
        Generation *generation;
        EngineModel *model;
        LoadRequest *load;
        TenantShare share;
    };
} Message;

typedef ARRAY_OF(Message) MessageList;

typedef struct {
    double max_kv_share; // As last sent.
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
    bool is_idle; // The engine is waiting for a message.
    bool has_failed;
    Error failure;
} Mailbox;

void mailbox_init(Mailbox *mailbox, EngineWake *wake, void *context);
void mailbox_destroy(Mailbox *mailbox);

// For the client.
void mailbox_send(Mailbox *mailbox, Message message);
// A MESSAGE_SUBMIT for each. One mailbox_receive gets them all.
void mailbox_submit(Mailbox *mailbox, Generation *const *generations, size_t count);
// Of the tenant's last share. For any thread.
double mailbox_max_kv_share(Mailbox *mailbox, int32_t tenant);
size_t mailbox_take_events(Mailbox *mailbox, const EngineEvent **events);
SchedulerStats mailbox_stats(Mailbox *mailbox);
ModelStats mailbox_model_stats(Mailbox *mailbox, const EngineModel *model);
bool mailbox_is_idle(Mailbox *mailbox);
SchedulerLoad mailbox_tenant_load(Mailbox *mailbox, int32_t tenant);
const char *mailbox_failure(Mailbox *mailbox);

// For the engine. Replaces `messages` with the new ones, and waits up to `seconds` for one.
void mailbox_receive(Mailbox *mailbox, double seconds, MessageList *messages);
// Empties the models' events. They arrive together with figures that already reflect them.
void mailbox_publish(Mailbox *mailbox, const ModelList *models, const Dispatcher *dispatcher);
void mailbox_report_failure(Mailbox *mailbox, const Error *failure);
