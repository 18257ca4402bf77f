/* server.h: a gRPC server whose handlers block, each call on a thread of its own. */
#ifndef GL_PROTO_RPC_SERVER_H
#define GL_PROTO_RPC_SERVER_H
#include "proto/rpc/call.h"
#include "proto/rpc/gate.h"

/* At this many calls, or fewer if memory is short, an idle one is evicted for a new one. With none
 * idle the new one gets RESOURCE_EXHAUSTED. Those to health are counted apart, so that neither kind
 * can crowd out the other. */
enum { GL_RPC_MAX_CALLS = 4096, GL_RPC_MAX_HEALTH_CALLS = 1024 };
/* This is the one service that needs no credentials. */
#define GL_HEALTH_SERVICE "grpc.health.v1.Health"

typedef struct gl_rpc_server gl_rpc_server;

/* Zero gives each field's default. The paths must outlive the server. */
typedef struct {
    const char *address; /* HOST:PORT; port 0 picks one */
    gl_credential_files files;
    bool insecure; /* a host other than loopback needs this, a token or an authority */
    uint64_t max_message;
    uint64_t memory;     /* for all that open calls make the server hold */
    uint32_t kept_files; /* descriptors that clients must leave, beyond a usual process's needs */
} gl_rpc_listener;

/* Gets each call that has shown its credentials. `path` is such as "/package.Service/Method". What
 * it returns ends the call. */
typedef gl_status gl_rpc_handler(gl_rpc_call *call, const char *path, void *context, gl_error *err);

gl_status gl_rpc_server_start(const gl_rpc_listener *listener, gl_rpc_handler *handle,
                              void *context, gl_rpc_server **out, gl_error *err);
/* A call's latest message counts against this, until its next read. Handlers add what else they
 * hold for a client. */
gl_quota *gl_rpc_server_memory(gl_rpc_server *server);
/* Gives HOST:PORT, with the port that was picked for port 0. */
const char *gl_rpc_server_address(const gl_rpc_server *server);
/* Reads the listener's files again. After a failure the server keeps all that it had. Threads: one
 * at a time. */
gl_status gl_rpc_server_reload(gl_rpc_server *server, gl_error *err);
/* Asks clients to make their next calls on new connections. Open calls go on, and it waits up to a
 * second for them to be acknowledged. */
void gl_rpc_server_send_away(gl_rpc_server *server);
/* Gives open calls a second to end, cancels the rest and waits for their handlers. Accepts NULL. */
void gl_rpc_server_stop(gl_rpc_server *server);

/* ---- What an HTTP/1 server shares with this one. */

/* Opens a second port, under the same rules of access. *bound is its HOST:PORT, for the caller to
 * free. */
gl_status gl_rpc_server_open_http1(gl_rpc_server *server, const char *address,
                                   gl_gate_handover *hand_over, void *context, char **bound,
                                   gl_error *err);
gl_gate *gl_rpc_server_gate(gl_rpc_server *server);
uint64_t gl_rpc_server_max_message(const gl_rpc_server *server);
/* Checks a request as it would a call. `authorization` is that header's value, or NULL. */
gl_status gl_rpc_server_authenticate(gl_rpc_server *server, gl_http2_stream *stream,
                                     const char *authorization, uint8_t caller[GL_RPC_CALLER_BYTES],
                                     gl_error *err);

#endif
