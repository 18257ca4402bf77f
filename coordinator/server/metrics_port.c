#include "coordinator/server/metrics_port.h"

#include <microhttpd.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

#include "base/log.h"
#include "base/memory.h"
#include "coordinator/server/prometheus.h"
#include "proto/rpc/address.h"

/* A newcomer beyond these displaces the connection that has been silent for longest, which takes a
 * moment to close. An answer takes no time, so only stalled or idle clients are ever displaced. */
enum { MOST_CONNECTIONS = 48, MOST_CLOSING = 16, IDLE_SECONDS = 10 };

#define PLAIN_TEXT "text/plain; charset=utf-8"

typedef struct client {
    TAILQ_ENTRY(client) link;
    int socket; /* -1 once it is displaced */
} client;

struct gl_metrics_port {
    gl_metrics_port_options options;
    struct MHD_Daemon *daemon;
    gl_server *server;
    gl_engine *_Atomic engine;
    /* Only the daemon's thread uses the members below. */
    TAILQ_HEAD(, client) clients; /* from the one that has been silent for longest */
    uint32_t client_count;
};

typedef struct {
    unsigned code;
    const char *type;
    char *body; /* from malloc */
} reply;

static reply plain_reply(unsigned code, const char *text) {
    return (reply){code, PLAIN_TEXT, gl_format("%s\n", text)};
}

static reply reply_to(gl_metrics_port *port, const char *method, const char *path) {
    gl_error cause;
    bool ready = gl_server_health(port->server, &cause) == GL_OK;
    if (strcmp(method, MHD_HTTP_METHOD_GET) != 0 && strcmp(method, MHD_HTTP_METHOD_HEAD) != 0)
        return plain_reply(MHD_HTTP_METHOD_NOT_ALLOWED, "only GET and HEAD are allowed");
    if (strcmp(path, "/metrics") == 0)
        return (reply){MHD_HTTP_OK, GL_PROMETHEUS_TEXT,
                       gl_metrics_page(port->options.model_name, ready, port->engine)};
    if (strcmp(path, "/health") == 0 || strcmp(path, "/v2/health/ready") == 0)
        return ready ? plain_reply(MHD_HTTP_OK, "ready")
                     : plain_reply(MHD_HTTP_SERVICE_UNAVAILABLE, cause.message);
    if (strcmp(path, "/live") == 0 || strcmp(path, "/v2/health/live") == 0)
        return plain_reply(MHD_HTTP_OK, "live");
    return plain_reply(MHD_HTTP_NOT_FOUND,
                       "there are /metrics, /health and /live; requests go to --listen or --http");
}

static void unlist(gl_metrics_port *port, client *c) {
    TAILQ_REMOVE(&port->clients, c, link);
    port->client_count--;
    c->socket = -1;
}

static void on_connection(void *context, struct MHD_Connection *connection, void **own,
                          enum MHD_ConnectionNotificationCode event) {
    gl_metrics_port *port = context;
    client *c = *own;
    if (event == MHD_CONNECTION_NOTIFY_CLOSED) {
        if (c->socket >= 0)
            unlist(port, c);
        free(c);
        return;
    }
    if (port->client_count == MOST_CONNECTIONS) {
        client *oldest = TAILQ_FIRST(&port->clients);
        shutdown(oldest->socket, SHUT_RDWR);
        unlist(port, oldest);
    }
    *own = c = gl_alloc(1, sizeof *c);
    c->socket = MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd;
    TAILQ_INSERT_TAIL(&port->clients, c, link);
    port->client_count++;
}

static void note_request(gl_metrics_port *port, struct MHD_Connection *connection) {
    client *c =
        MHD_get_connection_info(connection, MHD_CONNECTION_INFO_SOCKET_CONTEXT)->socket_context;
    if (c->socket < 0)
        return;
    TAILQ_REMOVE(&port->clients, c, link);
    TAILQ_INSERT_TAIL(&port->clients, c, link);
}

/* It answers as soon as the headers are in, so no body is ever read. */
static enum MHD_Result answer(void *port, struct MHD_Connection *connection, const char *path,
                              const char *method, const char *version, const char *upload,
                              size_t *upload_size, void **state) {
    (void)version, (void)upload, (void)upload_size, (void)state;
    note_request(port, connection);
    reply made = reply_to(port, method, path);
    struct MHD_Response *response =
        MHD_create_response_from_buffer(strlen(made.body), made.body, MHD_RESPMEM_MUST_COPY);
    free(made.body);
    if (!response)
        return MHD_NO;
    MHD_add_response_header(response, MHD_HTTP_HEADER_CONTENT_TYPE, made.type);
    MHD_add_response_header(response, MHD_HTTP_HEADER_ALLOW, "GET, HEAD");
    enum MHD_Result queued = MHD_queue_response(connection, made.code, response);
    MHD_destroy_response(response);
    return queued;
}

static gl_status listen_on(gl_metrics_port *port, gl_error *err) {
    gl_address address;
    GL_TRY(gl_address_resolve(port->options.address, &address, err));
    int listener;
    GL_TRY(gl_address_listen(&address, &listener, err));
    TAILQ_INIT(&port->clients);
    port->daemon = MHD_start_daemon(
        MHD_USE_POLL_INTERNAL_THREAD | MHD_USE_ITC, 0, NULL, NULL, answer, port,
        MHD_OPTION_LISTEN_SOCKET, listener, MHD_OPTION_NOTIFY_CONNECTION, on_connection, port,
        MHD_OPTION_CONNECTION_LIMIT, (unsigned)(MOST_CONNECTIONS + MOST_CLOSING),
        MHD_OPTION_CONNECTION_TIMEOUT, (unsigned)IDLE_SECONDS, MHD_OPTION_END);
    if (!port->daemon)
        return gl_fail(err, GL_UNAVAILABLE, "cannot serve HTTP on %s", port->options.address);
    gl_log("metrics are at http://%s:%d/metrics", address.host, address.port);
    return GL_OK;
}

gl_status gl_metrics_port_start(gl_metrics_port_options options, gl_server *server,
                                gl_metrics_port **out, gl_error *err) {
    *out = NULL;
    if (!options.address)
        return GL_OK;
    *out = gl_alloc(1, sizeof **out);
    (*out)->options = options;
    (*out)->server = server;
    if (listen_on(*out, err) == GL_OK)
        return GL_OK;
    free(*out);
    *out = NULL;
    return gl_fail_within(err, "--metrics");
}

void gl_metrics_port_watch(gl_metrics_port *port, gl_engine *engine) {
    if (port)
        port->engine = engine;
}

void gl_metrics_port_stop(gl_metrics_port *port) {
    if (!port)
        return;
    MHD_stop_daemon(port->daemon);
    free(port);
}
