/* server.h: a gRPC server whose handlers block, each call on a thread of its own. */
#ifndef GL_PROTO_RPC_SERVER_H
#define GL_PROTO_RPC_SERVER_H
#include <stdbool.h>

#include "base/quota.h"
#include "base/status.h"
#include "proto/rpc/rpc.h"

/* At this many calls, or fewer if memory is short, an idle one makes way for a new one. With none
 * idle the new one gets RESOURCE_EXHAUSTED. Those to health are counted apart, so that neither kind
 * can crowd out the other. */
enum { GL_RPC_MAX_CALLS = 4096, GL_RPC_MAX_HEALTH_CALLS = 1024 };
/* What a call counts against the server's memory: its thread, gRPC's state, and the allowances for
 * a small message and small results. */
enum { GL_RPC_CALL_BYTES = 192 << 10, GL_RPC_CALLER_BYTES = 32 };
/* The one service that needs no credentials. */
#define GL_HEALTH_SERVICE "grpc.health.v1.Health"

typedef struct gl_rpc_server gl_rpc_server;
typedef struct gl_rpc_call gl_rpc_call;

/* Zero is the default of each. The paths must outlive the server. */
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
/* HOST:PORT, with the real port. */
const char *gl_rpc_server_address(const gl_rpc_server *server);
/* Reads the listener's files again. After a failure the server keeps all that it had. Threads: one
 * at a time. */
gl_status gl_rpc_server_reload(gl_rpc_server *server, gl_error *err);
/* Asks clients to make their next calls on new connections. Open calls go on, and it waits up to a
 * second for them to be acknowledged. */
void gl_rpc_server_send_away(gl_rpc_server *server);
/* Gives open calls a second to end, cancels the rest and waits for their handlers. Accepts NULL. */
void gl_rpc_server_stop(gl_rpc_server *server);

/* Threads: one may read a call while another writes to it. Both end before the handler returns. */

/* Gives the client's next message, for gl_message_free, or NULL once it has sent its last or the
 * call is cancelled. The client may be silent between messages, but not within one. */
gl_status gl_rpc_read(gl_rpc_call *call, const ProtobufCMessageDescriptor *type, void **message,
                      gl_error *err);
/* The same, for a method that takes exactly one message, which must come soon. */
gl_status gl_rpc_read_one(gl_rpc_call *call, const ProtobufCMessageDescriptor *type, void **message,
                          gl_error *err);
/* The same, for a message whose fields do not matter. */
gl_status gl_rpc_skip_one(gl_rpc_call *call, const ProtobufCMessageDescriptor *type, gl_error *err);
/* For a message that outlives the next read. The caller must resize its share of the memory to 0.
 */
gl_share gl_rpc_keep_message(gl_rpc_call *call);
/* Sends the response headers now, instead of with the first reply. */
void gl_rpc_acknowledge(gl_rpc_call *call);
/* Waits while the client is not reading. Fails once the call is cancelled, or if the server has no
 * memory for a large message. */
gl_status gl_rpc_write(gl_rpc_call *call, const ProtobufCMessage *message, gl_error *err);
/* The same, but the caller counts these bytes, and gRPC's copy of them, against the memory. */
gl_status gl_rpc_write_packed(gl_rpc_call *call, const char *bytes, size_t size, gl_error *err);
/* An idle call only waits, and makes way when the server is full. A call is idle from its start,
 * until a message arrives. Any thread may call this, under any lock. */
void gl_rpc_set_idle(gl_rpc_call *call, bool idle);
/* A hash of the call's token and certificate, with a secret of this server's. */
void gl_rpc_caller(const gl_rpc_call *call, uint8_t caller[GL_RPC_CALLER_BYTES]);
/* For a call that a draining server refuses, before any reply. It closes the port, and has the
 * client send the call again elsewhere. */
void gl_rpc_turn_away(gl_rpc_call *call);
/* Ends the call with this error, whatever its handler returns. */
void gl_rpc_cancel(gl_rpc_call *call, const gl_error *cause);
/* When the client gives up, in gl_seconds, or 0 for never. */
double gl_rpc_call_deadline(const gl_rpc_call *call);
/* Whether it has been cancelled, passed its deadline or lost its connection. It takes no lock. */
bool gl_rpc_is_over(const gl_rpc_call *call);
/* Has `notify` run, on any thread, when the call is cancelled, passes its deadline or loses its
 * connection, and at once if it already has. Pass NULL before `context` goes away. */
void gl_rpc_on_cancel(gl_rpc_call *call, void (*notify)(void *context), void *context);

#endif
