/* gate.h: a proxy inside the process, between clients and gRPC core.
 *
 * Left to itself, gRPC accepts connections until the process has no descriptor left, and takes in
 * a whole message before anyone can see its size. So the gate owns the port. It terminates TLS,
 * passes each connection's bytes to gRPC through a socket pair, and follows the frames on the way.
 * It can own a second port, whose connections go to an HTTP/1 server in the same way, so that both
 * share one TLS context and one limit on connections.
 * Threads: the gate has one of its own, and any thread may call in. */
#ifndef GL_PROTO_RPC_GATE_H
#define GL_PROTO_RPC_GATE_H
#include "proto/rpc/credentials.h"
#include "proto/rpc/frames.h"

/* A connection takes its socket and both ends of a pair. */
enum { GL_GATE_FILES_PER_CONNECTION = 3 };

typedef struct gl_gate gl_gate;

/* Takes over `listener` and `tls`, which may be NULL. `core` has started. At `most_connections`, an
 * idle connection is evicted for a new one; `limit` tells the log what sets that number. */
gl_status gl_gate_start(int listener, SSL_CTX *tls, grpc_server *core, uint32_t most_connections,
                        const char *limit, gl_gate **out, gl_error *err);
/* Takes over `tls`, for new connections. Open ones have their certificates checked against it. */
void gl_gate_change_tls(gl_gate *gate, SSL_CTX *tls);
/* Sends GOAWAY on the open connections, so that their clients make further calls on new ones. */
void gl_gate_send_goaway(gl_gate *gate);
/* Closes the ports. After this neither server gets a new connection. */
void gl_gate_close(gl_gate *gate);
/* Gives clients a second to take their last bytes. Release every stream first. Accepts NULL. */
void gl_gate_stop(gl_gate *gate);

/* gRPC takes in new calls as fast as they come, with no limit. So the gate passes on only a few
 * hundred, until it is told that the server has caught up. gl_gate_is_ahead takes no lock. */
bool gl_gate_is_ahead(const gl_gate *gate);
void gl_gate_note_caught_up(gl_gate *gate);

/* The stream of the call that has these headers, or NULL if it has closed. It starts idle. Only its
 * `idle_since` may be used directly. A connection is idle while all its streams are. */
gl_http2_stream *gl_gate_claim(gl_gate *gate, const grpc_metadata_array *headers);
/* Accepts a NULL stream. */
void gl_gate_release(gl_gate *gate, gl_http2_stream *stream);

/* Waits until more than `messages` have begun, or no more will, or gl_seconds is `until`. */
gl_arrivals gl_gate_await(gl_gate *gate, gl_http2_stream *stream, uint64_t messages, double until);
/* Ends that wait, and every later one. */
void gl_gate_interrupt(gl_gate *gate, gl_http2_stream *stream);
/* Whether the stream's client has a certificate that the server trusts. */
bool gl_gate_certificate(gl_gate *gate, gl_http2_stream *stream, gl_shown_credentials *shown);
/* The stream's client has shown credentials, so anonymous connections are evicted before its own.
 */
void gl_gate_note_authenticated(gl_gate *gate, gl_http2_stream *stream);
/* The stream's call has been evicted. It cannot end while its client reads nothing, so the gate
 * then drops the connection. */
void gl_gate_note_evicted(gl_gate *gate, gl_http2_stream *stream);
/* Closes the port, and tells the client that this call was never seen. gRPC's clients then send it
 * again on a new connection, which a balancer gives to another server. */
void gl_gate_turn_away(gl_gate *gate, gl_http2_stream *stream);

/* ---- HTTP/1. */

/* Gets one end of a socket pair, which it must close, and the key of the connection's stream. It
 * runs under the gate's lock. The stream starts idle, and due when the handshakes must be over. */
typedef void gl_gate_handover(void *context, int socket, uint64_t key);

/* Takes over `listener`, even if it fails. Call it at most once. */
gl_status gl_gate_open_http1(gl_gate *gate, int listener, gl_gate_handover *hand_over,
                             void *context, gl_error *err);
/* The stream that has this key, or NULL if it has closed. Its `due` may be used directly too. */
gl_http2_stream *gl_gate_claim_key(gl_gate *gate, uint64_t key);
/* Has `notify` run under the gate's lock when the stream closes, and at once if it has. Pass NULL
 * before `context` goes away. */
void gl_gate_on_close(gl_gate *gate, gl_http2_stream *stream, void (*notify)(void *context),
                      void *context);

#endif
