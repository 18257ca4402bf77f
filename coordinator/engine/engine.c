#include <math.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "coordinator/engine/engine_parts.h"

gl_scheduler_config gl_engine_scheduler_config(const gl_cluster *cluster,
                                               const gl_tokenizer *tokenizer, bool prefix_cache) {
    const gl_model_info *model = gl_model_describe(cluster->sizing.model);
    return (gl_scheduler_config){
        .stages = cluster->layout.stages,
        .lanes = cluster->layout.lanes,
        .pages = cluster->pages,
        .state_slots = cluster->state_slots,
        .max_batch_tokens = cluster->sizing.max_batch_tokens,
        .max_sequences = cluster->sizing.max_sequences,
        .history = model->history,
        .max_seen_tokens = gl_most_seen_tokens(model, cluster->sizing.max_sequences,
                                               gl_sizing_longest(&cluster->sizing)),
        .read_ahead = cluster->layout.tables == GL_TABLES_DISK,
        .attention = gl_weigh_attention(cluster->sizing.costs, cluster->sizing.gpus),
        .speech_model = gl_hears_speech(model) ? model : NULL,
        .prefix_cache = prefix_cache,
        .tokenizer = tokenizer,
    };
}

gl_scheduler *gl_engine_create_scheduler(const gl_cluster *cluster, const gl_tokenizer *tokenizer,
                                         bool prefix_cache) {
    gl_scheduler_config config = gl_engine_scheduler_config(cluster, tokenizer, prefix_cache);
    return gl_scheduler_create(&config);
}

gl_engine *gl_engine_start(gl_cluster *cluster, const gl_tokenizer *tokenizer, bool prefix_cache) {
    gl_engine *engine = gl_alloc(1, sizeof *engine);
    engine->info = (gl_engine_info){.model = gl_model_describe(cluster->sizing.model),
                                    .tokenizer = tokenizer,
                                    .name = cluster->baseline->name,
                                    .identity = &cluster->baseline->identity,
                                    .max_context = cluster->sizing.max_context};
    engine->prefix_cache = prefix_cache;
    engine->drain_until = INFINITY;
    gl_engine_adopt(engine, gl_cluster_hold(cluster));
    engine->scheduler = gl_engine_create_scheduler(cluster, tokenizer, prefix_cache);
    pthread_mutex_init(&engine->scheduling, NULL);
    pthread_mutex_init(&engine->lock, NULL);
    pthread_cond_init(&engine->changed, NULL);
    engine->doorbell = eventfd(0, EFD_CLOEXEC);
    if (engine->doorbell < 0 || pthread_create(&engine->thread, NULL, gl_engine_run, engine) != 0) {
        gl_log("the system has no thread or file descriptor left for the engine");
        abort();
    }
    return engine;
}

const gl_engine_info *gl_engine_describe(const gl_engine *engine) {
    return &engine->info;
}

gl_cluster *gl_engine_hold_cluster(gl_engine *engine) {
    pthread_mutex_lock(&engine->lock);
    gl_cluster *cluster = gl_cluster_hold(engine->cluster);
    pthread_mutex_unlock(&engine->lock);
    return cluster;
}

gl_engine_status gl_engine_get_status(gl_engine *engine) {
    pthread_mutex_lock(&engine->scheduling);
    gl_engine_status status = gl_scheduler_status(engine->scheduler);
    status.restarts = engine->cluster->restarts;
    pthread_mutex_unlock(&engine->scheduling);
    return status;
}

void gl_engine_read_metrics(gl_engine *engine, gl_metric_values *readings) {
    pthread_mutex_lock(&engine->scheduling);
    *readings = engine->meter.readings;
    pthread_mutex_unlock(&engine->scheduling);
    for (size_t code = 0; code < GL_STATUS_CODES; code++)
        readings->failures[code] = engine->failures[code];
}

void gl_engine_count_failures(gl_engine *engine, gl_status status, uint64_t requests) {
    engine->failures[(unsigned)status < GL_STATUS_CODES ? status : GL_INTERNAL] += requests;
}

/* ---- Phases. */

void gl_engine_announce(gl_engine *engine) {
    engine->phase = engine->end.status != GL_OK     ? GL_ENGINE_ENDED
                    : isfinite(engine->drain_until) ? GL_ENGINE_DRAINING
                    : engine->broken                ? GL_ENGINE_RECOVERING
                                                    : GL_ENGINE_SERVING;
    pthread_cond_broadcast(&engine->changed);
    eventfd_write(engine->doorbell, 1);
    if (engine->on_phase)
        engine->on_phase(engine->phase_context);
}

gl_engine_phase gl_engine_get_phase(const gl_engine *engine) {
    return engine->phase;
}

void gl_engine_on_phase(gl_engine *engine, void (*on_phase)(void *context), void *context) {
    pthread_mutex_lock(&engine->lock);
    engine->on_phase = on_phase;
    engine->phase_context = context;
    pthread_mutex_unlock(&engine->lock);
}

/* Why no request is taken, or NULL if they are. */
static const gl_error *refusal(const gl_engine *engine) {
    static const gl_error draining = {GL_UNAVAILABLE, "Gramline is shutting down"};
    gl_engine_phase phase = engine->phase;
    return phase == GL_ENGINE_ENDED ? &engine->end : phase == GL_ENGINE_DRAINING ? &draining : NULL;
}

gl_status gl_engine_health(gl_engine *engine, gl_error *err) {
    const gl_error *cause = refusal(engine);
    if (cause)
        *err = *cause;
    return cause ? cause->status : GL_OK;
}

/* ---- Work. */

uint64_t gl_engine_submit(gl_engine *engine, gl_request *request, double deadline,
                          gl_update_fn *on_update, void *context) {
    pthread_mutex_lock(&engine->lock);
    uint64_t number = ++engine->last_number;
    const gl_error *refused = refusal(engine);
    if (!refused) {
        gl_engine_mail *inbox = &engine->inbox;
        inbox->submissions =
            gl_make_room(inbox->submissions, inbox->submission_count, sizeof *inbox->submissions);
        inbox->submissions[inbox->submission_count++] =
            (gl_submission){number, *request, deadline, on_update, context};
        gl_request_metrics_watch(&engine->meter, &inbox->submissions[inbox->submission_count - 1]);
        *request = (gl_request){0};
        eventfd_write(engine->doorbell, 1);
    }
    pthread_mutex_unlock(&engine->lock);
    if (refused) {
        gl_request_clear(request);
        on_update(context,
                  &(gl_update){.text = {"", 0}, .finish = GL_FINISH_ERROR, .error = refused});
    }
    return number;
}

void gl_engine_cancel(gl_engine *engine, uint64_t number) {
    pthread_mutex_lock(&engine->lock);
    if (engine->end.status == GL_OK) {
        gl_engine_mail *inbox = &engine->inbox;
        inbox->cancels = gl_make_room(inbox->cancels, inbox->cancel_count, sizeof *inbox->cancels);
        inbox->cancels[inbox->cancel_count++] = number;
        eventfd_write(engine->doorbell, 1);
    }
    pthread_mutex_unlock(&engine->lock);
}

gl_status gl_engine_run_operation(gl_engine *engine, gl_control_operation_fn *run_it, void *context,
                                  gl_error *err) {
    gl_control_operation mine = {.run = run_it, .context = context, .err = err};
    pthread_mutex_lock(&engine->lock);
    while (!mine.done && !engine->finished && !engine->broken) {
        if (!engine->operation) {
            engine->operation = &mine;
            eventfd_write(engine->doorbell, 1);
        }
        pthread_cond_wait(&engine->changed, &engine->lock);
    }
    if (!mine.done)
        mine.status =
            gl_fail(err, GL_UNAVAILABLE, "%s",
                    engine->finished ? engine->end.message : "the workers are restarting");
    pthread_mutex_unlock(&engine->lock);
    return mine.status;
}

/* ---- Recovery. */

bool gl_engine_await_failure(gl_engine *engine, gl_engine_failure *failure) {
    pthread_mutex_lock(&engine->lock);
    while (!engine->unheard && engine->end.status == GL_OK)
        pthread_cond_wait(&engine->changed, &engine->lock);
    bool open = engine->end.status == GL_OK;
    *failure = engine->failure;
    engine->unheard = false;
    pthread_mutex_unlock(&engine->lock);
    return open;
}

void gl_engine_resume(gl_engine *engine, gl_cluster *cluster) {
    pthread_mutex_lock(&engine->lock);
    if (engine->end.status == GL_OK) {
        engine->inbox.replacement = gl_cluster_hold(cluster);
        eventfd_write(engine->doorbell, 1);
    }
    pthread_mutex_unlock(&engine->lock);
}

void gl_engine_give_up(gl_engine *engine, const gl_error *cause) {
    gl_engine_end(engine, cause->message, true);
}

/* ---- The end. */

void gl_engine_end(gl_engine *engine, const char *cause, bool failed) {
    pthread_mutex_lock(&engine->lock);
    if (engine->end.status == GL_OK) {
        gl_fail(&engine->end, GL_UNAVAILABLE, "%s", cause);
        engine->failed = failed;
        gl_engine_announce(engine);
    }
    pthread_mutex_unlock(&engine->lock);
}

void gl_engine_drain(gl_engine *engine, double seconds) {
    pthread_mutex_lock(&engine->lock);
    engine->drain_until = fmin(engine->drain_until, gl_seconds() + seconds);
    gl_engine_announce(engine);
    pthread_mutex_unlock(&engine->lock);
}

void gl_engine_wait(gl_engine *engine) {
    pthread_mutex_lock(&engine->lock);
    while (!engine->finished)
        pthread_cond_wait(&engine->changed, &engine->lock);
    pthread_mutex_unlock(&engine->lock);
}

void gl_engine_stop(gl_engine *engine) {
    gl_engine_end(engine, "Gramline is shutting down", false);
    gl_engine_wait(engine);
}

bool gl_engine_has_failed(const gl_engine *engine) {
    return engine->phase == GL_ENGINE_ENDED && engine->failed;
}

void gl_engine_destroy(gl_engine *engine) {
    if (!engine)
        return;
    gl_engine_stop(engine);
    pthread_join(engine->thread, NULL);
    gl_scheduler_destroy(engine->scheduler);
    gl_cluster_release(engine->cluster);
    close(engine->doorbell);
    pthread_cond_destroy(&engine->changed);
    pthread_mutex_destroy(&engine->lock);
    pthread_mutex_destroy(&engine->scheduling);
    free(engine->fds);
    free(engine);
}
