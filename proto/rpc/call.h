/* call.h: one call on the server, as its handler sees it.
 * Threads: one may read a call while another writes to it. Both end before the handler returns. */
#ifndef GL_PROTO_RPC_CALL_H
#define GL_PROTO_RPC_CALL_H
#include <stdbool.h>

#include "base/quota.h"
#include "base/status.h"
#include "proto/rpc/rpc.h"

/* What a call counts against the server's memory: its thread, gRPC's state, and the allowances for
 * a small message and small results. */
enum { GL_RPC_CALL_BYTES = 192 << 10 };
enum { GL_RPC_CALLER_BYTES = 32 };

typedef struct gl_rpc_call gl_rpc_call;

/* Gives the client's next message, for gl_message_free, or NULL once it has sent its last or the
 * call is cancelled. The client may be silent between messages, but not within one. */
gl_status gl_rpc_read(gl_rpc_call *call, const ProtobufCMessageDescriptor *type, void **message,
                      gl_error *err);
/* Reads the message of a method that takes exactly one, which must come soon. */
gl_status gl_rpc_read_one(gl_rpc_call *call, const ProtobufCMessageDescriptor *type, void **message,
                          gl_error *err);
/* Reads such a message and drops it, where its fields do not matter. */
gl_status gl_rpc_skip_one(gl_rpc_call *call, const ProtobufCMessageDescriptor *type, gl_error *err);
/* Hands over the latest message's share of the memory, so that the message can outlive the next
 * read. The caller must resize the share to 0. */
gl_share gl_rpc_keep_message(gl_rpc_call *call);
/* Sends the response headers now, instead of with the first reply. */
void gl_rpc_acknowledge(gl_rpc_call *call);
/* Waits while the client is not reading. Fails once the call is cancelled, or if the server has no
 * memory for a large message. */
gl_status gl_rpc_write(gl_rpc_call *call, const ProtobufCMessage *message, gl_error *err);
/* Writes a message that is packed already. The caller counts these bytes, and gRPC's copy of them,
 * against the memory. */
gl_status gl_rpc_write_packed(gl_rpc_call *call, const char *bytes, size_t size, gl_error *err);
/* An idle call only waits, and may be evicted when the server is full. A call is idle from its
 * start, until a message arrives. Any thread may call this, under any lock. */
void gl_rpc_set_idle(gl_rpc_call *call, bool idle);
/* A hash of the call's token and certificate, with a secret of this server's. */
void gl_rpc_caller(const gl_rpc_call *call, uint8_t caller[GL_RPC_CALLER_BYTES]);
/* Closes the port, and has the client send the call again elsewhere. A draining server does this
 * with a call that it refuses, before any reply. */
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
