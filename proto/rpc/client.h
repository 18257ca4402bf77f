/* client.h: blocking gRPC calls with one request and any number of replies. */
#ifndef GL_PROTO_RPC_CLIENT_H
#define GL_PROTO_RPC_CLIENT_H
#include <stdbool.h>

#include "base/status.h"
#include "proto/rpc/rpc.h"

/* Threads: any number may share a client. A stream takes one at a time. */
typedef struct gl_rpc_client gl_rpc_client;
typedef struct gl_rpc_stream gl_rpc_stream;

/* Zero gives each field's default. */
typedef struct {
    const char *address; /* HOST:PORT */
    gl_credential_files files;
    const char *name; /* in the server's certificate, if that is not HOST */
    bool tls;         /* which a name, a certificate or an authority implies */
} gl_rpc_connection;

/* Reads the files now. The first call makes the connection. */
gl_status gl_rpc_client_connect(const gl_rpc_connection *to, gl_rpc_client **out, gl_error *err);
/* Accepts NULL. Finish every stream first. */
void gl_rpc_client_destroy(gl_rpc_client *client);
/* Waits up to `seconds` for a connection, and returns whether there is one. */
bool gl_rpc_client_await(gl_rpc_client *client, double seconds);
/* Wakes the threads that wait in its open calls, which then finish with GL_CANCELLED. */
void gl_rpc_client_cancel_calls(gl_rpc_client *client);

/* Calls `path`, such as "/package.Service/Method", and returns once the server has acknowledged
 * the request or the call has failed. `timeout` is in seconds. With 0 the call may take any time,
 * but fails with GL_UNAVAILABLE if the server stops answering pings. */
gl_rpc_stream *gl_rpc_stream_start(gl_rpc_client *client, const char *path,
                                   const ProtobufCMessage *request, double timeout);
/* The next reply, for gl_message_free, or NULL once there are no more. */
void *gl_rpc_stream_read(gl_rpc_stream *stream, const ProtobufCMessageDescriptor *type);
/* Returns the call's status and frees the stream. A call with replies left unread is cancelled. */
gl_status gl_rpc_stream_finish(gl_rpc_stream *stream, gl_error *err);

/* Makes a call that has one reply, for gl_message_free. On failure *reply is NULL. */
gl_status gl_rpc_unary(gl_rpc_client *client, const char *path, const ProtobufCMessage *request,
                       const ProtobufCMessageDescriptor *type, void **reply, gl_error *err);

/* Whether a call failed only because the server had no room just then. */
bool gl_rpc_was_busy(const gl_error *err);

#endif
