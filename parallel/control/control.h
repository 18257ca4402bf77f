/* control.h: the link between the coordinator and one worker: the messages of control.proto over
 * TCP, each after its length.
 * Threads: any may send or wait for the close; one receives. */
#ifndef GL_PARALLEL_CONTROL_CONTROL_H
#define GL_PARALLEL_CONTROL_CONTROL_H
#include <poll.h>
#include <stdbool.h>
#include <sys/uio.h>

#include "base/status.h"
#include "parallel/control/messages.h"

/* Where the coordinator listens, and the job's secret. It travels through MPI or the environment,
 * never on a command line. */
typedef struct {
    char text[1024];
} gl_ticket;

typedef struct gl_control gl_control;

enum { GL_CONTROL_MOST_PARTS = 3, GL_DEFAULT_HEARTBEAT_SECONDS = 10 };
/* In heartbeat timeouts: how long processes may take to be launched, or to start MPI and a GPU. */
enum { GL_START_TIMEOUTS = 30 };

/* ---- A worker's end. */

/* Blocks until all is sent. */
gl_status gl_control_send(gl_control *link, const gl_from_worker *message, gl_error *err);
/* Sends `failure` as a Failure. Returns whether it went. */
bool gl_control_send_failure(gl_control *link, const gl_error *failure);
/* Blocks until a message comes, spinning briefly first. *out is NULL if nothing comes for
 * `timeout_ms`, unless that is -1. A closed link is GL_UNAVAILABLE. Release the message with
 * gl_control_free. */
gl_status gl_control_receive(gl_control *link, int timeout_ms, gl_to_worker **out, gl_error *err);
/* Receives without waiting: *out is NULL unless a whole message has come. */
gl_status gl_control_try_receive(gl_control *link, gl_to_worker **out, gl_error *err);
/* Sends a short message only if that needs no wait and nothing else is being sent. */
void gl_control_offer(gl_control *link, const gl_from_worker *message);
/* Waits up to `timeout_ms`, or for ever if that is -1, and reads nothing. Returns whether the other
 * end has closed. */
bool gl_control_await_close(gl_control *link, int timeout_ms);
/* Returns for how long the other host has left sent data unacknowledged. That tells a host that is
 * gone from a suspended process, whose host still acknowledges. */
double gl_control_unanswered_seconds(const gl_control *link);

/* ---- The coordinator's end, which never blocks on one worker. */

/* Sends what each socket takes now, and keeps the rest for gl_control_collect to send. On failure
 * *failed is the link's index. */
gl_status gl_control_post(gl_control *const *links, uint32_t count, const gl_to_worker *message,
                          uint32_t *failed, gl_error *err);
/* Posts to one link a message that is already packed, in `count` parts. */
gl_status gl_control_post_packed(gl_control *link, const struct iovec *parts, size_t count,
                                 gl_error *err);
/* Sends what is kept, and reads what has come: *out is NULL unless that is a whole message. */
gl_status gl_control_collect(gl_control *link, gl_from_worker **out, gl_error *err);
/* Returns what to poll for once gl_control_collect has given NULL. */
struct pollfd gl_control_interest(const gl_control *link);
/* Returns whether any bytes have come since the last call, or are there to be read. */
bool gl_control_has_received(gl_control *link);

/* ---- Either end. */

int gl_control_socket(const gl_control *link);
/* Works like poll, but spins for a time before it sleeps, since waking a thread costs more than a
 * message. */
int gl_control_poll(struct pollfd *fds, size_t count, double spin_seconds, int timeout_ms);
/* Takes over a connected socket. */
gl_control *gl_control_adopt(int socket);
/* Until it is trusted, an adopted link refuses any message too long to be a Join. */
void gl_control_trust(gl_control *link);
/* These accept NULL. */
void gl_control_free(void *message);
void gl_control_close(gl_control *link);

#endif
