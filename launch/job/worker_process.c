#include "launch/job/worker_process.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/host/cores.h"
#include "base/host/numa.h"
#include "base/log.h"
#include "base/memory.h"
#include "launch/cli/exit_status.h"
#include "launch/cli/options.h"
#include "launch/job/session_folder.h"
#include "launch/job/signals.h"
#include "model/weights/checkpoint.h"
#include "parallel/control/rendezvous.h"
#include "worker/worker.h"

enum { BEATS_PER_TIMEOUT = 10, LEAST_UNREACHABLE_SECONDS = 3, PROGRESS_KIB = 16 << 10 };

typedef struct {
    gl_control *link;
    uint32_t timeout_seconds, mpi_job;
    pthread_t thread;
    atomic_bool finished;
    gl_usage usage;
} heartbeat;

/* A load reads the checkpoint, or with random weights at least fills memory. */
static uint64_t measure_progress(void) {
    struct rusage used = {0};
    getrusage(RUSAGE_SELF, &used);
    return gl_checkpoint_bytes_read() + (uint64_t)used.ru_maxrss / PROGRESS_KIB;
}

/* The main thread may be loading, computing or waiting for a peer. This one sends heartbeats
 * all the while, and ends the process when the coordinator has gone. */
static void *send_heartbeats(void *context) {
    const heartbeat *self = context;
    Gramline__Control__Heartbeat body = GRAMLINE__CONTROL__HEARTBEAT__INIT;
    gl_from_worker message = GRAMLINE__CONTROL__FROM_WORKER__INIT;
    message.kind_case = GRAMLINE__CONTROL__FROM_WORKER__KIND_HEARTBEAT;
    message.heartbeat = &body;
    double usage[GL_USAGE_KINDS];
    body.usage = usage;
    body.n_usage = GL_USAGE_KINDS;
    int pause_ms = (int)GL_MIN(self->timeout_seconds, BEATS_PER_TIMEOUT) * 1000 / BEATS_PER_TIMEOUT;
    double limit = GL_MAX(self->timeout_seconds, LEAST_UNREACHABLE_SECONDS);
    while (!gl_control_await_close(self->link, pause_ms)) {
        for (size_t i = 0; i < GL_USAGE_KINDS; i++)
            usage[i] = self->usage.totals[i];
        body.progress = measure_progress();
        gl_control_offer(self->link, &message);
        if (gl_control_unanswered_seconds(self->link) > limit) {
            gl_log("the coordinator's host has not answered for %.0f s", limit);
            break;
        }
    }
    if (self->finished)
        return NULL;
    gl_job_sweep(self->mpi_job);
    gl_session_folder_remove_own();
    _exit(GL_EXIT_FAILED);
}

static gl_status join_coordinator(heartbeat *self, const gl_device_flags *flags, uint32_t rank,
                                  const gl_ticket *ticket, gl_error *err) {
    char name[32];
    snprintf(name, sizeof name, "worker %u", rank);
    gl_log_set_name(name);
    gl_signals_leave();
    dup2(STDERR_FILENO, STDOUT_FILENO); /* what libraries print must not mix with results */
    self->mpi_job = gl_job_number();
    self->timeout_seconds = gl_heartbeat_seconds(flags);
    GL_TRY(gl_control_connect(ticket, rank, &self->link, err));
    if (pthread_create(&self->thread, NULL, send_heartbeats, self) != 0)
        return gl_fail(err, GL_RESOURCE_EXHAUSTED, "cannot start a thread");
    return GL_OK;
}

/* Returns the worker's count of threads. It must run before the device starts them. */
static uint32_t take_cores(const gl_device_flags *flags, gl_worker_place place) {
    uint32_t share = GL_MAX(gl_host_cores() / place.core_sharers, 1);
    uint32_t threads = flags->threads ? flags->threads : share;
    if (gl_choose_device((gl_device_kind)flags->device) == GL_DEVICE_CPU)
        gl_numa_bind((gl_numa_worker){place.core_rank, place.core_sharers, threads});
    return threads;
}

static int work(heartbeat *self, const gl_device_flags *flags, gl_job *job) {
    gl_error err;
    gl_worker_options options = {
        .control = self->link,
        .job = job,
        .usage = &self->usage,
        .device = {.kind = (gl_device_kind)flags->device,
                   .dtype = (gl_dtype)flags->dtype,
                   .deterministic = flags->deterministic,
                   .threads = take_cores(flags, gl_job_place(job))},
    };
    /* After a failure it stays until the coordinator has heard why: an exit would have mpirun
     * kill the others, and any of those deaths could be taken for the cause. */
    if (gl_worker_run(&options, &err) == GL_OK) {
        self->finished = true;
        shutdown(gl_control_socket(self->link), SHUT_RD); /* wakes the heartbeat thread */
    }
    pthread_join(self->thread, NULL);
    gl_control_close(self->link);
    gl_job_finish(job);
    return GL_EXIT_OK;
}

int gl_work(const gl_device_flags *flags, gl_job *job, const gl_ticket *ticket) {
    heartbeat self = {0};
    gl_error err;
    if (join_coordinator(&self, flags, gl_job_place(job).rank, ticket, &err) != GL_OK)
        return gl_failed_to_start(&err);
    return work(&self, flags, job);
}

static gl_status join_job(const gl_device_flags *flags, uint32_t rank, gl_job **job,
                          gl_error *err) {
    gl_worker_place place;
    GL_TRY(gl_job_start(gl_start_seconds(flags), job, err));
    GL_TRY(gl_job_form_workers(*job, false, &place, err));
    if (place.rank != rank)
        return gl_fail(err, GL_FAILED_PRECONDITION,
                       "MPI made it rank %u; is mpirun from the MPI that Gramline was built with?",
                       place.rank);
    return GL_OK;
}

int gl_worker_main(int argc, char **argv) {
    gl_device_flags flags = {0};
    bool alone = false;
    const gl_option options[] = {
        GL_DEVICE_OPTIONS(flags),
        {"--alone", NULL, "be the only worker, and use no MPI", .flag = &alone},
    };
    const gl_command command = {
        "Internal: the process that serve, run and bench start as a worker.",
        "gramline serve MODEL --workers 2", options, GL_COUNT(options)};
    int status;
    if (!gl_parse_options(&command, argc, argv, &status))
        return status;
    const char *text = getenv(GL_TICKET_VARIABLE);
    if (!text)
        return gl_usage_error(argv[0], "only a coordinator starts workers");
    gl_ticket ticket;
    snprintf(ticket.text, sizeof ticket.text, "%s", text);

    /* It joins before MPI starts, since that waits for every peer, dead or frozen too. */
    uint32_t rank = alone ? 0 : gl_job_promised_rank();
    heartbeat self = {0};
    gl_job *job = NULL;
    gl_error err;
    if (join_coordinator(&self, &flags, rank, &ticket, &err) != GL_OK)
        return gl_failed_to_start(&err);
    if (alone || join_job(&flags, rank, &job, &err) == GL_OK)
        return work(&self, &flags, job);
    gl_control_send_failure(self.link, &err);
    pthread_join(self.thread, NULL);
    return GL_EXIT_USAGE;
}
