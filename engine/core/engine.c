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
    SharedDevices shared;
    atomic_int cache_resets;
    atomic_int model_count;
    Mailbox mailbox;
    pthread_t thread;
    pthread_mutex_t load_lock;
    size_t granted_bytes; // To the model that is loading.
};

static void *run_thread(void *argument) {
    Engine *engine = argument;
    step_loop_run(&engine->mailbox, &engine->shared, &engine->settings->log);
    return NULL;
}

static Status ask(Engine *engine, LoadRequest request) {
    sem_init(&request.answered, 0, 0);
    mailbox_send(&engine->mailbox, (Message){MESSAGE_LOAD, .load = &request});
    while (sem_wait(&request.answered) != 0) {
    }
    sem_destroy(&request.answered);
    return request.status;
}

static Status grant(void *context, size_t bytes, Error *error) {
    Engine *engine = context;
    if (bytes > engine->granted_bytes) {
        TRY(ask(engine, (LoadRequest){.bytes = bytes, .error = error}));
        engine->granted_bytes = bytes;
    }
    return STATUS_OK;
}

Engine *engine_start(const SharedDevices *shared, const Settings *settings, EngineWake *wake,
                     void *context) {
    Engine *engine = memory_allocate(1, sizeof *engine);
    engine->settings = settings;
    engine->shared = *shared;
    engine->shared.grant = grant;
    engine->shared.context = engine;
    pthread_mutex_init(&engine->load_lock, NULL);
    mailbox_init(&engine->mailbox, wake, context);
    INVARIANT(pthread_create(&engine->thread, NULL, run_thread, engine) == 0);
    return engine;
}

Status engine_open(const Settings *settings, EngineWake *wake, void *context, Engine **engine,
                   Error *error) {
    SharedDevices shared = {0};
    Status status = shared_open(&shared, settings, error);
    if (status != STATUS_OK) {
        shared_close(&shared);
        return status;
    }
    *engine = engine_start(&shared, settings, wake, context);
    return STATUS_OK;
}

void engine_close(Engine *engine) {
    mailbox_send(&engine->mailbox, (Message){.kind = MESSAGE_CLOSE});
    pthread_join(engine->thread, NULL);
    mailbox_destroy(&engine->mailbox);
    pthread_mutex_destroy(&engine->load_lock);
    shared_close(&engine->shared);
    free(engine);
}

SharedDevices *engine_begin_load(Engine *engine) {
    pthread_mutex_lock(&engine->load_lock);
    engine->granted_bytes = 0;
    return &engine->shared;
}

bool engine_has_models(const Engine *engine) {
    return engine->model_count > 0;
}

void engine_abandon_load(Engine *engine, EngineParts *parts) {
    engine_parts_free(parts);
    Error unused;
    ask(engine, (LoadRequest){.bytes = 0, .error = &unused});
    pthread_mutex_unlock(&engine->load_lock);
}

Status engine_end_load(Engine *engine, EngineParts *parts, const Settings *settings,
                       EngineModel **model, Error *error) {
    Status status = runner_finish(&parts->runner, error);
    if (status != STATUS_OK) {
        engine_abandon_load(engine, parts);
        return status;
    }
    runner_join(&parts->runner, true);
    EngineModel *created = engine_model_create(engine, parts, settings);
    engine->model_count++;
    status = ask(engine, (LoadRequest){.model = created, .error = error});
    if (status == STATUS_OK) {
        *model = created;
    } else {
        engine_unload(created);
    }
    pthread_mutex_unlock(&engine->load_lock);
    return status;
}

void engine_unload(EngineModel *model) {
    Engine *engine = model->engine;
    engine->model_count--;
    mailbox_send(&engine->mailbox, (Message){MESSAGE_UNLOAD, .model = model});
}

// The old blocks are never found again, and are evicted as any others are.
void engine_reset_prefix_cache(Engine *engine) {
    engine->cache_resets++;
}

BlockKey engine_cache_key(const EngineModel *model) {
    return block_key_next(&model->key, &(int32_t){model->engine->cache_resets}, 1);
}

int32_t engine_tenant_max_tokens(const EngineModel *model, int32_t tenant) {
    double share = model->limits.is_encoder
                       ? 1
                       : MIN(mailbox_max_kv_share(&model->engine->mailbox, tenant), 1);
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
