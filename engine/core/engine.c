// A running engine, from the client's side.
#include "engine/engine.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "config/base/clock.h"
#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "engine/core/step_loop.h"

struct Engine {
    const Settings *settings;
    atomic_int cache_resets;
    Mailbox mailbox;
    pthread_t thread;
};

static void *run_thread(void *argument) {
    Engine *engine = argument;
    step_loop_run(&engine->mailbox, &engine->settings->log);
    return NULL;
}

Status engine_open(const Settings *settings, EngineWake *wake, void *context, Engine **engine,
                   Error *error) {
    (void)error;
    Engine *opened = memory_allocate(1, sizeof *opened);
    opened->settings = settings;
    mailbox_init(&opened->mailbox, wake, context);
    INVARIANT(pthread_create(&opened->thread, NULL, run_thread, opened) == 0);
    *engine = opened;
    return STATUS_OK;
}

void engine_close(Engine *engine) {
    mailbox_send(&engine->mailbox, (Message){.kind = MESSAGE_CLOSE});
    pthread_join(engine->thread, NULL);
    mailbox_destroy(&engine->mailbox);
    free(engine);
}

EngineModel *engine_adopt(Engine *engine, const EngineParts *parts, const Settings *settings) {
    EngineModel *model = engine_model_create(engine, parts, settings);
    mailbox_send(&engine->mailbox, (Message){MESSAGE_ADD, .model = model});
    return model;
}

void engine_unload(EngineModel *model) {
    mailbox_send(&model->engine->mailbox, (Message){MESSAGE_REMOVE, .model = model});
}

// The old blocks are never found again, and are evicted as any others are.
void engine_reset_prefix_cache(Engine *engine) {
    engine->cache_resets++;
}

BlockKey engine_cache_key(const EngineModel *model) {
    return block_key_next(&model->key, &(int32_t){model->engine->cache_resets}, 1);
}

int32_t engine_tenant_max_tokens(const EngineModel *model, int32_t tenant) {
    double share = MIN(mailbox_max_kv_share(&model->engine->mailbox, tenant), 1);
    return groups_tokens_for(&model->parts.runner.groups,
                             (int32_t)(share * model->limits.block_count),
                             model->rules.info.max_model_len);
}

void engine_set_share(Engine *engine, TenantShare share) {
    mailbox_send(&engine->mailbox, (Message){MESSAGE_SHARE, .share = share});
}

void engine_submit(Engine *engine, Generation *const *generations, size_t count) {
    double now = clock_seconds();
    for (size_t i = 0; i < count; i++) {
        generations[i]->submitted_at = now;
        generation_retain(generations[i]);
    }
    mailbox_submit(&engine->mailbox, generations, count);
}

void engine_cancel(Engine *engine, Generation *generation) {
    generation_retain(generation);
    mailbox_send(&engine->mailbox, (Message){MESSAGE_CANCEL, .generation = generation});
}

size_t engine_take_events(Engine *engine, const EngineEvent **events) {
    return mailbox_take_events(&engine->mailbox, events);
}

SchedulerStats engine_stats(Engine *engine) {
    return mailbox_stats(&engine->mailbox);
}

ModelStats engine_model_stats(const EngineModel *model) {
    return mailbox_model_stats(&model->engine->mailbox, model);
}

SchedulerLoad engine_tenant_load(Engine *engine, int32_t tenant) {
    return mailbox_tenant_load(&engine->mailbox, tenant);
}

bool engine_is_idle(Engine *engine) {
    return mailbox_is_idle(&engine->mailbox);
}

const char *engine_failure(Engine *engine) {
    return mailbox_failure(&engine->mailbox);
}
