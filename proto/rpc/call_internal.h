/* server_internal.h: what rpc_server.c, which listens, shares with rpc_call.c, which serves. */
#ifndef GL_PROTO_RPC_CALL_INTERNAL_H
#define GL_PROTO_RPC_CALL_INTERNAL_H
#include <pthread.h>
#include <semaphore.h>
#include <sys/queue.h>

#include "proto/rpc/gate.h"
#include "proto/rpc/server.h"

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

/* The open calls of one kind. */
typedef struct {
    LIST_HEAD(, gl_rpc_call) staying;
    uint32_t count, most; /* of those */
    uint32_t threads;     /* theirs, and those of calls that are making way */
    gl_share memory;
} gl_call_pool;

struct gl_rpc_server {
    gl_gate *gate;
    grpc_server *core;
    grpc_completion_queue *queue;
    pthread_t poller;
    gl_rpc_handler *handle;
    void *context;
    gl_credential_files files;
    uint8_t secret[SHA256_DIGEST_LENGTH];
    uint64_t max_message;
    gl_quota memory;
    char *address;
    gl_completion shut_down;

    pthread_mutex_t lock; /* for the rest, and for the calls' fields that say so; the gate's lock
                             may be taken after it */
    pthread_cond_t changed;
    gl_credentials credentials;
    _Atomic uint32_t reloads;
    gl_call_pool calls, health_calls;
    bool stopping, stopped;
};

struct gl_rpc_call {
    gl_rpc_server *server;
    grpc_call *core;
    gl_gate_stream *stream;
    grpc_call_details details;
    grpc_metadata_array headers;
    gl_completion arrived, closed;
    gl_waiter reader, writer;
    sem_t wake_closed;
    bool is_health;
    atomic_bool acknowledged;
    gl_shown_credentials shown;
    uint32_t reloads;  /* the server's, when the credentials were checked */
    uint64_t messages; /* read so far */
    gl_share message;  /* the latest one's memory */
    int cancelled;

    /* Under the server's lock. */
    LIST_ENTRY(gl_rpc_call) link;
    bool is_staying;
    atomic_bool over;
    void (*notify)(void *context);
    void *notify_context;
};

gl_rpc_call *gl_rpc_call_create(gl_rpc_server *server);
/* Checks the call's token and certificate, unless it is to health. It does not wait for the client.
 */
gl_status gl_rpc_call_authenticate(gl_rpc_call *call, gl_error *err);
/* Runs the handler, and returns once the call is over. */
void gl_rpc_call_serve(gl_rpc_call *call);
void gl_rpc_call_free(gl_rpc_call *call);
/* Returns free memory to the system, if much has been given back since the last time. */
void gl_rpc_server_trim(gl_rpc_server *server);

#endif
