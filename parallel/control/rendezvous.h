/* rendezvous.h: how control links are opened. The coordinator listens and writes a ticket; a
 * worker that holds it connects with gl_control_connect. */
#ifndef GL_PARALLEL_CONTROL_RENDEZVOUS_H
#define GL_PARALLEL_CONTROL_RENDEZVOUS_H
#include "parallel/control/control.h"

typedef struct gl_rendezvous gl_rendezvous;

/* Listens on a free port, on loopback alone unless `other_hosts`. */
gl_status gl_rendezvous_open(bool other_hosts, gl_rendezvous **out, gl_ticket *ticket,
                             gl_error *err);
/* Waits up to `timeout_ms` for a worker. Returns its link and its Join message, or else NULL. A
 * connection without the secret is dropped, and delays nobody. */
gl_control *gl_rendezvous_accept(gl_rendezvous *place, int timeout_ms, gl_from_worker **join);
/* Accepts NULL. Links already returned stay open. */
void gl_rendezvous_close(gl_rendezvous *place);
/* Fails if the last connection could not be accepted for want of a file descriptor. */
gl_status gl_rendezvous_check(const gl_rendezvous *place, gl_error *err);

/* A worker calls this. It connects, and sends Join with the ticket's secret. */
gl_status gl_control_connect(const gl_ticket *ticket, uint32_t rank, gl_control **out,
                             gl_error *err);

#endif
