/* gate.h: what stands between clients and gRPC core.
 *
 * Left to itself, gRPC accepts connections until the process has no descriptor left, and takes in
 * a whole message before anyone can see its size. So the gate owns the port. It ends TLS, passes
 * each connection's bytes to gRPC through a socket pair, and reads the frames' headers on the way.
 * Threads: the gate has one of its own, and any thread may call in. */
#ifndef GL_PROTO_RPC_GATE_H
#define GL_PROTO_RPC_GATE_H
#include "proto/rpc/credentials.h"

/* A connection takes its socket and both ends of a pair. */
enum { GL_GATE_FILES_PER_CONNECTION = 3 };

typedef struct gl_gate gl_gate;
/* One call, as the gate sees it. */
typedef struct gl_gate_stream gl_gate_stream;

/* Takes over `listener` and `tls`, which may be NULL. `core` has started. At `most_connections`, an
 * idle one makes way for a newcomer; `limit` tells the log what sets that number. */
gl_status gl_gate_start(int listener, SSL_CTX *tls, grpc_server *core, uint32_t most_connections,
                        const char *limit, gl_gate **out, gl_error *err);
/* Takes over `tls`, for new connections. Open ones have their certificates checked against it. */
void gl_gate_change_tls(gl_gate *gate, SSL_CTX *tls);
/* Sends GOAWAY on the open connections, so that their clients make further calls on new ones. */
void gl_gate_send_away(gl_gate *gate);
/* Closes the port. After this gRPC gets no new connection. */
void gl_gate_close(gl_gate *gate);
/* Gives clients a second to take their last bytes. Release every stream first. Accepts NULL. */
void gl_gate_stop(gl_gate *gate);

/* gRPC takes in new calls as fast as they come, with no limit. So the gate passes on only a few
 * hundred, until it hears that the server has caught up with them. The first takes no lock. */
bool gl_gate_is_ahead(const gl_gate *gate);
void gl_gate_note_caught_up(gl_gate *gate);

/* The stream of the call that has these headers, or NULL if it has closed. It starts idle. */
gl_gate_stream *gl_gate_claim(gl_gate *gate, const grpc_metadata_array *headers);
/* Accepts NULL. */
void gl_gate_release(gl_gate_stream *stream);

typedef struct {
    uint64_t messages;                /* whose size has come */
    uint32_t size;                    /* of the latest */
    bool ended;                       /* no more will come */
    uint64_t bytes, connection_bytes; /* of messages, so far */
} gl_arrivals;

/* Waits until more than `messages` have begun, or no more will, or gl_seconds is `until`. */
gl_arrivals gl_gate_await(gl_gate_stream *stream, uint64_t messages, double until);
/* Ends that wait, and every later one. */
void gl_gate_interrupt(gl_gate_stream *stream);
/* Whether its client has a certificate that the server trusts. */
bool gl_gate_certificate(gl_gate_stream *stream, gl_shown_credentials *shown);
/* Its client has credentials, so strangers' connections make way before this one. */
void gl_gate_admit(gl_gate_stream *stream);
/* A connection may make way only while all its streams are idle. These two take no lock. */
void gl_gate_set_idle(gl_gate_stream *stream, bool idle);
/* In gl_seconds, or 0 if it is not idle. */
double gl_gate_idle_since(const gl_gate_stream *stream);
/* The stream's call has been cancelled to make way. It cannot end while its client reads nothing,
 * so the gate then drops the connection. */
void gl_gate_note_evicted(gl_gate_stream *stream);
/* Closes the port, and tells the client that this call was never seen. gRPC's clients then send it
 * again on a new connection, which a balancer gives to another server. */
void gl_gate_turn_away(gl_gate_stream *stream);

#endif
