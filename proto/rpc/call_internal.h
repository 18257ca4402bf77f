/* call_internal.h: a call as server.c sees it, which sets it up, admits it and runs it. */
#ifndef GL_PROTO_RPC_CALL_INTERNAL_H
#define GL_PROTO_RPC_CALL_INTERNAL_H
#include <pthread.h>
#include <semaphore.h>

#include "base/quota.h"
#include "proto/rpc/gate.h"

/* The tag of a batch: what the queue's thread does when it completes. */
typedef struct {
    void (*done)(void *owner, bool ok);
    void *owner;
} gl_completion;

/* Where one thread waits for its batch. */
typedef struct {
    gl_completion tag;
    sem_t done;
    atomic_bool ok; /* ThreadSanitizer cannot see that gRPC orders one batch after the last */
} gl_waiter;

/* What all calls of a server share. The server owns it. */
typedef struct {
    gl_gate *gate;
    uint8_t secret[SHA256_DIGEST_LENGTH];
    uint64_t max_message;
    gl_quota memory;

    /* This guards the rest, and each call's `notify`. The gate's lock may be taken after it. */
    pthread_mutex_t lock;
    gl_credentials credentials;
    _Atomic uint32_t reloads; /* of the credentials, so far */
} gl_call_shared;

typedef struct gl_rpc_call {
    gl_call_shared *shared;
    grpc_call *core;
    gl_http2_stream *stream;
    grpc_call_details details;
    grpc_metadata_array headers;
    gl_completion closed;
    gl_waiter reader, writer;
    sem_t wake_closed;
    bool is_health;
    atomic_bool acknowledged;
    uint8_t caller[SHA256_DIGEST_LENGTH];
    uint32_t reloads;  /* the server's, when the credentials were checked */
    uint64_t messages; /* read so far */
    gl_share message;  /* the latest one's memory */
    int cancelled;

    atomic_bool over;
    void (*notify)(void *context);
    void *notify_context;
} gl_rpc_call;

/* Checks the certificate of the stream's client, and the token among the headers. */
gl_status gl_rpc_authenticate(gl_call_shared *shared, gl_http2_stream *stream,
                              const grpc_metadata_array *headers,
                              uint8_t caller[SHA256_DIGEST_LENGTH], gl_error *err);

void gl_rpc_call_init(gl_rpc_call *call, gl_call_shared *shared);
/* Checks the call's token and certificate, unless it is to health. It does not wait for the client.
 */
gl_status gl_rpc_call_authenticate(gl_rpc_call *call, gl_error *err);
/* Starts to watch for the call's cancellation. Call it before the handler. */
void gl_rpc_call_begin(gl_rpc_call *call);
/* Sends the handler's status, and returns once the call is over. */
void gl_rpc_call_end(gl_rpc_call *call, gl_status status, const gl_error *err);
void gl_rpc_call_destroy(gl_rpc_call *call);

#endif
