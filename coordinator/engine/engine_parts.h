/* engine_parts.h: what the engine's files share. engine.c has the calls of other threads, and
 * engine_loop.c the engine's own thread. */
#ifndef GL_COORDINATOR_ENGINE_ENGINE_PARTS_H
#define GL_COORDINATOR_ENGINE_ENGINE_PARTS_H
#include <pthread.h>

#include "coordinator/cluster/cluster.h"
#include "coordinator/engine/request_metrics.h"
#include "coordinator/scheduler/scheduler.h"

/* What other threads have asked for since the engine last looked. */
typedef struct {
    gl_submission *submissions;
    uint64_t *cancels;
    size_t submission_count, cancel_count;
    gl_cluster *replacement;
} gl_engine_mail;

typedef struct {
    gl_control_operation_fn *run;
    void *context;
    gl_error *err;
    gl_status status;
    bool done;
} gl_control_operation;

struct gl_engine {
    gl_engine_info info;
    bool prefix_cache;
    pthread_t thread;
    int doorbell;
    _Atomic gl_engine_phase phase; /* follows from what `lock` guards */
    _Atomic uint64_t failures[GL_STATUS_CODES];

    /* Of the engine's thread. */
    struct pollfd *fds; /* the doorbell, then each worker's */
    double spin_seconds;
    double stepped; /* on the cluster's clock: when a step last ended, or none was in flight */
    gl_follow_up *follow_ups;

    /* Held while updates are delivered, so that a status never lags behind them. */
    pthread_mutex_t scheduling;
    gl_scheduler *scheduler;
    gl_request_metrics meter;

    pthread_mutex_t lock;   /* for the rest; it may be taken after `scheduling` */
    pthread_cond_t changed; /* the phase, `finished`, `unheard` or an operation */
    gl_cluster *cluster;    /* only the engine's thread changes it or `broken`, under both locks */
    bool broken;            /* the cluster has failed, and its links are no longer the engine's */
    gl_engine_failure failure;
    bool unheard;                    /* gl_engine_await_failure has yet to tell of it */
    gl_control_operation *operation; /* waits for the pipeline to empty */
    gl_engine_mail inbox;
    uint64_t last_number;
    double drain_until; /* INFINITY unless it drains */
    gl_error end;       /* once its status is set, the inbox takes no more */
    bool failed;        /* that was no stop or drain */
    bool finished;      /* every request has ended */
    void (*on_phase)(void *context);
    void *phase_context;
};

/* The thread. */
void *gl_engine_run(void *context);
gl_scheduler_config gl_engine_scheduler_config(const gl_cluster *cluster,
                                               const gl_tokenizer *tokenizer, bool prefix_cache);
/* Takes over a hold on the cluster. Call it with both locks, or before the thread starts. */
void gl_engine_adopt(gl_engine *engine, gl_cluster *cluster);
/* Call it with `lock`, after a change to `broken`, `drain_until` or `end`. */
void gl_engine_announce(gl_engine *engine);
/* Does nothing if it has ended already. */
void gl_engine_end(gl_engine *engine, const char *cause, bool failed);

#endif
