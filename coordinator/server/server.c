#include "coordinator/server/server.h"

#include <assert.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "base/memory.h"
#include "coordinator/server/inference.h"
#include "coordinator/server/profiler.h"
#include "coordinator/server/reflection.h"
#include "coordinator/server/riva.h"
#include "coordinator/server/triton/triton.h"
#include "proto/health.pb-c.h"

#define HEALTH(name) GRPC__HEALTH__V1__HEALTH_CHECK_RESPONSE__SERVING_STATUS__##name
typedef Grpc__Health__V1__HealthCheckResponse__ServingStatus health;

static const gl_service *const SERVICES[] = {
    &gl_inference_service, &gl_profiler_service,   &gl_triton_service,
    &gl_riva_service,      &gl_reflection_service, &gl_alpha_reflection_service,
};

enum { DEFAULT_MAX_QUEUE = 65536 };

typedef enum { LOADING, SERVING, DRAINING, STOPPING } phase;

struct gl_server {
    gl_rpc_server *rpc;
    gl_quota queue;
    gl_inference inference; /* set before the phase is SERVING */
    pthread_mutex_t lock;   /* for health's Watch calls */
    pthread_cond_t changed;
    _Atomic phase phase;
    _Atomic uint64_t changes; /* of this phase, or the engine's */
};

static gl_status check_ready(gl_server *server, gl_error *err) {
    phase now = server->phase;
    if (now == SERVING)
        return gl_engine_health(server->inference.engine, err);
    return gl_fail(err, GL_UNAVAILABLE, "the server is %s",
                   now == LOADING ? "still loading its model" : "shutting down");
}

gl_status gl_server_admit(gl_server *server, bool while_draining, gl_inference *out,
                          gl_error *err) {
    if (!while_draining || server->phase != DRAINING)
        GL_TRY(check_ready(server, err));
    *out = server->inference;
    return GL_OK;
}

bool gl_server_is_draining(const gl_server *server) {
    return server->phase >= DRAINING;
}

gl_rpc_server *gl_server_rpc(gl_server *server) {
    return server->rpc;
}

gl_status gl_server_health(gl_server *server, gl_error *err) {
    if (server->phase != SERVING)
        return check_ready(server, err);
    gl_engine_phase now = gl_engine_get_phase(server->inference.engine);
    if (now == GL_ENGINE_SERVING)
        return GL_OK;
    return gl_fail(err, GL_UNAVAILABLE, "%s",
                   now == GL_ENGINE_RECOVERING ? "the workers are restarting"
                                               : "the server is shutting down");
}

static const gl_service *find_service(const char *name, size_t length) {
    for (size_t i = 0; i < GL_COUNT(SERVICES); i++)
        if (strncmp(SERVICES[i]->name, name, length) == 0 && !SERVICES[i]->name[length])
            return SERVICES[i];
    return NULL;
}

static gl_status read_health_request(gl_rpc_call *call, bool *is_known, gl_error *err) {
    void *message;
    GL_TRY(
        gl_rpc_read_one(call, &grpc__health__v1__health_check_request__descriptor, &message, err));
    const char *service = ((Grpc__Health__V1__HealthCheckRequest *)message)->service;
    *is_known = !*service || find_service(service, strlen(service));
    gl_message_free(message);
    return GL_OK;
}

static health health_now(gl_server *server) {
    gl_error unused;
    return gl_server_health(server, &unused) == GL_OK ? HEALTH(SERVING) : HEALTH(NOT_SERVING);
}

static gl_status write_health(gl_rpc_call *call, health status, gl_error *err) {
    Grpc__Health__V1__HealthCheckResponse reply = GRPC__HEALTH__V1__HEALTH_CHECK_RESPONSE__INIT;
    reply.status = status;
    return gl_rpc_write(call, &reply.base, err);
}

static gl_status check_health(gl_rpc_call *call, void *server, gl_error *err) {
    bool is_known;
    GL_TRY(read_health_request(call, &is_known, err));
    if (!is_known)
        return gl_fail(err, GL_NOT_FOUND, "there is no such service");
    return write_health(call, health_now(server), err);
}

typedef struct {
    gl_server *server;
    bool cancelled;
} watcher;

static void cancel_watcher(void *context) {
    watcher *w = context;
    pthread_mutex_lock(&w->server->lock);
    w->cancelled = true;
    pthread_cond_broadcast(&w->server->changed);
    pthread_mutex_unlock(&w->server->lock);
}

/* Returns false if the watcher has gone. */
static bool await_change(watcher *w, uint64_t seen) {
    pthread_mutex_lock(&w->server->lock);
    while (w->server->changes == seen && !w->cancelled)
        pthread_cond_wait(&w->server->changed, &w->server->lock);
    bool cancelled = w->cancelled;
    pthread_mutex_unlock(&w->server->lock);
    return !cancelled;
}

static gl_status report_changes(gl_rpc_call *call, watcher *w, bool is_known, gl_error *err) {
    for (health sent = HEALTH(UNKNOWN);;) {
        uint64_t seen = w->server->changes;
        bool stopping = w->server->phase == STOPPING;
        health now = is_known ? health_now(w->server) : HEALTH(SERVICE_UNKNOWN);
        if (now != sent)
            GL_TRY(write_health(call, now, err));
        sent = now;
        if (stopping)
            return gl_server_health(w->server, err);
        gl_rpc_set_idle(call, true);
        if (!await_change(w, seen))
            return gl_fail(err, GL_CANCELLED, "the call was cancelled");
    }
}

static gl_status watch_health(gl_rpc_call *call, void *server, gl_error *err) {
    bool is_known;
    GL_TRY(read_health_request(call, &is_known, err));
    watcher w = {server, false};
    gl_rpc_on_cancel(call, cancel_watcher, &w);
    gl_status status = report_changes(call, &w, is_known, err);
    gl_rpc_on_cancel(call, NULL, NULL);
    return status;
}

static const gl_method *find_method(const char *path) {
    const char *slash = path[0] == '/' ? strchr(path + 1, '/') : NULL;
    const gl_service *service = slash ? find_service(path + 1, (size_t)(slash - path) - 1) : NULL;
    for (const gl_method *method = service ? service->methods : NULL; method && method->name;
         method++)
        if (strcmp(method->name, slash + 1) == 0)
            return method;
    return NULL;
}

static gl_status dispatch(gl_rpc_call *call, const char *path, void *context, gl_error *err) {
    gl_server *server = context;
    if (strcmp(path, "/" GL_HEALTH_SERVICE "/Check") == 0)
        return check_health(call, server, err);
    if (strcmp(path, "/" GL_HEALTH_SERVICE "/Watch") == 0)
        return watch_health(call, server, err);
    const gl_method *method = find_method(path);
    if (!method)
        return gl_fail(err, GL_UNIMPLEMENTED, "there is no method %s", path);
    gl_inference own;
    if (gl_server_admit(server, method->while_draining, &own, err) == GL_OK) {
        static_assert(sizeof own.rules.caller == GL_RPC_CALLER_BYTES, "it holds a whole hash");
        gl_rpc_caller(call, own.rules.caller);
        return method->handle(call, &own, err);
    }
    if (method->when_not_ready)
        return method->handle(call, NULL, err);
    if (server->phase == DRAINING)
        gl_rpc_turn_away(call);
    return err->status;
}

static void wake_watchers(void *context) {
    gl_server *server = context;
    pthread_mutex_lock(&server->lock);
    server->changes++;
    pthread_cond_broadcast(&server->changed);
    pthread_mutex_unlock(&server->lock);
}

static void enter(gl_server *server, phase next) {
    server->phase = next;
    wake_watchers(server);
}

gl_status gl_server_start(const gl_server_options *options, gl_server **out, gl_error *err) {
    gl_server *server = gl_alloc(1, sizeof *server);
    *server = (gl_server){.queue.most = options->max_queue ? options->max_queue : DEFAULT_MAX_QUEUE,
                          .lock = PTHREAD_MUTEX_INITIALIZER,
                          .changed = PTHREAD_COND_INITIALIZER};
    gl_status status = gl_rpc_server_start(&options->rpc, dispatch, server, &server->rpc, err);
    *out = status == GL_OK ? server : NULL;
    if (status != GL_OK)
        gl_server_stop(server);
    return status;
}

const char *gl_server_address(const gl_server *server) {
    return gl_rpc_server_address(server->rpc);
}

void gl_server_serve(gl_server *server, gl_engine *engine, const gl_api_request *defaults) {
    server->inference.engine = engine;
    server->inference.rules = (gl_request_rules){.engine = gl_engine_describe(engine),
                                                 .defaults = *defaults,
                                                 .queue = &server->queue,
                                                 .memory = gl_rpc_server_memory(server->rpc)};
    gl_engine_on_phase(engine, wake_watchers, server);
    enter(server, SERVING);
}

void gl_server_drain(gl_server *server) {
    phase serving = SERVING;
    if (!atomic_compare_exchange_strong(&server->phase, &serving, DRAINING))
        return;
    wake_watchers(server);
    gl_rpc_server_send_away(server->rpc);
}

void gl_server_reload(gl_server *server) {
    gl_error err;
    if (gl_rpc_server_reload(server->rpc, &err) == GL_OK)
        gl_log("reloaded the tokens and certificates");
    else
        gl_log("keeping the old tokens and certificates: %s", err.message);
}

void gl_server_stop(gl_server *server) {
    if (!server)
        return;
    if (server->inference.engine)
        gl_engine_on_phase(server->inference.engine, NULL, NULL);
    enter(server, STOPPING);
    gl_rpc_server_stop(server->rpc);
    pthread_cond_destroy(&server->changed);
    pthread_mutex_destroy(&server->lock);
    free(server);
}
