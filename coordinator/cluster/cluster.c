#include "coordinator/cluster/cluster.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/host/build.h"
#include "base/memory.h"

enum {
    WATCH_MS = 50,
    CHECKS_PER_TIMEOUT = 10,
    /* In heartbeat timeouts: how long a worker may take to join after another has. */
    NEXT_JOIN_TIMEOUTS = 6,
    CAUSE_MS = 50, /* how long a peer's error may come before the death that caused it */
};

gl_cluster *gl_cluster_create(uint32_t worker_count, gl_watch watch) {
    gl_cluster *cluster = gl_alloc(1, sizeof *cluster);
    cluster->worker_count = worker_count;
    cluster->links = gl_alloc(worker_count, sizeof *cluster->links);
    cluster->workers = gl_alloc(worker_count, sizeof *cluster->workers);
    cluster->usage = gl_alloc(worker_count, sizeof *cluster->usage);
    cluster->hangups = epoll_create1(EPOLL_CLOEXEC);
    cluster->last_seen = gl_alloc(worker_count, sizeof *cluster->last_seen);
    cluster->progress = gl_alloc(worker_count, sizeof *cluster->progress);
    cluster->watch = watch;
    cluster->holders = 1;
    cluster->timeouts = (gl_timeouts){GL_DEFAULT_HEARTBEAT_SECONDS, GL_DEFAULT_STEP_SECONDS};
    return cluster;
}

gl_cluster *gl_cluster_hold(gl_cluster *cluster) {
    cluster->holders++;
    return cluster;
}

void gl_cluster_hang_up(gl_cluster *cluster) {
    for (uint32_t rank = 0; rank < cluster->worker_count; rank++) {
        gl_control_close(cluster->links[rank]);
        cluster->links[rank] = NULL;
    }
}

void gl_cluster_release(gl_cluster *cluster) {
    if (!cluster || --cluster->holders > 0)
        return;
    gl_cluster_hang_up(cluster);
    close(cluster->hangups);
    gl_packed_step_free(&cluster->packed_step);
    free(cluster->links);
    free(cluster->last_seen);
    free(cluster->progress);
    free(cluster->workers);
    free(cluster->usage);
    gl_sizing_free(&cluster->sizing);
    free(cluster->layout.shares);
    free(cluster->experts);
    free(cluster);
}

static gl_status add_worker(gl_cluster *cluster, gl_control *link,
                            const Gramline__Control__Join *join, gl_error *err) {
    if (join->rank >= cluster->worker_count || cluster->links[join->rank]) {
        gl_control_close(link);
        return gl_fail(err, GL_FAILED_PRECONDITION,
                       "a worker on %s joined as rank %u, which is not one of those awaited; is "
                       "mpirun from the MPI that Gramline was built with?",
                       join->host, join->rank);
    }
    cluster->links[join->rank] = link;
    epoll_ctl(cluster->hangups, EPOLL_CTL_ADD, gl_control_socket(link),
              &(struct epoll_event){.events = EPOLLRDHUP, .data.u32 = join->rank});
    gl_worker_info *worker = &cluster->workers[join->rank];
    worker->rank = join->rank;
    worker->pid = join->pid;
    cluster->mpi_job = join->mpi_job;
    snprintf(worker->host, sizeof worker->host, "%s", join->host);
    return GL_OK;
}

gl_status gl_cluster_blame(gl_cluster *cluster, uint32_t rank, gl_error *err) {
    const gl_worker_info *worker = &cluster->workers[rank];
    cluster->failed = true;
    return gl_fail_within(err, "worker %u (pid %u on %s)", rank, worker->pid, worker->host);
}

/* After one death mpirun kills the rest, perhaps before we look. The first to go is the cause. */
static bool find_first_dead(const gl_cluster *cluster, int timeout_ms, uint32_t *rank) {
    struct epoll_event first;
    if (epoll_wait(cluster->hangups, &first, 1, timeout_ms) != 1)
        return false;
    *rank = first.data.u32;
    return true;
}

static gl_status blame_link(gl_cluster *cluster, uint32_t rank, gl_error *err) {
    find_first_dead(cluster, 0, &rank);
    cluster->lost = true;
    gl_fail_within(err, "it died");
    return gl_cluster_blame(cluster, rank, err);
}

static gl_status blame_hangup(gl_cluster *cluster, uint32_t rank, gl_error *err) {
    gl_fail(err, GL_UNAVAILABLE, "the control link closed");
    return blame_link(cluster, rank, err);
}

/* Advances the cluster's clock if a check is due, and returns whether one was. A late check counts
 * as two periods at most, so that a coordinator that was suspended does not time out its workers
 * when it wakes. */
static bool tick(gl_cluster *cluster) {
    double now = gl_seconds();
    double period = (double)cluster->timeouts.heartbeat_seconds / CHECKS_PER_TIMEOUT;
    if (now < cluster->next_check)
        return false;
    cluster->clock += period + fmin(now - cluster->next_check, period);
    cluster->next_check = now + period;
    return true;
}

bool gl_cluster_failed_from_outside(const gl_cluster *cluster) {
    const gl_watch *watch = &cluster->watch;
    return cluster->silent ||
           (watch->mpirun_was_killed && watch->mpirun_was_killed(watch->context));
}

gl_status gl_cluster_check_heartbeats(gl_cluster *cluster, gl_error *err) {
    if (!tick(cluster))
        return GL_OK;
    for (uint32_t rank = 0; rank < cluster->worker_count; rank++) {
        if (gl_control_has_received(cluster->links[rank]))
            cluster->last_seen[rank] = cluster->clock;
        if (cluster->clock - cluster->last_seen[rank] < cluster->timeouts.heartbeat_seconds)
            continue;
        cluster->lost = cluster->silent = true;
        gl_fail(err, GL_UNAVAILABLE,
                "it is frozen or cut off: no heartbeat for %u s (--heartbeat-timeout)",
                cluster->timeouts.heartbeat_seconds);
        return gl_cluster_blame(cluster, rank, err);
    }
    return GL_OK;
}

static gl_status check_joining(gl_cluster *cluster, uint32_t joined, double last_join,
                               gl_error *err) {
    uint32_t rank = 0;
    if (find_first_dead(cluster, 0, &rank))
        return blame_hangup(cluster, rank, err);
    GL_TRY(cluster->watch.check(cluster->watch.context, err));
    tick(cluster);
    double limit = (double)cluster->timeouts.heartbeat_seconds *
                   (joined ? NEXT_JOIN_TIMEOUTS : GL_START_TIMEOUTS);
    if (cluster->clock - last_join < limit)
        return GL_OK;
    while (cluster->links[rank])
        rank++;
    cluster->lost = joined > 0;
    return gl_fail(err, GL_DEADLINE_EXCEEDED,
                   "worker %u did not join within %.0f s; %u of %u workers did", rank, limit,
                   joined, cluster->worker_count);
}

static void check_build(gl_cluster *cluster, const Gramline__Control__Join *join,
                        gl_error *refusal) {
    gl_build_id own = gl_find_build_id(NULL);
    if (refusal->status != GL_OK || strcmp(join->build, own.text) == 0)
        return;
    gl_fail(refusal, GL_FAILED_PRECONDITION,
            "its build of Gramline is %s, but the coordinator's is %s; copy one build to all hosts",
            join->build, own.text);
    gl_cluster_blame(cluster, join->rank, refusal);
}

static gl_status await_joins(gl_cluster *cluster, gl_rendezvous *place, gl_error *refusal,
                             gl_error *err) {
    double last_join = cluster->clock;
    for (uint32_t joined = 0; joined < cluster->worker_count;) {
        GL_TRY(check_joining(cluster, joined, last_join, err));
        GL_TRY(gl_rendezvous_check(place, err));
        gl_from_worker *message;
        gl_control *link = gl_rendezvous_accept(place, WATCH_MS, &message);
        if (!link)
            continue;
        gl_status status = add_worker(cluster, link, message->join, err);
        if (status == GL_OK)
            check_build(cluster, message->join, refusal);
        gl_control_free(message);
        GL_TRY(status);
        last_join = cluster->clock;
        joined++;
    }
    return GL_OK;
}

/* A worker of another build is refused only once the rest have joined. If they were shut out they
 * would exit, and mpirun could then end the job before the cause is logged. */
gl_status gl_cluster_gather(gl_cluster *cluster, gl_rendezvous *place, gl_error *err) {
    gl_error refusal = {0};
    gl_status status = await_joins(cluster, place, &refusal, err);
    if (refusal.status == GL_OK)
        return status;
    cluster->lost = false;
    *err = refusal;
    return refusal.status;
}

/* Sends a message to every worker, without waiting. */
static gl_status post_to_all(gl_cluster *cluster, const gl_to_worker *message, gl_error *err) {
    uint32_t rank;
    if (gl_control_post(cluster->links, cluster->worker_count, message, &rank, err) != GL_OK)
        return blame_link(cluster, rank, err);
    return GL_OK;
}

/* Only the first stage reads the features, so later ones are not sent them. */
static gl_status post_clips(gl_cluster *cluster, gl_step_message step, gl_error *err) {
    Gramline__Control__ClipStep clips = *step.clips;
    step.clips = &clips;
    for (uint32_t rank = clips.lane, failed; rank < cluster->worker_count;
         rank += cluster->layout.lanes) {
        if (gl_control_post(&cluster->links[rank], 1, GL_TO_WORKER(STEP, step, &step), &failed,
                            err) != GL_OK)
            return blame_link(cluster, rank, err);
        clips.n_features = 0;
    }
    return GL_OK;
}

gl_status gl_cluster_post_step(gl_cluster *cluster, const gl_step_message *step, gl_error *err) {
    if (step->clips)
        return post_clips(cluster, *step, err);
    const gl_model_info *info = cluster->sizing.costs->info;
    cluster->packed_step.only_sizes = info->tables == 0 && info->draft_experts == 0;
    gl_step_pack(&cluster->packed_step, step);
    for (uint32_t rank = 0; rank < cluster->worker_count; rank++) {
        struct iovec parts[GL_STEP_PARTS];
        gl_packed_step_parts(&cluster->packed_step, cluster->workers[rank].lane, parts);
        if (gl_control_post_packed(cluster->links[rank], parts, GL_STEP_PARTS, err) != GL_OK)
            return blame_link(cluster, rank, err);
    }
    return GL_OK;
}

gl_status gl_cluster_post_masks(gl_cluster *cluster, uint32_t lane, const uint32_t *masks,
                                size_t words, gl_error *err) {
    Gramline__Control__Masks message = GRAMLINE__CONTROL__MASKS__INIT;
    message.words = (ProtobufCBinaryData){words * sizeof *masks, (uint8_t *)masks};
    for (uint32_t rank = 0, failed; rank < cluster->worker_count; rank++) {
        const gl_worker_info *worker = &cluster->workers[rank];
        if (worker->lane == lane && worker->stage + 1 == cluster->layout.stages &&
            gl_control_post(&cluster->links[rank], 1, GL_TO_WORKER(MASKS, masks, &message), &failed,
                            err) != GL_OK)
            return blame_link(cluster, rank, err);
    }
    return GL_OK;
}

static bool take_heartbeat(gl_cluster *cluster, uint32_t rank, const gl_from_worker *message) {
    if (message->kind_case != GL_FROM_WORKER(HEARTBEAT))
        return false;
    for (size_t i = 0; i < GL_MIN(message->heartbeat->n_usage, GL_USAGE_KINDS); i++)
        cluster->usage[rank].totals[i] = message->heartbeat->usage[i];
    if (message->heartbeat->progress != cluster->progress[rank])
        cluster->progressed = cluster->clock;
    cluster->progress[rank] = message->heartbeat->progress;
    return true;
}

static bool take_expert_loads(gl_cluster *cluster, uint32_t rank, const gl_from_worker *message) {
    if (message->kind_case != GL_FROM_WORKER(EXPERT_LOADS))
        return false;
    if (cluster->expert_loads)
        gl_expert_loads_add(cluster->expert_loads, cluster->workers[rank].first_layer,
                            message->expert_loads->counts, message->expert_loads->n_counts);
    return true;
}

gl_status gl_cluster_collect(gl_cluster *cluster, uint32_t rank, int expected_kind,
                             gl_from_worker **out, gl_error *err) {
    gl_from_worker *message = NULL;
    do {
        gl_control_free(message);
        if (gl_control_collect(cluster->links[rank], out, err) != GL_OK)
            return blame_link(cluster, rank, err);
        message = *out;
    } while (message &&
             (take_heartbeat(cluster, rank, message) || take_expert_loads(cluster, rank, message)));
    if (!message || (int)message->kind_case == expected_kind)
        return GL_OK;
    if (message->kind_case == GL_FROM_WORKER(FAILURE))
        gl_fail(err, message->failure->status ? message->failure->status : GL_INTERNAL, "%s",
                message->failure->message);
    else
        gl_fail(err, GL_INTERNAL, "it sent a message out of turn");
    gl_control_free(message);
    *out = NULL;
    /* A worker often fails only because a peer has died, and then the peer is the one to name. */
    uint32_t dead;
    if (find_first_dead(cluster, CAUSE_MS, &dead) && dead != rank)
        return blame_hangup(cluster, dead, err);
    return gl_cluster_blame(cluster, rank, err);
}

/* A worker sends heartbeats even while it waits for ever: for MPI to start, for a GPU's driver, or
 * for a file server. Loading may rightly take hours, so only time without progress counts. */
static gl_status check_progress(gl_cluster *cluster, int kind, gl_from_worker *const *replies,
                                gl_error *err) {
    double limit = (double)cluster->timeouts.heartbeat_seconds * GL_START_TIMEOUTS;
    bool starting = kind == GL_FROM_WORKER(HELLO);
    if (!starting)
        limit = fmax(limit, cluster->timeouts.step_seconds);
    if (cluster->clock - cluster->progressed < limit)
        return GL_OK;
    uint32_t rank = 0;
    while (replies[rank])
        rank++;
    cluster->lost = true;
    gl_fail(err, GL_DEADLINE_EXCEEDED, "it is stuck %s: no progress for %.0f s",
            starting                         ? "starting MPI or its device"
            : kind == GL_FROM_WORKER(LOADED) ? "loading the model"
                                             : "on its device or a peer",
            limit);
    return gl_cluster_blame(cluster, rank, err);
}

/* The links of workers that have replied are still read, since the death of one may be what the
 * rest are waiting on. */
static gl_status await_replies(gl_cluster *cluster, int kind, gl_from_worker **replies,
                               struct pollfd *fds, gl_error *err) {
    for (cluster->progressed = cluster->clock;;) {
        uint32_t missing = 0;
        for (uint32_t rank = 0; rank < cluster->worker_count; rank++) {
            gl_from_worker *extra;
            if (!replies[rank])
                GL_TRY(gl_cluster_collect(cluster, rank, kind, &replies[rank], err));
            if (replies[rank])
                GL_TRY(gl_cluster_collect(cluster, rank, GL_NO_REPLY, &extra, err));
            missing += !replies[rank];
            fds[rank] = gl_control_interest(cluster->links[rank]);
        }
        if (missing == 0)
            return GL_OK;
        GL_TRY(gl_cluster_check_heartbeats(cluster, err));
        GL_TRY(check_progress(cluster, kind, replies, err));
        GL_TRY(cluster->watch.check(cluster->watch.context, err));
        poll(fds, cluster->worker_count, WATCH_MS);
    }
}

gl_status gl_cluster_ask(gl_cluster *cluster, const gl_to_worker *request, int expected_kind,
                         gl_from_worker ***replies, gl_error *err) {
    if (request)
        GL_TRY(post_to_all(cluster, request, err));
    *replies = gl_alloc(cluster->worker_count, sizeof **replies);
    struct pollfd *fds = gl_alloc(cluster->worker_count, sizeof *fds);
    gl_status status = await_replies(cluster, expected_kind, *replies, fds, err);
    free(fds);
    if (status != GL_OK) {
        cluster->failed = true;
        gl_cluster_free_replies(cluster, *replies);
    }
    return status;
}

void gl_cluster_free_replies(const gl_cluster *cluster, gl_from_worker **replies) {
    for (uint32_t rank = 0; rank < cluster->worker_count; rank++)
        gl_control_free(replies[rank]);
    free(replies);
}

gl_status gl_cluster_measure(gl_cluster *cluster, gl_cluster_peaks *peaks, gl_error *err) {
    Gramline__Control__Empty nothing = GRAMLINE__CONTROL__EMPTY__INIT;
    gl_from_worker **replies;
    GL_TRY(gl_cluster_ask(cluster, GL_TO_WORKER(MEASURE, measure, &nothing), GL_FROM_WORKER(PEAKS),
                          &replies, err));
    *peaks = (gl_cluster_peaks){0};
    bool complete = true;
    for (uint32_t rank = 0; rank < cluster->worker_count; rank++) {
        complete &= replies[rank]->peaks->flops > 0;
        peaks->bytes_per_second += replies[rank]->peaks->bytes_per_second;
        peaks->flops += replies[rank]->peaks->flops;
        peaks->fp8_flops += replies[rank]->peaks->fp8_flops;
    }
    if (!complete)
        *peaks = (gl_cluster_peaks){0};
    gl_cluster_free_replies(cluster, replies);
    return GL_OK;
}

bool gl_cluster_stop(gl_cluster *cluster, double seconds) {
    Gramline__Control__Empty nothing = GRAMLINE__CONTROL__EMPTY__INIT;
    gl_error closed;
    if (cluster->failed ||
        post_to_all(cluster, GL_TO_WORKER(STOP, stop, &nothing), &closed) != GL_OK)
        return false;
    /* Every link is read, since a worker may be blocked on sending a late result while another
     * waits for it. */
    for (double until = gl_seconds() + seconds; gl_seconds() < until; gl_sleep(0.001)) {
        uint32_t open = 0;
        for (uint32_t rank = 0; rank < cluster->worker_count; rank++) {
            gl_from_worker *late;
            open += gl_control_collect(cluster->links[rank], &late, &closed) == GL_OK;
            if (late)
                take_expert_loads(cluster, rank, late);
            gl_control_free(late);
        }
        if (open == 0)
            return true;
    }
    return false;
}
