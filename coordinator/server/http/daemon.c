/* The gate owns the port: it terminates TLS, limits connections, enforces their deadlines and sees
 * clients leave. It hands each connection to libmicrohttpd, which gives it a thread, so handlers
 * may block as gRPC's do. The library calls on_request for each request in three stages.
 *
 * With the headers, the request is admitted: by its origin, its credentials, its route, the
 * server's phase, and the memory for its body. A refusal is sent at once, and the body is never
 * read. With each piece of the body, the piece is kept. The library cannot answer at this stage, so
 * after a refusal the rest is thrown away, for as long as the deadline allows. At the end, the
 * handler runs, and its reply is sent whole or pulled piece by piece. */
#include "coordinator/server/http/daemon.h"

#include <inttypes.h>
#include <microhttpd.h>
#include <stdlib.h>
#include <strings.h>

#include "base/clock.h"
#include "base/log.h"
#include "coordinator/server/http/origin.h"
#include "coordinator/server/http/routes.h"

/* A client must send LEAST_BYTES of a body in every SILENT_SECONDS. A connection outlasts the 10
 * minutes for which balancers keep idle ones, so that it is never closed just as they use it. */
enum { SILENT_SECONDS = 10, LEAST_BYTES = 10 << 10, KEEP_ALIVE_SECONDS = 660, STOP_SECONDS = 1 };
enum { MOST_JSON_BYTES = 32 << 20, HEADER_BYTES = 64 << 10, STREAM_BLOCK_BYTES = 4 << 10 };
/* As in gRPC, each request beyond the first few counts GL_RPC_CALL_BYTES, which covers a small body
 * and reply. A body counts twice, since it is copied as it is parsed. */
enum { FREE_REQUESTS = 16, SMALL_BYTES = 64 << 10, BODY_COPIES = 2 };

struct gl_http {
    gl_http_site site;
    gl_rpc_server *rpc;
    struct MHD_Daemon *daemon;
    _Atomic uint32_t open_requests;
    pthread_mutex_t lock; /* for `places`, and for setting the site's model */
    gl_share places;
    gl_request_rules rules; /* the site's model points into these */
};

/* A request, and how far it has got. */
typedef struct {
    gl_http_request request;
    gl_http *http;
    const gl_http_route *route; /* NULL if there is none */
    bool is_preflight, has_place;
    gl_error refusal;
    size_t timely_size; /* of the body, when its deadline last moved */
    size_t sent;        /* of a stream's reply */
} open_request;

/* This stands for a client's address, so that the library tells on_connection which stream it has.
 */
typedef struct {
    struct sockaddr address;
    uint64_t key;
} stream_address;

/* ---- Admitting a request. */

static gl_status refuse(open_request *r, unsigned status, const char *message, gl_error *err) {
    r->request.status = status;
    return gl_fail(err, GL_INVALID_ARGUMENT, "%s", message);
}

static const char *allowed_methods(const gl_http_route *route) {
    return route->method == GL_HTTP_GET ? "GET, HEAD" : "POST";
}

static gl_status check_form(open_request *r, const char *method, gl_error *err) {
    const gl_http_request *request = &r->request;
    if (r->route->method == GL_HTTP_GET)
        return strcmp(method, MHD_HTTP_METHOD_GET) == 0 || strcmp(method, MHD_HTTP_METHOD_HEAD) == 0
                   ? GL_OK
                   : refuse(r, MHD_HTTP_METHOD_NOT_ALLOWED, "this path takes only GET and HEAD",
                            err);
    if (strcmp(method, MHD_HTTP_METHOD_POST) != 0)
        return refuse(r, MHD_HTTP_METHOD_NOT_ALLOWED, "this path takes only POST", err);
    const char *encoding = gl_http_header(request, MHD_HTTP_HEADER_CONTENT_ENCODING);
    if (encoding && strcasecmp(encoding, "identity") != 0)
        return refuse(r, MHD_HTTP_UNSUPPORTED_MEDIA_TYPE, "Content-Encoding is not supported", err);
    if (r->route->method == GL_HTTP_POST_FORM && !gl_http_has_type(request, "multipart/form-data"))
        return refuse(r, MHD_HTTP_UNSUPPORTED_MEDIA_TYPE,
                      "Content-Type must be multipart/form-data", err);
    if (r->route->method == GL_HTTP_POST_JSON && !gl_http_has_type(request, GL_HTTP_JSON))
        return refuse(r, MHD_HTTP_UNSUPPORTED_MEDIA_TYPE, "Content-Type must be " GL_HTTP_JSON,
                      err);
    return GL_OK;
}

/* A proxy could see other ends to such bodies than the library does, and so smuggle a request. */
static gl_status check_framing(open_request *r, gl_error *err) {
    const char *coding = gl_http_header(&r->request, MHD_HTTP_HEADER_TRANSFER_ENCODING);
    if (coding && (strcasecmp(coding, "chunked") != 0 ||
                   gl_http_header(&r->request, MHD_HTTP_HEADER_CONTENT_LENGTH)))
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "Transfer-Encoding must be chunked, and come without Content-Length");
    return GL_OK;
}

/* A request gets its place only with its whole body, so that stalled ones lock nobody out. */
static gl_status take_place(open_request *r, gl_error *err) {
    gl_http *http = r->http;
    pthread_mutex_lock(&http->lock);
    if (!http->site.served) {
        http->rules = r->request.inference.rules;
        http->site.served = gl_served_model_describe(&http->rules, true);
    }
    r->has_place = gl_share_resize(&http->places, http->places.amount + GL_RPC_CALL_BYTES, 0);
    pthread_mutex_unlock(&http->lock);
    return r->has_place
               ? GL_OK
               : gl_fail(err, GL_RESOURCE_EXHAUSTED, GL_BUSY ": it has too many open calls");
}

static gl_status make_room_for_body(open_request *r, uint64_t size, gl_error *err) {
    gl_http_method method = r->is_preflight ? GL_HTTP_GET : r->route->method;
    uint64_t largest = gl_rpc_server_max_message(r->http->rpc);
    bool is_json_limit = method == GL_HTTP_POST_JSON && MOST_JSON_BYTES < largest;
    largest = is_json_limit ? MOST_JSON_BYTES : largest;
    if (method == GL_HTTP_GET && size > 0)
        return gl_fail(err, GL_INVALID_ARGUMENT, "this request takes no body");
    if (size > largest) {
        r->request.status = MHD_HTTP_CONTENT_TOO_LARGE;
        return gl_fail(err, GL_RESOURCE_EXHAUSTED, "the body is over %" PRIu64 " bytes, %s",
                       largest, is_json_limit ? "the limit for JSON" : "which is --max-message");
    }
    return gl_http_reserve(&r->request, GL_MAX(BODY_COPIES * size, r->request.memory.amount), err);
}

/* Credentials come before the route, so that a stranger learns nothing and takes nothing. */
static gl_status admit(open_request *r, const char *method, gl_error *err) {
    gl_http_request *request = &r->request;
    bool is_probe = r->route && r->route->kind == GL_HTTP_PROBE;
    uint8_t caller[GL_RPC_CALLER_BYTES];
    GL_TRY(gl_http_check_origin(request, err));
    GL_TRY(check_framing(r, err));
    r->is_preflight =
        strcmp(method, MHD_HTTP_METHOD_OPTIONS) == 0 && gl_http_allowed_origin(request);
    if (r->is_preflight)
        return GL_OK;
    if (is_probe)
        return check_form(r, method, err);
    GL_TRY(gl_http_check_browser(request, strcmp(method, MHD_HTTP_METHOD_POST) == 0, err));
    GL_TRY(gl_rpc_server_authenticate(r->http->rpc, request->stream,
                                      gl_http_header(request, MHD_HTTP_HEADER_AUTHORIZATION),
                                      caller, err));
    if (!r->route)
        return gl_fail(err, GL_NOT_FOUND, "there is no path %.200s; OpenAI's base URL ends in /v1",
                       request->path);
    GL_TRY(check_form(r, method, err));
    GL_TRY(gl_server_admit(r->http->site.server, r->route->kind == GL_HTTP_LOOKUP,
                           &request->inference, err));
    memcpy(request->inference.rules.caller, caller, sizeof caller);
    const char *length = gl_http_header(request, MHD_HTTP_HEADER_CONTENT_LENGTH);
    return make_room_for_body(r, length ? strtoull(length, NULL, 10) : 0, err);
}

static void drop_body(gl_http_request *request) {
    free(request->body.bytes);
    request->body = (gl_text_buffer){0};
}

static void take_piece(open_request *r, gl_text piece) {
    gl_http_request *request = &r->request;
    if (r->refusal.status != GL_OK)
        return;
    if (make_room_for_body(r, request->body.size + piece.size, &r->refusal) != GL_OK) {
        drop_body(request);
        gl_share_force(&request->memory, 0);
        request->stream->idle_since = gl_seconds();
        return;
    }
    gl_text_append(&request->body, piece);
    if (request->body.size < r->timely_size + LEAST_BYTES)
        return;
    r->timely_size = request->body.size;
    request->stream->due = gl_seconds() + SILENT_SECONDS;
    request->stream->idle_since = 0;
}

static gl_status run_handler(open_request *r, gl_error *err) {
    if (r->route->kind != GL_HTTP_PROBE)
        GL_TRY(take_place(r, err));
    return r->route->handle(&r->request, err);
}

/* ---- Replying. */

static ssize_t pull_stream(void *context, uint64_t position, char *buffer, size_t room) {
    (void)position;
    open_request *r = context;
    gl_http_request *request = &r->request;
    while (r->sent == request->reply.size) {
        if (!request->more)
            return MHD_CONTENT_READER_END_OF_STREAM;
        r->sent = request->reply.size = 0;
        if (request->reply.capacity > SMALL_BYTES) {
            free(request->reply.bytes);
            request->reply = (gl_text_buffer){0};
        }
        if (!request->more(request))
            request->more = NULL;
    }
    size_t size = GL_MIN(room, request->reply.size - r->sent);
    memcpy(buffer, request->reply.bytes + r->sent, size);
    r->sent += size;
    return (ssize_t)size;
}

/* No value comes from the client. */
static void add_headers(const open_request *r, unsigned status, struct MHD_Response *response) {
    const char *origin = gl_http_allowed_origin(&r->request);
    bool may_retry = status == MHD_HTTP_TOO_MANY_REQUESTS || status == MHD_HTTP_SERVICE_UNAVAILABLE;
    const char *const headers[][2] = {
        {"Content-Type", r->is_preflight ? NULL : r->request.type},
        {"X-Content-Type-Options", "nosniff"},
        {"Cache-Control", "no-store"},
        {"X-Accel-Buffering", r->request.more ? "no" : NULL}, /* or nginx would hold events back */
        {"Connection", gl_server_is_draining(r->http->site.server) ? "close" : NULL},
        {"Retry-After", may_retry ? "1" : NULL},
        {"WWW-Authenticate", status == MHD_HTTP_UNAUTHORIZED ? "Bearer" : NULL},
        {"Allow", status == MHD_HTTP_METHOD_NOT_ALLOWED ? allowed_methods(r->route) : NULL},
        {"Access-Control-Allow-Origin", origin},
        {"Access-Control-Expose-Headers", origin ? "Retry-After" : NULL},
        {"Access-Control-Allow-Methods", r->is_preflight ? "GET, HEAD, POST" : NULL},
        {"Access-Control-Allow-Headers", r->is_preflight ? "Authorization, Content-Type, *" : NULL},
        {"Access-Control-Max-Age", r->is_preflight ? "600" : NULL},
    };
    for (size_t i = 0; i < GL_COUNT(headers); i++)
        if (headers[i][1])
            MHD_add_response_header(response, headers[i][0], headers[i][1]);
}

static void release_state(gl_http_request *request) {
    if (request->release)
        request->release(request->state);
    request->release = NULL;
}

static enum MHD_Result reply(open_request *r) {
    gl_http_request *request = &r->request;
    unsigned status = r->is_preflight ? MHD_HTTP_NO_CONTENT : MHD_HTTP_OK;
    if (r->refusal.status != GL_OK) {
        status = gl_http_status(request, &r->refusal);
        free(request->reply.bytes);
        request->reply = (gl_text_buffer){0};
        request->type = GL_HTTP_JSON;
        gl_openai_put_error_object(&request->reply, (int)status, request->code, r->refusal.message);
    }
    if (!request->more) { /* only the reply is held while a slow client reads it */
        release_state(request);
        drop_body(request);
        gl_share_force(&request->memory, request->reply.size);
    }
    struct MHD_Response *response =
        request->more ? MHD_create_response_from_callback(MHD_SIZE_UNKNOWN, STREAM_BLOCK_BYTES,
                                                          pull_stream, r, NULL)
                      : MHD_create_response_from_buffer(request->reply.size, request->reply.bytes,
                                                        MHD_RESPMEM_PERSISTENT);
    if (!response)
        return MHD_NO;
    add_headers(r, status, response);
    enum MHD_Result queued = MHD_queue_response(request->connection, status, response);
    MHD_destroy_response(response);
    return queued;
}

/* ---- The library's callbacks. */

static enum MHD_Result begin_request(gl_http *http, struct MHD_Connection *connection,
                                     const char *path, const char *method, void **state) {
    gl_http2_stream *stream =
        MHD_get_connection_info(connection, MHD_CONNECTION_INFO_SOCKET_CONTEXT)->socket_context;
    if (!stream) /* the client has gone already */
        return MHD_NO;
    open_request *r = *state = gl_alloc(1, sizeof *r);
    *r = (open_request){.request = {.site = &http->site,
                                    .connection = connection,
                                    .stream = stream,
                                    .path = path,
                                    .memory = {http->places.quota, SMALL_BYTES, 0},
                                    .type = GL_HTTP_JSON},
                        .http = http,
                        .route = gl_http_find_route(path)};
    http->open_requests++;
    stream->due = gl_seconds() + SILENT_SECONDS;
    gl_error err;
    if (admit(r, method, &err) == GL_OK)
        return MHD_YES;
    r->refusal = err;
    return reply(r);
}

static enum MHD_Result on_request(void *http, struct MHD_Connection *connection, const char *path,
                                  const char *method, const char *version, const char *piece,
                                  size_t *piece_size, void **state) {
    (void)version;
    open_request *r = *state;
    if (!r)
        return begin_request(http, connection, path, method, state);
    if (*piece_size > 0) {
        take_piece(r, (gl_text){piece, *piece_size});
        *piece_size = 0;
        return MHD_YES;
    }
    r->request.stream->due = 0;
    r->request.stream->idle_since = 0;
    gl_error err;
    if (r->refusal.status == GL_OK && !r->is_preflight && run_handler(r, &err) != GL_OK)
        r->refusal = err;
    return reply(r);
}

static void on_completed(void *context, struct MHD_Connection *connection, void **state,
                         enum MHD_RequestTerminationCode cause) {
    (void)connection, (void)cause;
    gl_http *http = context;
    open_request *r = *state;
    if (!r)
        return;
    *state = NULL;
    gl_http_request *request = &r->request;
    release_state(request);
    free(request->body.bytes);
    free(request->reply.bytes);
    gl_share_force(&request->memory, 0);
    if (r->has_place) {
        pthread_mutex_lock(&http->lock);
        gl_share_force(&http->places, http->places.amount - GL_RPC_CALL_BYTES);
        pthread_mutex_unlock(&http->lock);
    }
    request->stream->idle_since = gl_seconds();
    request->stream->due = gl_seconds() + KEEP_ALIVE_SECONDS;
    free(r);
    gl_rpc_trim_memory(http->places.quota);
    http->open_requests--;
}

static void on_connection(void *context, struct MHD_Connection *connection, void **stream,
                          enum MHD_ConnectionNotificationCode event) {
    gl_http *http = context;
    if (event == MHD_CONNECTION_NOTIFY_CLOSED) {
        gl_gate_release(http->site.gate, *stream);
        return;
    }
    stream_address from;
    memcpy(&from,
           MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CLIENT_ADDRESS)->client_addr,
           sizeof from);
    *stream = gl_gate_claim_key(http->site.gate, from.key);
}

/* If this fails the library closes the socket, and the gate then ends the connection. */
static void take_connection(void *context, int socket, uint64_t key) {
    const gl_http *http = context;
    stream_address from = {{.sa_family = AF_UNIX}, key};
    MHD_add_connection(http->daemon, socket, &from.address, sizeof from);
}

/* ---- Starting and stopping. */

static gl_status listen_on(gl_http *http, gl_error *err) {
    http->daemon =
        MHD_start_daemon(MHD_USE_POLL_INTERNAL_THREAD | MHD_USE_THREAD_PER_CONNECTION |
                             MHD_USE_ITC | MHD_USE_NO_LISTEN_SOCKET,
                         0, NULL, NULL, on_request, http, MHD_OPTION_NOTIFY_CONNECTION,
                         on_connection, http, MHD_OPTION_NOTIFY_COMPLETED, on_completed, http,
                         MHD_OPTION_CONNECTION_LIMIT, (unsigned)INT32_MAX,
                         MHD_OPTION_CONNECTION_MEMORY_LIMIT, (size_t)HEADER_BYTES, MHD_OPTION_END);
    if (!http->daemon)
        return gl_fail(err, GL_RESOURCE_EXHAUSTED,
                       "the system has no thread or file descriptor left for the server");
    char *address;
    GL_TRY(gl_rpc_server_open_http1(http->rpc, http->site.options.address, take_connection, http,
                                    &address, err));
    gl_log("HTTP on %s", address);
    free(address);
    return GL_OK;
}

static void destroy(gl_http *http) {
    if (http->daemon)
        MHD_stop_daemon(http->daemon);
    if (http->site.served)
        gl_served_model_destroy(http->site.served);
    pthread_mutex_destroy(&http->lock);
    free(http);
}

gl_status gl_http_start(gl_http_options options, gl_server *server, gl_http **out, gl_error *err) {
    *out = NULL;
    if (!options.address)
        return GL_OK;
    GL_TRY(gl_http_check_origin_list(&options, err));
    gl_rpc_server *rpc = gl_server_rpc(server);
    gl_http *http = gl_alloc(1, sizeof *http);
    *http = (gl_http){
        .site = {options, server, gl_rpc_server_gate(rpc), .started = time(NULL)},
        .rpc = rpc,
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .places = {gl_rpc_server_memory(rpc), (uint64_t)FREE_REQUESTS * GL_RPC_CALL_BYTES, 0}};
    if (listen_on(http, err) != GL_OK) {
        destroy(http);
        return gl_fail_within(err, "--http");
    }
    *out = http;
    return GL_OK;
}

void gl_http_stop(gl_http *http) {
    if (!http)
        return;
    gl_gate_close(http->site.gate);
    for (double until = gl_seconds() + STOP_SECONDS;
         http->open_requests > 0 && gl_seconds() < until;)
        gl_sleep(0.005);
    destroy(http);
}
