/* mpi_exchange.h: a set of transfers of host memory between workers. */
#ifndef GL_PARALLEL_TRANSPORT_MPI_EXCHANGE_H
#define GL_PARALLEL_TRANSPORT_MPI_EXCHANGE_H
#include "parallel/transport/links.h"
#include "parallel/transport/mpi_job.h"

/* Transfers match only within one kind. Table rows have a communicator of their own. */
typedef enum {
    GL_TRAFFIC_STAGES,
    GL_TRAFFIC_LANES,
    GL_TRAFFIC_GATHERS,
    GL_TRAFFIC_START_UP,
    GL_TRAFFIC_TABLE_ROWS,
} gl_traffic;

/* Threads: one uses an exchange; others may use other exchanges. */
typedef struct gl_exchange gl_exchange;

/* `job` may be NULL if nothing will be added. */
gl_exchange *gl_exchange_create(gl_job *job, gl_traffic traffic);
/* Starts one transfer. The caller must leave its memory alone until the exchange is done. */
gl_status gl_exchange_add(gl_exchange *exchange, gl_transfer transfer, gl_error *err);
/* Does the same for `rows` runs of the transfer's size, which begin `stride` bytes apart. MPI packs
 * them through its own buffers. The peer gives the same rows and size, with any stride. */
gl_status gl_exchange_add_rows(gl_exchange *exchange, gl_transfer row, uint32_t rows, size_t stride,
                               gl_error *err);
/* Sets how long a wait spins before it sleeps. A spin is never shorter than it is at first. */
void gl_exchange_set_spin(gl_exchange *exchange, double seconds);
/* MPI moves data only while it is called, so keep testing until done. It is then empty again. */
gl_status gl_exchange_test(gl_exchange *exchange, bool *done, gl_error *err);
/* Tests until the exchange is done, and sleeps between tests after a brief spin. A failure names
 * the peers that were still awaited. */
gl_status gl_exchange_wait(gl_exchange *exchange, double timeout_seconds, gl_error *err);
/* Accepts NULL, and waits for no peer: unfinished transfers are abandoned. */
void gl_exchange_destroy(gl_exchange *exchange);

#endif
