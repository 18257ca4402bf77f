#include "launch/job/supervisor.h"

#include <math.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "coordinator/scheduler/scheduler.h"
#include "kernels/device.h"
#include "launch/cli/exit_status.h"
#include "launch/job/signals.h"
#include "launch/job/spawn.h"

/* How long workers may take to stop: freeing a large model is slow, but a signal means haste. */
static const double STOP_SECONDS = 60, SIGNALLED_STOP_SECONDS = 1;
/* A dead worker's exit status may say what its closed link could not, if it comes this soon. */
static const double EXIT_STATUS_SECONDS = 0.2;
/* Workers that last this long wipe out the count of restarts. */
static const double STABLE_SECONDS = 600;
static const double FIRST_PAUSE_SECONDS = 0.5, LONGEST_PAUSE_SECONDS = 16;
/* What a host gets for logging in and starting a program, beyond the heartbeat timeout. */
static const double LOGIN_SECONDS = 4;

struct gl_supervisor {
    gl_supervisor_options given;
    gl_hosts hosts;
    gl_engine *engine; /* NULL during the first start */
    pthread_t thread;
    bool supervising;

    gl_child child;
    gl_cluster *cluster; /* NULL from the end of one set of workers to the start of the next */
    bool planned, deployed;
    bool misfit;       /* the model did not fit the last workers that it was planned for */
    double seen_awake; /* the child, on the cluster's clock */
    double ready_since;
    uint64_t restarts;
    uint32_t recent_restarts;
    uint64_t tokens_at_refund;
};

gl_supervisor *gl_supervisor_create(const gl_supervisor_options *given) {
    gl_supervisor *supervisor = gl_alloc(1, sizeof *supervisor);
    supervisor->given = *given;
    if (given->job)
        supervisor->given.max_restarts = 0;
    return supervisor;
}

/* A drain lets a restart go on, for the sake of the open requests. */
static gl_status check_wanted(const gl_supervisor *supervisor, gl_error *err) {
    if (supervisor->engine ? gl_engine_get_phase(supervisor->engine) == GL_ENGINE_ENDED
                           : gl_signals_caught())
        return gl_fail(err, GL_CANCELLED, "interrupted");
    return GL_OK;
}

/* No heartbeat tells of a frozen mpirun, which workers need until MPI has started, nor of a lone
 * worker that froze before it joined. */
static gl_status check_child_is_awake(gl_supervisor *supervisor, gl_error *err) {
    gl_cluster *cluster = supervisor->cluster;
    if (supervisor->planned || !gl_child_is_frozen(&supervisor->child))
        supervisor->seen_awake = cluster->clock;
    if (cluster->clock - supervisor->seen_awake < cluster->timeouts.heartbeat_seconds)
        return GL_OK;
    cluster->lost = true;
    return gl_fail(err, GL_UNAVAILABLE, "%s has been frozen for %u s (--heartbeat-timeout)",
                   supervisor->child.is_mpirun ? "mpirun" : "the worker",
                   cluster->timeouts.heartbeat_seconds);
}

static gl_status check_start(void *context, gl_error *err) {
    gl_supervisor *supervisor = context;
    GL_TRY(check_wanted(supervisor, err));
    GL_TRY(check_child_is_awake(supervisor, err));
    /* Once they have all joined, a closed link says better which worker ended. */
    bool joined = true;
    for (uint32_t rank = 0; rank < supervisor->cluster->worker_count; rank++)
        joined &= supervisor->cluster->links[rank] != NULL;
    return joined ? GL_OK : gl_child_wait(&supervisor->child, 0, err);
}

/* The engine's thread calls this at a failure, while the supervisor's is waiting to hear of it. */
static bool mpirun_was_killed(void *context) {
    const gl_child *child = &((const gl_supervisor *)context)->child;
    return child->is_mpirun && gl_child_was_killed(child);
}

/* ---- One start. */

/* Probes every other host at once. One that was gone before is asked too, since it may be back. */
static gl_status find_hosts(gl_supervisor *supervisor, gl_error *err) {
    gl_hosts *hosts = &supervisor->hosts;
    gl_child *probes = gl_alloc(hosts->count, sizeof *probes);
    gl_status status = GL_OK;
    for (uint32_t i = 0; i < hosts->count && status == GL_OK; i++)
        if (!hosts->items[i].local && !hosts->items[i].excluded)
            status = gl_child_start_probe(&probes[i], hosts->items[i], err);
    double until = gl_seconds() + gl_heartbeat_seconds(&supervisor->given.device) + LOGIN_SECONDS;
    for (uint32_t i = 0; i < hosts->count; i++) {
        gl_error cause = {.message = "it does not answer"};
        do
            gl_child_wait(&probes[i], 0.05, &cause);
        while (probes[i].pid && gl_seconds() < until && status == GL_OK &&
               (status = check_wanted(supervisor, err)) == GL_OK);
        hosts->items[i].gone = probes[i].pid || cause.status != GL_OK;
        if (hosts->items[i].gone && status == GL_OK)
            gl_log("leaving out host %s: %s", hosts->items[i].name, cause.message);
        gl_child_kill(&probes[i]);
    }
    free(probes);
    return status;
}

static gl_status launch_workers(gl_supervisor *supervisor, uint32_t workers, gl_error *err) {
    const gl_supervisor_options *given = &supervisor->given;
    bool other_hosts =
        given->job ? gl_job_spans_hosts(given->job) : gl_hosts_reach_out(&supervisor->hosts);
    gl_rendezvous *place;
    gl_ticket ticket;
    GL_TRY(gl_rendezvous_open(other_hosts, &place, &ticket, err));
    gl_cluster *cluster = supervisor->cluster =
        gl_cluster_create(workers, (gl_watch){check_start, supervisor, mpirun_was_killed});
    cluster->timeouts = (gl_timeouts){gl_heartbeat_seconds(&given->device), given->step_seconds};
    cluster->replaceable = given->max_restarts > 0;
    cluster->restarts = supervisor->restarts;
    cluster->baseline = given->baseline;
    cluster->expert_loads = given->expert_loads;
    gl_status status = given->job ? gl_job_broadcast(given->job, &ticket, sizeof ticket, err)
                                  : gl_child_start(&supervisor->child, workers, &supervisor->hosts,
                                                   &given->device, &ticket, err);
    if (status == GL_OK)
        status = gl_cluster_gather(cluster, place, err);
    gl_rendezvous_close(place);
    return status;
}

static gl_status start_once(gl_supervisor *supervisor, gl_error *err) {
    gl_supervisor_options *given = &supervisor->given;
    gl_deploy_options options = given->options;
    uint32_t workers = given->workers;
    if (supervisor->restarts > 0 && supervisor->hosts.count > 0) {
        GL_TRY(find_hosts(supervisor, err));
        workers = gl_hosts_room(&supervisor->hosts, workers);
    }
    if (workers == 0)
        return gl_fail(err, GL_UNAVAILABLE, "no host is left");
    if (workers < given->workers) {
        gl_log("planning for %u of %u workers", workers, given->workers);
        options.stages = options.split_count = 0;
        /* The user's T sets each user's speed, so it stays for as long as it is possible. */
        if (supervisor->misfit || gl_check_grid(given->model, workers, &options, err) != GL_OK)
            options.tp_size = 0;
        GL_TRY(gl_check_grid(given->model, workers, &options, err));
    }
    GL_TRY(launch_workers(supervisor, workers, err));
    gl_status status = gl_deploy_plan(supervisor->cluster, given->model, &options, err);
    supervisor->misfit = status == GL_RESOURCE_EXHAUSTED;
    GL_TRY(status);
    supervisor->planned = true;
    /* Workers that later find no GPU must not quietly take the CPU. */
    given->device.device = supervisor->cluster->sizing.gpus ? GL_DEVICE_CUDA : GL_DEVICE_CPU;
    GL_TRY(gl_deploy_load(supervisor->cluster, err));
    supervisor->deployed = true;
    supervisor->ready_since = gl_seconds();
    return GL_OK;
}

/* Waits up to `seconds` for the child to end. Returns whether it ended badly, and logs how. */
static bool log_bad_exit(gl_supervisor *supervisor, double seconds) {
    gl_error err;
    if (gl_child_wait(&supervisor->child, seconds, &err) == GL_OK)
        return false;
    gl_log("%s", err.message);
    return true;
}

/* Kills the workers. On this host at least, their memory is free once this returns. */
static void stop_workers(gl_supervisor *supervisor) {
    gl_cluster *cluster = supervisor->cluster;
    gl_child_kill(&supervisor->child);
    if (cluster)
        gl_cluster_hang_up(cluster);
    gl_job_sweep(cluster ? cluster->mpi_job : 0);
    gl_cluster_release(cluster);
    supervisor->cluster = NULL;
    supervisor->planned = supervisor->deployed = false;
    supervisor->seen_awake = 0;
}

/* ---- Restarts. */

/* Stops the workers, and fails with `cause` if no restart is left. */
static gl_status count_restart(gl_supervisor *supervisor, gl_error *cause) {
    log_bad_exit(supervisor, EXIT_STATUS_SECONDS);
    stop_workers(supervisor);
    uint32_t most = supervisor->given.max_restarts;
    if (supervisor->recent_restarts >= most)
        return gl_fail_within(cause, "giving up after %u restart%s (--max-restarts)", most,
                              most == 1 ? "" : "s");
    supervisor->restarts++;
    gl_log("restarting the workers (%u of at most %u)", ++supervisor->recent_restarts, most);
    return GL_OK;
}

/* A GPU can have less room than was planned for, and a host's draft layer can be missing or
 * damaged. If it was not asked for by name, this stops the workers so that new ones can do without
 * it. */
static bool drop_draft_layer(gl_supervisor *supervisor, const gl_error *cause) {
    gl_supervisor_options *given = &supervisor->given;
    bool may_help = cause->status == GL_RESOURCE_EXHAUSTED || cause->status == GL_BAD_DRAFT_LAYER;
    if (!may_help || given->options.draft != GL_DRAFT_AUTO || given->job || !supervisor->planned ||
        !gl_model_describe(supervisor->cluster->sizing.model)->draft_layer)
        return false;
    gl_log("%s; trying again without the draft layer", cause->message);
    stop_workers(supervisor);
    given->model = gl_model_without_draft_layer(given->model);
    return true;
}

/* A first start is tried again only after a death, since any other failure is likely to be a
 * mistake. A later one may be waiting for a host or a GPU, but a damaged checkpoint stays so. */
static gl_status start_until_ready(gl_supervisor *supervisor, gl_error *err) {
    for (double pause = FIRST_PAUSE_SECONDS; start_once(supervisor, err) != GL_OK;) {
        bool died =
            supervisor->child.signal != 0 || (supervisor->cluster && supervisor->cluster->lost);
        GL_TRY(check_wanted(supervisor, err));
        if (drop_draft_layer(supervisor, err))
            continue;
        if (supervisor->given.max_restarts == 0 ||
            !(died || (supervisor->engine && err->status != GL_DATA_LOSS)))
            return err->status;
        gl_log("%s", err->message);
        GL_TRY(count_restart(supervisor, err));
        if (died)
            continue;
        for (double until = gl_seconds() + pause; gl_seconds() < until; gl_sleep(0.02))
            GL_TRY(check_wanted(supervisor, err));
        pause = fmin(2 * pause, LONGEST_PAUSE_SECONDS);
    }
    return GL_OK;
}

gl_status gl_supervisor_start(gl_supervisor *supervisor, gl_cluster **out, gl_error *err) {
    if (supervisor->given.hostfile)
        GL_TRY(gl_hosts_read(supervisor->given.hostfile, &supervisor->hosts, err));
    gl_signals_catch();
    GL_TRY(start_until_ready(supervisor, err));
    *out = gl_cluster_hold(supervisor->cluster);
    return GL_OK;
}

/* A bad request must not use up the restarts. But workers that die whatever they run would have
 * every request blamed in turn, so a refund needs some tokens since the last. */
static void refund_restarts(gl_supervisor *supervisor, const gl_engine_failure *failure) {
    if (gl_seconds() - supervisor->ready_since >= STABLE_SECONDS)
        supervisor->recent_restarts = 0;
    if (failure->request_blamed && failure->completion_tokens > supervisor->tokens_at_refund) {
        supervisor->recent_restarts -=
            GL_MIN(supervisor->recent_restarts, (uint32_t)GL_FATAL_FAILURES);
        supervisor->tokens_at_refund = failure->completion_tokens;
    }
}

/* This is the supervisor's thread. It sleeps until the engine reports a failure, by which time the
 * engine has put every request back in its queue. It then kills all the workers, since MPI and NCCL
 * cannot go on without one of their ranks, and starts and loads a new set on the hosts that are
 * left. The engine resumes on those, or gives up if no restart is left. */
static void *supervise(void *context) {
    gl_supervisor *supervisor = context;
    for (gl_engine_failure failure; gl_engine_await_failure(supervisor->engine, &failure);) {
        double began = gl_seconds();
        gl_error *err = &failure.cause;
        if (failure.request_blamed)
            gl_log("a request keeps killing the workers, and has been failed");
        refund_restarts(supervisor, &failure);
        if (count_restart(supervisor, err) == GL_OK &&
            start_until_ready(supervisor, err) == GL_OK) {
            gl_engine_resume(supervisor->engine, supervisor->cluster);
            gl_log("recovered in %.1f s", gl_seconds() - began);
        } else if (gl_engine_get_phase(supervisor->engine) != GL_ENGINE_ENDED) {
            gl_log("%s", err->message);
            gl_engine_give_up(supervisor->engine, err);
        }
    }
    return NULL;
}

void gl_supervisor_watch(gl_supervisor *supervisor, gl_engine *engine) {
    supervisor->engine = engine;
    supervisor->supervising = pthread_create(&supervisor->thread, NULL, supervise, supervisor) == 0;
    if (supervisor->supervising)
        return;
    gl_error err;
    gl_fail(&err, GL_RESOURCE_EXHAUSTED, "the system has no thread left to watch the workers");
    gl_log("%s", err.message);
    gl_engine_give_up(engine, &err);
}

int gl_supervisor_end(gl_supervisor *supervisor, int status) {
    if (supervisor->supervising)
        pthread_join(supervisor->thread, NULL);
    double seconds = gl_signals_caught() ? SIGNALLED_STOP_SECONDS : STOP_SECONDS;
    bool failed = supervisor->engine && gl_engine_has_failed(supervisor->engine);
    bool stopped = supervisor->deployed && gl_cluster_stop(supervisor->cluster, seconds);
    if (failed && status == GL_EXIT_OK)
        status = GL_EXIT_FAILED;
    if (supervisor->given.job && !stopped)
        gl_job_abort(supervisor->given.job, status);
    gl_job_finish(supervisor->given.job);

    /* A worker that is killed once its work is done has lost nothing. */
    if (stopped && log_bad_exit(supervisor, seconds) && supervisor->child.signal != SIGKILL)
        status = status == GL_EXIT_OK ? GL_EXIT_FAILED : status;
    if (!stopped && supervisor->cluster && supervisor->cluster->lost)
        log_bad_exit(supervisor, EXIT_STATUS_SECONDS);
    stop_workers(supervisor);
    gl_hosts_free(&supervisor->hosts);
    free(supervisor);
    return status;
}
