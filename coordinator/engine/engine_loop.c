/* engine_loop.c: the engine's thread, which carries steps and results between the scheduler and
 * the workers. */
#include <math.h>
#include <stdlib.h>
#include <sys/eventfd.h>

#include "base/clock.h"
#include "base/host/cores.h"
#include "base/log.h"
#include "base/memory.h"
#include "coordinator/engine/engine_parts.h"
#include "kernels/ops.h"

/* A GPU's decode step is so short that waking from sleep would add a noticeable part to it. */
static const double GPU_SPIN_SECONDS = 0.02;

static _Thread_local gl_engine *engine_of_thread;

bool gl_engine_follow_up(gl_engine *engine, gl_follow_up *follow_up) {
    if (engine != engine_of_thread)
        return false;
    follow_up->next = engine->follow_ups;
    engine->follow_ups = follow_up;
    return true;
}

/* Ends a turn of delivering updates. */
static void stop_scheduling(gl_engine *engine) {
    pthread_mutex_unlock(&engine->scheduling);
    for (gl_follow_up *due; (due = engine->follow_ups);) {
        engine->follow_ups = due->next;
        due->run(due->context);
    }
}

void gl_engine_adopt(gl_engine *engine, gl_cluster *cluster) {
    gl_cluster_release(engine->cluster);
    engine->cluster = cluster;
    engine->broken = false;
    engine->info.kv_tokens = GL_MIN(cluster->pages * GL_PAGE_TOKENS, engine->info.max_context);
    free(engine->fds);
    engine->fds = gl_alloc(1 + cluster->worker_count, sizeof *engine->fds);
    /* Spinning is for a core that nobody else wants. */
    engine->spin_seconds = cluster->sizing.gpus && gl_host_cores() >= 8 ? GPU_SPIN_SECONDS : 0;
    engine->stepped = cluster->clock;
}

static void resume(gl_engine *engine, gl_cluster *cluster) {
    pthread_mutex_lock(&engine->lock);
    gl_engine_adopt(engine, cluster);
    gl_engine_announce(engine);
    pthread_mutex_unlock(&engine->lock);
    gl_scheduler_config config =
        gl_engine_scheduler_config(cluster, engine->info.tokenizer, engine->prefix_cache);
    gl_scheduler_regrid(engine->scheduler, &config);
}

/* Returns whether the engine goes on. */
static bool read_mail(gl_engine *engine, double *drain_until) {
    pthread_mutex_lock(&engine->lock);
    gl_engine_mail taken = engine->inbox;
    engine->inbox = (gl_engine_mail){0};
    bool open = engine->end.status == GL_OK;
    *drain_until = engine->drain_until;
    pthread_mutex_unlock(&engine->lock);

    engine->meter.now = gl_seconds();
    if (taken.replacement)
        resume(engine, taken.replacement);
    for (size_t i = 0; i < taken.submission_count; i++)
        gl_scheduler_submit(engine->scheduler, &taken.submissions[i]);
    gl_scheduler_cancel(engine->scheduler, taken.cancels, taken.cancel_count);
    free(taken.submissions);
    free(taken.cancels);
    return open;
}

static gl_status hear_worker(gl_engine *engine, uint32_t rank, gl_error *err) {
    gl_cluster *cluster = engine->cluster;
    const gl_worker_info *worker = &cluster->workers[rank];
    int kind = worker->stage + 1 == cluster->layout.stages ? GL_FROM_WORKER(RESULT) : GL_NO_REPLY;
    for (;;) {
        gl_from_worker *message;
        GL_TRY(gl_cluster_collect(cluster, rank, kind, &message, err));
        if (!message)
            return GL_OK;
        gl_status status =
            gl_scheduler_complete(engine->scheduler, worker->lane, message->result, err);
        gl_control_free(message);
        if (status != GL_OK)
            return gl_cluster_blame(cluster, rank, err);
    }
}

/* A worker whose heart beats may still wait for ever, on a device or a peer. */
static gl_status hear_workers(gl_engine *engine, gl_error *err) {
    gl_cluster *cluster = engine->cluster;
    uint32_t awaited = gl_scheduler_steps_in_flight(engine->scheduler);
    for (uint32_t rank = 0; rank < cluster->worker_count; rank++)
        if (engine->fds[1 + rank].revents)
            GL_TRY(hear_worker(engine, rank, err));
    GL_TRY(gl_cluster_check_heartbeats(cluster, err));
    if (awaited == 0 || gl_scheduler_steps_in_flight(engine->scheduler) < awaited)
        engine->stepped = cluster->clock;
    if (cluster->clock - engine->stepped <= cluster->timeouts.step_seconds)
        return GL_OK;
    return gl_fail(err, GL_DEADLINE_EXCEEDED,
                   "a step is stuck: none has ended for %u s (--step-timeout)",
                   cluster->timeouts.step_seconds);
}

static gl_control_operation *waiting_operation(gl_engine *engine) {
    pthread_mutex_lock(&engine->lock);
    gl_control_operation *waiting = engine->operation;
    pthread_mutex_unlock(&engine->lock);
    return waiting;
}

/* Call it with `lock`. `failure` is NULL if all went well. */
static void settle_operation(gl_engine *engine, const gl_error *failure) {
    gl_control_operation *operation = engine->operation;
    if (!operation)
        return;
    operation->status =
        failure ? gl_fail(operation->err, GL_UNAVAILABLE, "%s", failure->message) : GL_OK;
    operation->done = true;
    engine->operation = NULL;
    pthread_cond_broadcast(&engine->changed);
}

static gl_status run_operation(gl_engine *engine, gl_control_operation *due, gl_error *err) {
    stop_scheduling(engine);
    gl_status status = due->run(engine->cluster, due->context, err);
    pthread_mutex_lock(&engine->scheduling);
    GL_TRY(status);
    engine->stepped = engine->cluster->clock;
    pthread_mutex_lock(&engine->lock);
    settle_operation(engine, NULL);
    pthread_mutex_unlock(&engine->lock);
    return GL_OK;
}

static gl_status advance(gl_engine *engine, gl_error *err) {
    GL_TRY(hear_workers(engine, err));
    gl_control_operation *waiting = waiting_operation(engine);
    if (waiting && gl_scheduler_steps_in_flight(engine->scheduler) > 0)
        return GL_OK;
    if (waiting)
        GL_TRY(run_operation(engine, waiting, err));
    for (gl_step_message *step; (step = gl_scheduler_plan(engine->scheduler));)
        GL_TRY(gl_cluster_post_step(engine->cluster, step, err));
    return GL_OK;
}

static void lose_workers(gl_engine *engine, const gl_error *cause) {
    gl_log("%s", cause->message);
    engine->cluster->failed = true;
    if (!engine->cluster->replaceable) {
        gl_engine_end(engine, cause->message, true);
        return;
    }
    bool request_blamed = gl_scheduler_abandon_steps(engine->scheduler, cause);
    uint64_t tokens = gl_scheduler_status(engine->scheduler).completion_tokens;
    pthread_mutex_lock(&engine->lock);
    engine->broken = engine->unheard = true;
    engine->failure = (gl_engine_failure){*cause, request_blamed, tokens};
    settle_operation(engine, cause);
    gl_engine_announce(engine);
    pthread_mutex_unlock(&engine->lock);
}

static void end_if_drained(gl_engine *engine, double drain_until) {
    if (isinf(drain_until))
        return;
    gl_engine_status status = gl_scheduler_status(engine->scheduler);
    uint32_t open = status.waiting + status.running;
    if (open > 0 && gl_seconds() < drain_until)
        return;
    if (open > 0)
        gl_log("the grace time (--grace) is over; ending %u open requests", open);
    gl_engine_end(engine, "Gramline is shutting down", false);
}

static void await_news(gl_engine *engine, double deadline, bool busy) {
    uint32_t workers = engine->broken ? 0 : engine->cluster->worker_count;
    engine->fds[0] = (struct pollfd){.fd = engine->doorbell, .events = POLLIN};
    for (uint32_t rank = 0; rank < workers; rank++)
        engine->fds[1 + rank] = gl_control_interest(engine->cluster->links[rank]);
    if (!engine->broken)
        deadline = fmin(deadline, engine->cluster->next_check);
    double ms = ceil(1000 * fmax(deadline - gl_seconds(), 0));
    gl_control_poll(engine->fds, 1 + workers, busy ? engine->spin_seconds : 0,
                    ms < INT32_MAX ? (int)ms : -1);
    eventfd_t rings;
    if (engine->fds[0].revents)
        eventfd_read(engine->doorbell, &rings);
}

void *gl_engine_run(void *context) {
    gl_engine *engine = engine_of_thread = context;
    pthread_mutex_lock(&engine->scheduling);
    for (double drain_until; read_mail(engine, &drain_until);) {
        double deadline = gl_scheduler_expire(engine->scheduler, engine->meter.now);
        gl_error err;
        if (!engine->broken && advance(engine, &err) != GL_OK)
            lose_workers(engine, &err);
        end_if_drained(engine, drain_until);
        bool busy = gl_scheduler_steps_in_flight(engine->scheduler) > 0;
        stop_scheduling(engine);
        await_news(engine, fmin(deadline, drain_until), busy);
        pthread_mutex_lock(&engine->scheduling);
    }
    gl_scheduler_fail_all(engine->scheduler, &engine->end);
    stop_scheduling(engine);

    pthread_mutex_lock(&engine->lock);
    settle_operation(engine, &engine->end);
    engine->finished = true;
    pthread_cond_broadcast(&engine->changed);
    pthread_mutex_unlock(&engine->lock);
    return NULL;
}
