/* mpi_progress.h: keeps an exchange moving while its owner computes or sleeps, since MPI moves data
 * only while it is called. Its thread starts when it is first needed. */
#ifndef GL_MPI_COURIER_H
#define GL_MPI_COURIER_H
#include "parallel/transport/mpi_exchange.h"

typedef struct gl_courier gl_courier;

/* The exchange must outlive it. */
gl_courier *gl_courier_create(gl_exchange *exchange);
/* Takes over the exchange. Leave that alone until it is recalled. */
gl_status gl_courier_carry(gl_courier *courier, gl_error *err);
/* Gives it back at once, done or not, and reports any failure on the way. */
gl_status gl_courier_recall(gl_courier *courier, gl_error *err);
/* Waits for no peer. */
void gl_courier_destroy(gl_courier *courier);

#endif
