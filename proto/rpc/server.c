/* One thread polls gRPC's completion queue, and never waits for a client. It wakes a handler when
 * that handler's batch is done, and admits each new call in these steps.
 *
 * It claims the call's stream from the gate, and checks the credentials. Both come before the call
 * takes anything, so that a client without credentials can evict nobody. Then it finds the call a
 * place: a free one if the memory allows, or else that of the call that has been idle for longest.
 * Last it starts the call's thread, which runs the handler, sends the status and frees the call. A
 * call that fails a step is cancelled with the reason, which needs no thread. Whenever the queue is
 * empty, the gate is told that it may pass on more new calls.
 *
 * Stopping goes the other way: the port closes, open calls get a second, the rest are cancelled,
 * and the gate goes last, so that every status still reaches its client. */
#include "proto/rpc/server.h"

#include <assert.h>
#include <errno.h>
#include <grpc/support/alloc.h>
#include <inttypes.h>
#include <malloc.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/host/free_memory.h"
#include "base/log.h"
#include "base/memory.h"
#include "proto/rpc/address.h"
#include "proto/rpc/call_internal.h"

enum { STOP_GRACE_SECONDS = 1 };
/* What gRPC may take for its connections and calls, beside their messages. */
enum { CONNECTION_BYTES = 1 << 30 };

/* However little memory there is, this many calls and connections get in. The first FREE_CALLS do
 * not count against the memory. */
enum { LEAST_CALLS = 64, LEAST_CONNECTIONS = 256, FREE_CALLS = 16 };
/* No call starts while this many have been evicted and still have their threads. */
enum { MOST_EVICTED = 256 };
/* The workers, the model's files and the metrics port get a quarter of the descriptors, or at least
 * LEAST_KEPT_FILES. */
enum { LEAST_KEPT_FILES = 128, LEAST_CLIENT_FILES = 32 };

/* A call, and its place in the server. */
typedef struct open_call {
    gl_rpc_call call;
    gl_rpc_server *server;
    gl_completion arrived;
    LIST_ENTRY(open_call) link;
    bool has_place; /* from its admission until it ends or is evicted */
} open_call;

/* The open calls of one kind. */
typedef struct {
    LIST_HEAD(, open_call) placed;
    uint32_t count, most; /* of the calls that have a place */
    uint32_t threads;     /* theirs, and those of evicted calls that have yet to end */
    gl_share memory;
} call_pool;

struct gl_rpc_server {
    gl_call_shared shared;
    grpc_server *core;
    grpc_completion_queue *queue;
    pthread_t poller;
    gl_rpc_handler *handle;
    void *context;
    gl_credential_files files;
    bool insecure;
    char *address;
    gl_completion shut_down;

    /* This guards the rest, and the calls' places. The gate's lock may be taken after it. */
    pthread_mutex_t lock;
    pthread_cond_t changed;
    call_pool calls, health_calls;
    bool stopping, stopped;
};

/* ---- Admitting calls. */

static call_pool *pool_of(const open_call *c) {
    return c->call.is_health ? &c->server->health_calls : &c->server->calls;
}

static void give_up_place(open_call *c) {
    if (!c->has_place)
        return;
    c->has_place = false;
    LIST_REMOVE(c, link);
    pool_of(c)->count--;
}

/* Makes the pool's share of the memory that of `count` calls, and returns whether there is room. */
static bool reserve_memory(call_pool *pool, uint32_t count) {
    return gl_share_resize(&pool->memory, (uint64_t)count * GL_RPC_CALL_BYTES, 0);
}

/* Cancels the call that has been idle for longest, and returns whether there was one. */
static bool evict_idle_call(call_pool *pool) {
    open_call *victim = NULL;
    double earliest = 0;
    for (open_call *c = LIST_FIRST(&pool->placed); c; c = LIST_NEXT(c, link)) {
        double since = c->call.stream->idle_since;
        if (since > 0 && (!victim || since < earliest)) {
            victim = c;
            earliest = since;
        }
    }
    if (!victim)
        return false;
    static const gl_error evicted = {GL_RESOURCE_EXHAUSTED,
                                     GL_BUSY ": it has too many open calls, and this one was idle"};
    give_up_place(victim);
    gl_rpc_cancel(&victim->call, &evicted);
    gl_gate_note_evicted(victim->server->shared.gate, victim->call.stream);
    return true;
}

static void free_call(open_call *c) {
    gl_rpc_call_destroy(&c->call);
    free(c);
}

static void run_handler(const gl_rpc_server *server, gl_rpc_call *call) {
    gl_error err;
    gl_rpc_call_begin(call);
    char *path = grpc_slice_to_c_string(call->details.method);
    gl_status status = server->handle(call, path, server->context, &err);
    gpr_free(path);
    gl_rpc_call_end(call, status, &err);
}

static void *serve_call(void *owner) {
    open_call *c = owner;
    gl_rpc_server *server = c->server;
    call_pool *pool = pool_of(c);
    run_handler(server, &c->call);
    pthread_mutex_lock(&server->lock);
    give_up_place(c);
    reserve_memory(pool, pool->count);
    pthread_mutex_unlock(&server->lock);
    free_call(c);
    gl_rpc_trim_memory(&server->shared.memory);

    /* This comes last, because the server may be freed as soon as no thread is counted. */
    pthread_mutex_lock(&server->lock);
    pool->threads--;
    pthread_cond_broadcast(&server->changed);
    pthread_mutex_unlock(&server->lock);
    return NULL;
}

/* Finds the call a place and a thread, and returns whether it did. Call it with the lock. */
static bool start_call(open_call *c) {
    call_pool *pool = pool_of(c);
    pthread_t thread;
    bool started = pool->threads < pool->count + MOST_EVICTED &&
                   ((pool->count < pool->most && reserve_memory(pool, pool->count + 1)) ||
                    evict_idle_call(pool)) &&
                   pthread_create(&thread, NULL, serve_call, c) == 0;
    if (started) {
        pthread_detach(thread);
        c->has_place = true;
        LIST_INSERT_HEAD(&pool->placed, c, link);
        pool->count++;
        pool->threads++;
    }
    reserve_memory(pool, pool->count);
    return started;
}

static bool is_health(grpc_slice path) {
    static const char prefix[] = "/" GL_HEALTH_SERVICE "/";
    return grpc_slice_buf_start_eq(path, prefix, strlen(prefix));
}

/* On success the call's thread owns `c`. */
static gl_status admit_call(open_call *c, gl_error *err) {
    gl_rpc_server *server = c->server;
    gl_rpc_call *call = &c->call;
    call->is_health = is_health(call->details.method);
    call->stream = gl_gate_claim(server->shared.gate, &call->headers);
    if (!call->stream)
        return gl_fail(err, GL_CANCELLED, "the call was cancelled");
    GL_TRY(gl_rpc_call_authenticate(call, err));
    gl_status status = GL_OK;
    pthread_mutex_lock(&server->lock);
    if (server->stopping)
        status = gl_fail(err, GL_UNAVAILABLE, "the server is stopping");
    else if (!start_call(c))
        status = gl_fail(err, GL_RESOURCE_EXHAUSTED, GL_BUSY ": it has too many open calls");
    pthread_mutex_unlock(&server->lock);
    return status;
}

static void on_arrived(void *owner, bool ok);

/* Asks gRPC for the next call, unless the server is stopping. */
static void request_call(gl_rpc_server *server) {
    pthread_mutex_lock(&server->lock);
    if (!server->stopping) {
        open_call *c = gl_alloc(1, sizeof *c);
        *c = (open_call){.server = server, .arrived = {on_arrived, c}};
        gl_rpc_call *call = &c->call;
        gl_rpc_call_init(call, &server->shared);
        grpc_call_error error =
            grpc_server_request_call(server->core, &call->core, &call->details, &call->headers,
                                     server->queue, server->queue, &c->arrived);
        assert(error == GRPC_CALL_OK);
    }
    pthread_mutex_unlock(&server->lock);
}

static void on_arrived(void *owner, bool ok) {
    open_call *c = owner;
    request_call(c->server);
    gl_error err;
    if (ok && admit_call(c, &err) == GL_OK)
        return;
    if (ok)
        gl_rpc_cancel(&c->call, &err);
    free_call(c);
}

static void on_shut_down(void *owner, bool ok) {
    (void)ok;
    gl_rpc_server *server = owner;
    pthread_mutex_lock(&server->lock);
    server->stopped = true;
    pthread_cond_broadcast(&server->changed);
    pthread_mutex_unlock(&server->lock);
}

static void *poll_queue(void *context) {
    gl_rpc_server *server = context;
    request_call(server); /* start_serving holds the lock until it has started the gate */
    gl_gate *gate = server->shared.gate; /* NULL if that failed */
    for (;;) {
        /* Calls that gRPC refuses by itself bring no event, so even an idle queue is looked at. */
        bool is_behind = gate && gl_gate_is_ahead(gate);
        gpr_timespec until = is_behind ? gpr_now(GPR_CLOCK_MONOTONIC) : gl_rpc_deadline(1);
        grpc_event event = grpc_completion_queue_next(server->queue, until, NULL);
        if (event.type == GRPC_QUEUE_SHUTDOWN)
            return NULL;
        if (event.type == GRPC_QUEUE_TIMEOUT) {
            if (gate)
                gl_gate_note_caught_up(gate);
            continue;
        }
        gl_completion *tag = event.tag;
        tag->done(tag->owner, event.success);
    }
}

/* ---- Starting and stopping. */

static grpc_server *create_core(uint64_t max_message, uint64_t memory) {
    /* Past this gRPC cancels calls of its choice. It is a last resort, which our own limits keep
     * it far from. */
    grpc_resource_quota *buffers = grpc_resource_quota_create("gramline");
    grpc_resource_quota_resize(buffers, memory + 2 * max_message + CONNECTION_BYTES);
    grpc_arg args[] = {
        GL_RPC_KEEPALIVE_ARGS,
        {GRPC_ARG_POINTER,
         GRPC_ARG_RESOURCE_QUOTA,
         {.pointer = {buffers, grpc_resource_quota_arg_vtable()}}},
        /* Clients may ping as often as they like, however long a call is silent. */
        GL_RPC_ARG(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1),
        GL_RPC_ARG(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 0),
        GL_RPC_ARG(GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0),
        GL_RPC_ARG(GRPC_ARG_MAX_RECEIVE_MESSAGE_LENGTH, (int)max_message),
        /* Probing would let each call send megabytes before its handler has found room for them. */
        GL_RPC_ARG(GRPC_ARG_HTTP2_BDP_PROBE, 0),
        GL_RPC_ARG(GRPC_ARG_ENABLE_PER_MESSAGE_DECOMPRESSION, 0),
    };
    grpc_server *core = grpc_server_create(&(grpc_channel_args){GL_COUNT(args), args}, NULL);
    grpc_resource_quota_unref(buffers);
    return core;
}

static void free_server(gl_rpc_server *server) {
    pthread_cond_destroy(&server->changed);
    pthread_mutex_destroy(&server->lock);
    pthread_mutex_destroy(&server->shared.lock);
    gl_credentials_free(&server->shared.credentials);
    free(server->address);
    free(server);
}

static gl_status check_access(const gl_rpc_listener *listener, const gl_address *address,
                              gl_error *err) {
    const gl_credential_files *files = &listener->files;
    if (files->authority && !files->certificate)
        return gl_fail(err, GL_INVALID_ARGUMENT, "--tls-client-ca needs --tls-cert and --tls-key");
    if (address->loopback)
        return GL_OK;
    if (!files->token && !files->authority && !listener->insecure)
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "%s is not a loopback address, so anyone who can reach it could use the "
                       "server; give --token-file or --tls-client-ca, or --insecure to allow that",
                       listener->address);
    if (files->token && !files->certificate)
        gl_log("without --tls-cert, tokens and prompts cross the network unencrypted");
    return GL_OK;
}

/* How many calls or connections fit in `memory`. */
static uint32_t fitting(uint64_t memory, uint32_t least, uint32_t most) {
    return (uint32_t)GL_MAX(least, GL_MIN(memory / GL_RPC_CALL_BYTES, most));
}

/* Finds how many connections the server may have, and for the log what sets that number. It raises
 * the soft limit on files, which is usually 1,024, since every call may have its own connection. */
static gl_status count_connections(uint32_t kept_files, uint64_t memory, uint32_t *most,
                                   const char **limit, gl_error *err) {
    enum { MOST = GL_RPC_MAX_CALLS + GL_RPC_MAX_HEALTH_CALLS };
    const rlim_t wanted = (rlim_t)MOST * GL_GATE_FILES_PER_CONNECTION / 3 * 4 + kept_files;
    struct rlimit files = {0};
    if (getrlimit(RLIMIT_NOFILE, &files) == 0 && files.rlim_cur < wanted) {
        files.rlim_cur = GL_MIN(wanted, files.rlim_max);
        setrlimit(RLIMIT_NOFILE, &files);
    }
    uint64_t all = GL_MIN(files.rlim_cur, wanted);
    uint64_t kept = GL_MAX((all - GL_MIN(kept_files, all)) / 4, LEAST_KEPT_FILES) + kept_files;
    if (all < kept + LEAST_CLIENT_FILES)
        return gl_fail(err, GL_RESOURCE_EXHAUSTED,
                       "the limit on open files (ulimit -n) is %" PRIu64
                       ", and the server needs at least %" PRIu64,
                       all, kept + LEAST_CLIENT_FILES);
    uint32_t by_files = (uint32_t)(all - kept) / GL_GATE_FILES_PER_CONNECTION;
    uint32_t by_memory = fitting(memory / 4, LEAST_CONNECTIONS, MOST);
    *most = GL_MIN(by_files, by_memory);
    *limit = *most == MOST          ? "the most that a server takes"
             : by_files < by_memory ? "all that the limit on open files, ulimit -n, allows"
                                    : "all that --queue-memory allows";
    return GL_OK;
}

/* By default malloc keeps up to 64 MiB that is free in each of eight arenas a core. */
static void keep_little_free_memory(void) {
    mallopt(M_ARENA_MAX, 8);
    mallopt(M_MMAP_THRESHOLD, 1 << 20);
    mallopt(M_TRIM_THRESHOLD, 1 << 20);
}

/* Takes over `listener` and `tls`. Stop the server after a failure too. */
static gl_status start_serving(gl_rpc_server *server, int listener, SSL_CTX *tls,
                               uint32_t most_connections, const char *limit, gl_error *err) {
    gl_rpc_init();
    keep_little_free_memory();
    server->core = create_core(server->shared.max_message, server->shared.memory.most);
    server->queue = grpc_completion_queue_create_for_next(NULL);
    grpc_server_register_completion_queue(server->core, server->queue, NULL);
    pthread_mutex_lock(&server->lock);
    if (pthread_create(&server->poller, NULL, poll_queue, server) != 0) {
        gl_log("the system has no thread left for the server");
        abort();
    }
    grpc_server_start(server->core);
    gl_status status = gl_gate_start(listener, tls, server->core, most_connections, limit,
                                     &server->shared.gate, err);
    server->stopping = status != GL_OK;
    pthread_mutex_unlock(&server->lock);
    return status;
}

gl_status gl_rpc_server_start(const gl_rpc_listener *listener, gl_rpc_handler *handle,
                              void *context, gl_rpc_server **out, gl_error *err) {
    *out = NULL;
    gl_address address;
    GL_TRY(gl_address_resolve(listener->address ? listener->address : GL_DEFAULT_ADDRESS, &address,
                              err));
    GL_TRY(check_access(listener, &address, err));
    uint64_t max_message = listener->max_message ? listener->max_message : GL_RPC_MAX_REQUEST_BYTES;
    uint64_t memory = listener->memory ? listener->memory : gl_host_free_bytes() / 4;
    if (max_message > (uint64_t)INT32_MAX + 1)
        return gl_fail(err, GL_INVALID_ARGUMENT, "--max-message is at most 2G, as in gRPC");
    uint32_t most_connections = 0;
    const char *limit = NULL;
    GL_TRY(count_connections(listener->kept_files, memory, &most_connections, &limit, err));

    gl_rpc_server *server = gl_alloc(1, sizeof *server);
    /* Anyone may call health, so it takes nothing from the memory of those with credentials. */
    *server = (gl_rpc_server){
        .handle = handle,
        .context = context,
        .files = listener->files,
        .insecure = listener->insecure,
        .shared = {.max_message = GL_MIN(max_message, INT32_MAX),
                   .memory.most = memory,
                   .lock = PTHREAD_MUTEX_INITIALIZER},
        .calls = {.most = fitting(memory / 2, LEAST_CALLS, GL_RPC_MAX_CALLS),
                  .memory = {&server->shared.memory, (uint64_t)FREE_CALLS * GL_RPC_CALL_BYTES}},
        .health_calls.most = fitting(memory / 8, LEAST_CALLS, GL_RPC_MAX_HEALTH_CALLS),
        .shut_down = {on_shut_down, server},
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .changed = PTHREAD_COND_INITIALIZER};
    SSL_CTX *tls = NULL;
    int socket = -1;
    gl_status status = gl_credentials_load(&server->files, &server->shared.credentials, err);
    if (status == GL_OK)
        status = gl_credentials_for_server(&server->files, &server->shared.credentials, &tls, err);
    if (status == GL_OK && getentropy(server->shared.secret, sizeof server->shared.secret) != 0)
        status = gl_fail(err, GL_INTERNAL, "cannot choose a secret: %s", strerror(errno));
    if (status == GL_OK)
        status = gl_address_listen(&address, &socket, err);
    if (status != GL_OK) {
        SSL_CTX_free(tls);
        free_server(server);
        return status;
    }
    server->address = gl_format("%s:%d", address.host, address.port);
    status = start_serving(server, socket, tls, most_connections, limit, err);
    if (status == GL_OK)
        *out = server;
    else
        gl_rpc_server_stop(server);
    return status;
}

gl_status gl_rpc_server_reload(gl_rpc_server *server, gl_error *err) {
    gl_credentials other;
    SSL_CTX *tls = NULL;
    gl_status status =
        gl_credentials_reload(&server->files, &server->shared.credentials, &other, err);
    if (status == GL_OK)
        status = gl_credentials_for_server(&server->files, &other, &tls, err);
    if (status == GL_OK) {
        pthread_mutex_lock(&server->shared.lock);
        gl_credentials old = server->shared.credentials;
        server->shared.credentials = other;
        other = old;
        gl_gate_change_tls(server->shared.gate, tls);
        server->shared.reloads++;
        pthread_mutex_unlock(&server->shared.lock);
    }
    gl_credentials_free(&other);
    return status;
}

static bool has_unacknowledged_call(gl_rpc_server *server) {
    pthread_mutex_lock(&server->lock);
    open_call *c = LIST_FIRST(&server->calls.placed);
    while (c && c->call.acknowledged)
        c = LIST_NEXT(c, link);
    pthread_mutex_unlock(&server->lock);
    return c != NULL;
}

void gl_rpc_server_send_away(gl_rpc_server *server) {
    gl_gate_send_goaway(server->shared.gate);
    for (double until = gl_seconds() + 1; has_unacknowledged_call(server) && gl_seconds() < until;)
        gl_sleep(0.005);
}

gl_quota *gl_rpc_server_memory(gl_rpc_server *server) {
    return &server->shared.memory;
}

const char *gl_rpc_server_address(const gl_rpc_server *server) {
    return server->address;
}

/* Waits until `deadline`, or for ever if that is NULL. */
static void await_calls_ended(gl_rpc_server *server, const struct timespec *deadline) {
    pthread_mutex_lock(&server->lock);
    while (!server->stopped || server->calls.threads + server->health_calls.threads > 0) {
        if (!deadline)
            pthread_cond_wait(&server->changed, &server->lock);
        else if (pthread_cond_timedwait(&server->changed, &server->lock, deadline) != 0)
            break;
    }
    pthread_mutex_unlock(&server->lock);
}

void gl_rpc_server_stop(gl_rpc_server *server) {
    if (!server)
        return;
    pthread_mutex_lock(&server->lock);
    server->stopping = true;
    pthread_mutex_unlock(&server->lock);
    if (server->shared.gate)
        gl_gate_close(server->shared.gate);
    grpc_server_shutdown_and_notify(server->core, server->queue, &server->shut_down);

    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += STOP_GRACE_SECONDS;
    await_calls_ended(server, &deadline);
    grpc_server_cancel_all_calls(server->core);
    await_calls_ended(server, NULL);

    grpc_completion_queue_shutdown(server->queue);
    pthread_join(server->poller, NULL);
    grpc_server_destroy(server->core);
    grpc_completion_queue_destroy(server->queue);
    gl_gate_stop(server->shared.gate);
    free_server(server);
}

/* ---- What an HTTP/1 server shares with this one. */

gl_status gl_rpc_server_open_http1(gl_rpc_server *server, const char *address,
                                   gl_gate_handover *hand_over, void *context, char **bound,
                                   gl_error *err) {
    gl_rpc_listener rules = {
        .address = address, .files = server->files, .insecure = server->insecure};
    gl_address resolved;
    int listener;
    GL_TRY(gl_address_resolve(address, &resolved, err));
    GL_TRY(check_access(&rules, &resolved, err));
    GL_TRY(gl_address_listen(&resolved, &listener, err));
    GL_TRY(gl_gate_open_http1(server->shared.gate, listener, hand_over, context, err));
    *bound = gl_format("%s:%d", resolved.host, resolved.port);
    return GL_OK;
}

gl_gate *gl_rpc_server_gate(gl_rpc_server *server) {
    return server->shared.gate;
}

uint64_t gl_rpc_server_max_message(const gl_rpc_server *server) {
    return server->shared.max_message;
}

gl_status gl_rpc_server_authenticate(gl_rpc_server *server, gl_http2_stream *stream,
                                     const char *authorization, uint8_t caller[GL_RPC_CALLER_BYTES],
                                     gl_error *err) {
    grpc_metadata header = {.key = grpc_slice_from_static_string("authorization"),
                            .value =
                                grpc_slice_from_static_string(authorization ? authorization : "")};
    grpc_metadata_array headers = {.count = 1, .metadata = &header};
    return gl_rpc_authenticate(&server->shared, stream, &headers, caller, err);
}
