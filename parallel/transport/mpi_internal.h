/* mpi_internal.h: what the files that call MPI share. */
#ifndef GL_PARALLEL_TRANSPORT_MPI_INTERNAL_H
#define GL_PARALLEL_TRANSPORT_MPI_INTERNAL_H
#include <mpi.h>

#include "base/status.h"

/* How to address the job's workers. */
struct gl_mpi_peers {
    int first_worker; /* the rank in the job of worker 0 */
    MPI_Comm tables;  /* a copy of MPI_COMM_WORLD for table rows */
};

static inline gl_status gl_mpi_check(int code, const char *call, gl_error *err) {
    if (code == MPI_SUCCESS)
        return GL_OK;
    char text[MPI_MAX_ERROR_STRING] = "";
    int length = 0;
    MPI_Error_string(code, text, &length);
    return gl_fail(err, GL_UNAVAILABLE, "%s failed: %s", call, text);
}

#define GL_TRY_MPI(function, ...) GL_TRY(gl_mpi_check(function(__VA_ARGS__), #function, err))

#endif
