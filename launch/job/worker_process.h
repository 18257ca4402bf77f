/* worker_process.h: the process around a worker. It joins the coordinator, starts MPI, sends
 * heartbeats, and runs the loop of worker/worker.h. */
#ifndef GL_LAUNCH_JOB_WORKER_PROCESS_H
#define GL_LAUNCH_JOB_WORKER_PROCESS_H
#include "parallel/control/control.h"
#include "parallel/transport/mpi_job.h"

/* Holds the ticket of a coordinator that started its own workers. */
#define GL_TICKET_VARIABLE "GRAMLINE_TICKET"

/* What a worker must know before it meets the coordinator. */
typedef struct {
    int device; /* a gl_device_kind */
    int dtype;  /* a gl_dtype */
    uint32_t threads;
    bool deterministic;
    uint32_t heartbeat_seconds;
} gl_device_flags;

static inline uint32_t gl_heartbeat_seconds(const gl_device_flags *flags) {
    return flags->heartbeat_seconds ? flags->heartbeat_seconds : GL_DEFAULT_HEARTBEAT_SECONDS;
}

static inline uint64_t gl_start_seconds(const gl_device_flags *flags) {
    return (uint64_t)gl_heartbeat_seconds(flags) * GL_START_TIMEOUTS;
}

/* The rows of an option table that fill `flags`. */
// clang-format off
#define GL_DEVICE_OPTIONS(flags)                                                                   \
    {"--device", "auto|cpu|cuda", "what computes (default: auto, a GPU if there is one)",          \
     .choice = &(flags).device},                                                                   \
    {"--threads", "T", "of each worker (default: a host's cores are shared out)", .least = 1,      \
     .number = &(flags).threads},                                                                  \
    {"--dtype", "bf16|f32", "of matrix inputs and the KV cache (default: bf16)",                   \
     .choice = &(flags).dtype},                                                                    \
    {"--deterministic", NULL, "on CUDA too, the same bits whatever the batch or layout",           \
     .flag = &(flags).deterministic},                                                              \
    {"--heartbeat-timeout", "SECONDS", "of silence, after which a worker is lost (default: 10)",   \
     .least = 1, .number = &(flags).heartbeat_seconds}
// clang-format on

/* Works until the coordinator says stop, and returns the exit status. The process ends as soon as
 * the coordinator's does. The job's workers are formed. */
int gl_work(const gl_device_flags *flags, gl_job *job, const gl_ticket *ticket);
/* The hidden command `gramline worker`, which a coordinator starts. */
int gl_worker_main(int argc, char **argv);

#endif
