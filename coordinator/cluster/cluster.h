/* cluster.h: the coordinator's links to its workers, and the watch for one that dies or hangs. A
 * cluster lasts as long as one set of worker processes; recovery makes a new one.
 *
 * Threads: one at a time, which is the engine's while it runs. Once it is deployed, any holder of a
 * reference may read its workers, usage, sizing and layout. */
#ifndef GL_COORDINATOR_CLUSTER_CLUSTER_H
#define GL_COORDINATOR_CLUSTER_CLUSTER_H
#include "coordinator/cluster/baseline.h"
#include "coordinator/cluster/expert_loads.h"
#include "coordinator/cluster/sizing.h"
#include "parallel/control/rendezvous.h"
#include "parallel/control/step_pack.h"
#include "parallel/control/usage.h"

/* The expected kind of reply from a worker that should send none. */
enum { GL_NO_REPLY = -1 };

/* What a worker is and holds, as `gramline status` shows it. */
typedef struct {
    uint32_t rank, stage, lane, tp_rank;
    uint32_t first_layer, end_layer, experts;
    uint64_t table_rows;
    uint64_t bytes; /* of weights on the device */
    uint32_t pid, threads;
    char host[72], device[96];
} gl_worker_info;

/* `check` is called often during a long wait, and ends the wait by failing. That is how a signal or
 * the death of mpirun interrupts a start. */
typedef struct {
    gl_status (*check)(void *context, gl_error *err);
    void *context;
    bool (*mpirun_was_killed)(void *context); /* may be NULL */
} gl_watch;

/* How long workers are waited for. */
typedef struct {
    uint32_t heartbeat_seconds, step_seconds;
} gl_timeouts;

enum { GL_DEFAULT_STEP_SECONDS = 600 };

typedef struct gl_cluster {
    _Atomic uint32_t holders;
    uint32_t worker_count;
    gl_control **links; /* by rank, as are the workers */
    gl_worker_info *workers;
    gl_usage *usage;  /* as of each one's latest heartbeat */
    int hangups;      /* an epoll set, which lists closed links in the order that they closed */
    uint32_t mpi_job; /* its number, once a worker has joined */
    gl_watch watch;
    gl_packed_step packed_step;
    bool failed; /* a worker has failed or broken the protocol, so they can only be killed */
    bool lost;   /* the cause is that one died or fell silent */
    bool silent; /* it fell silent */

    double clock;       /* seconds of watching, without any time that it was suspended */
    double *last_seen;  /* on that clock, by rank */
    uint64_t *progress; /* as of each one's latest heartbeat */
    double progressed;  /* on that clock: when any of those last grew */
    double next_check;  /* in gl_seconds, for gl_cluster_check_heartbeats */

    gl_baseline *baseline; /* its owner's, which sets it before the workers load */

    /* Its owner may set these before the workers join. */
    gl_timeouts timeouts;
    bool replaceable;              /* its owner starts new workers if it fails; see engine.h */
    uint64_t restarts;             /* of the workers, before this cluster */
    gl_expert_loads *expert_loads; /* its owner's; may be NULL */

    /* Set by deploy.c. */
    gl_sizing sizing;
    gl_layout layout;
    gl_expert_room expert_room;
    int32_t *experts;            /* a table for each layer */
    uint32_t pages, state_slots; /* of one lane */
} gl_cluster;

gl_cluster *gl_cluster_create(uint32_t worker_count, gl_watch watch);
/* A cluster counts references, and its creator has the first. The last release closes the links and
 * frees it. Releasing NULL does nothing. */
gl_cluster *gl_cluster_hold(gl_cluster *cluster);
void gl_cluster_release(gl_cluster *cluster);
/* Closes the links, which ends any worker that is left and not frozen. */
void gl_cluster_hang_up(gl_cluster *cluster);
/* Waits until every worker has joined. */
gl_status gl_cluster_gather(gl_cluster *cluster, gl_rendezvous *place, gl_error *err);

/* Marks the cluster failed, and puts the worker's rank and host before the message. */
gl_status gl_cluster_blame(gl_cluster *cluster, uint32_t rank, gl_error *err);
/* Returns whether the failure is one that no request can cause: a frozen worker, a host that is cut
 * off, or a killed mpirun. A request can make a worker die, fail or hang, but heartbeats go on. */
bool gl_cluster_failed_from_outside(const gl_cluster *cluster);
/* Fails if a worker has been silent for too long. Call it by `next_check`, or more often. */
gl_status gl_cluster_check_heartbeats(gl_cluster *cluster, gl_error *err);
/* Sends each worker its view of a step, without waiting. A step of clips goes only to the workers
 * of its lane. */
gl_status gl_cluster_post_step(gl_cluster *cluster, const gl_step_message *step, gl_error *err);
/* Sends the latest step's masks to a lane's workers in the last stage, without waiting. */
gl_status gl_cluster_post_masks(gl_cluster *cluster, uint32_t lane, const uint32_t *masks,
                                size_t words, gl_error *err);
/* Gives a worker's next message if it has come, and otherwise NULL. It takes in heartbeats and the
 * experts' loads. A Failure, a closed link and any kind but the expected one are errors. */
gl_status gl_cluster_collect(gl_cluster *cluster, uint32_t rank, int expected_kind,
                             gl_from_worker **out, gl_error *err);
/* Sends `request` to every worker, unless it is NULL, and waits for one reply from each. It fails
 * if that takes long while none of them makes progress. On success the caller frees the replies
 * with gl_cluster_free_replies. */
gl_status gl_cluster_ask(gl_cluster *cluster, const gl_to_worker *request, int expected_kind,
                         gl_from_worker ***replies, gl_error *err);
void gl_cluster_free_replies(const gl_cluster *cluster, gl_from_worker **replies);

typedef struct {
    double bytes_per_second, flops, fp8_flops;
} gl_cluster_peaks;

/* Has all workers measure their bandwidth and arithmetic at once, and gives the sums, or zeros if
 * one could not. No step may be in flight. */
gl_status gl_cluster_measure(gl_cluster *cluster, gl_cluster_peaks *peaks, gl_error *err);
/* Tells the workers to stop. Returns whether all of them hung up in time. */
bool gl_cluster_stop(gl_cluster *cluster, double seconds);

#endif
