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
    uint32_t core_rank, core_sharers; /* among the workers that may run on its cores */
    bool crowded;                     /* those outnumber its cores */
} gl_worker_place;

/* These three read the environment, so they work before MPI starts. The first returns whether
 * mpirun or srun started this process. */
bool gl_job_launched(void);
/* Returns the rank that mpirun has given this process. */
uint32_t gl_job_promised_rank(void);
/* Returns Open MPI's number for the job, or 0. */
uint32_t gl_job_number(void);
/* Removes a job's shared-memory files on this host, which mpirun leaves if it ends in haste. */
void gl_job_sweep(uint32_t number);
/* The job's other processes get `seconds` to do their part in this call and each below. Where MPI
 * cannot be interrupted, that time ends this process. */
gl_status gl_job_start(uint64_t seconds, gl_job **out, gl_error *err);
/* These count all of the job's processes, a coordinator included. */
uint32_t gl_job_rank(const gl_job *job);
uint32_t gl_job_size(const gl_job *job);
/* Gives every process rank 0's bytes. The others wait, asleep, for as long as rank 0 lives, since
 * it may have a large batch to read first. */
gl_status gl_job_broadcast(gl_job *job, void *data, size_t bytes, gl_error *err);

/* Numbers the workers, and finds which share a host. All processes call this together, once. It
 * leaves a coordinator's `place` alone. */
gl_status gl_job_form_workers(gl_job *job, bool rank_0_coordinates, gl_worker_place *place,
                              gl_error *err);
/* Returns the place that gl_job_form_workers gave, or with no job that of a single worker. */
gl_worker_place gl_job_place(const gl_job *job);
/* Returns, for each worker, the first worker of its host. `job` may be NULL. */
const uint32_t *gl_job_hosts(const gl_job *job);
/* Once the workers are formed, returns whether any process is on another host than rank 0. */
bool gl_job_spans_hosts(const gl_job *job);
/* For the files that call MPI themselves; mpi_internal.h defines the result. */
const struct gl_mpi_peers *gl_job_peers(const gl_job *job);

/* Ends every process of the job, and gives mpirun this exit status. */
_Noreturn void gl_job_abort(gl_job *job, int exit_status);
/* Waits for all processes to call it, so after a failure abort instead. Accepts NULL. */
void gl_job_finish(gl_job *job);

/* Returns how long to sleep between tests of a request. It grows with the wait, so that waking late
 * adds about a sixteenth to it. */
double gl_poll_pause(double waited_seconds);

#endif
