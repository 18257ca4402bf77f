/* mpi_job.h: this process's place in an MPI job. A single local worker has no job, and uses no
 * MPI. Call these from the main thread. */
#ifndef GL_PARALLEL_TRANSPORT_MPI_JOB_H
#define GL_PARALLEL_TRANSPORT_MPI_JOB_H
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/status.h"

typedef struct gl_job gl_job;

typedef struct {
    uint32_t rank, workers;           /* a coordinator is not counted */
    uint32_t host_rank, host_workers; /* among the workers of this host */
    uint32_t core_sharers;            /* the workers that may run on its cores, itself included */
} gl_worker_place;

/* Whether mpirun or srun started this process, going by its environment. */
bool gl_job_launched(void);
/* The rank that mpirun has given it, going by the same. */
uint32_t gl_job_promised_rank(void);
/* Open MPI's number for the job, going by the same, or 0. */
uint32_t gl_job_number(void);
/* Removes a job's shared-memory files on this host, which mpirun leaves if it ends in haste. */
void gl_job_sweep(uint32_t number);
/* The job's other processes get `seconds` to do their part in this call and each below. Where MPI
 * cannot be interrupted, that time ends this process. */
gl_status gl_job_start(uint64_t seconds, gl_job **out, gl_error *err);
/* Among all of the job's processes. */
uint32_t gl_job_rank(const gl_job *job);
uint32_t gl_job_size(const gl_job *job);
/* Gives every process rank 0's bytes. The others wait, asleep, for as long as rank 0 lives, since
 * it may have a large batch to read first. */
gl_status gl_job_broadcast(gl_job *job, void *data, size_t bytes, gl_error *err);

/* All processes call this together, once. It leaves a coordinator's `place` alone. */
gl_status gl_job_form_workers(gl_job *job, bool rank_0_coordinates, gl_worker_place *place,
                              gl_error *err);
/* What that gave. With no job it is the place of a single worker. */
gl_worker_place gl_job_place(const gl_job *job);
/* Once the workers are formed: whether any process is on another host than rank 0. */
bool gl_job_spans_hosts(const gl_job *job);
/* For the files that call MPI themselves; mpi_internal.h defines the result. */
const struct gl_mpi_peers *gl_job_peers(const gl_job *job);

/* Ends every process of the job, and gives mpirun this exit status. */
_Noreturn void gl_job_abort(gl_job *job, int exit_status);
/* Waits for all processes to call it, so after a failure abort instead. Accepts NULL. */
void gl_job_finish(gl_job *job);

/* How long to sleep between tests, having waited so long. Waking late costs a sixteenth more. */
double gl_poll_pause(double waited_seconds);

#endif
