/* mpi_internal.h: what the files that call MPI share. */
#ifndef GL_PARALLEL_TRANSPORT_MPI_INTERNAL_H
#define GL_PARALLEL_TRANSPORT_MPI_INTERNAL_H
#include <mpi.h>

#include "parallel/transport/mpi_job.h"

struct gl_job {
    uint64_t seconds; /* that a collective call may take */
    int rank, size;
    int first_worker; /* the rank in the job of worker 0 */
    gl_worker_place place;
    bool spans_hosts;
    MPI_Comm tables; /* a copy of MPI_COMM_WORLD for table rows */
};

gl_status gl_mpi_check(int code, const char *call, gl_error *err);
#define GL_TRY_MPI(function, ...) GL_TRY(gl_mpi_check(function(__VA_ARGS__), #function, err))

#endif
