/* mpi_progress.h: keeps an exchange moving while its owner computes or sleeps, since MPI moves data
 * only while it is called. Its thread starts when it is first needed. */
#ifndef GL_PARALLEL_TRANSPORT_MPI_PROGRESS_H
#define GL_PARALLEL_TRANSPORT_MPI_PROGRESS_H
#include "parallel/transport/mpi_exchange.h"

typedef struct gl_mpi_progress gl_mpi_progress;

/* The exchange must outlive it. */
gl_mpi_progress *gl_mpi_progress_create(gl_exchange *exchange);
/* Takes over the exchange, which the caller must leave alone until gl_mpi_progress_stop. */
gl_status gl_mpi_progress_start(gl_mpi_progress *progress, gl_error *err);
/* Gives the exchange back at once, done or not, and reports any failure that the thread met. */
gl_status gl_mpi_progress_stop(gl_mpi_progress *progress, gl_error *err);
/* Ends the thread without waiting for any peer. */
void gl_mpi_progress_destroy(gl_mpi_progress *progress);

#endif
