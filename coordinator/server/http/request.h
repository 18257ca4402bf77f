/* request.h: one HTTP request, as its handler sees it. Threads: only its connection's. */
#ifndef GL_COORDINATOR_SERVER_HTTP_REQUEST_H
#define GL_COORDINATOR_SERVER_HTTP_REQUEST_H
#include <time.h>

#include "coordinator/api/openai/exchange.h"
#include "coordinator/server/http/options.h"
#include "coordinator/server/server.h"

#define GL_HTTP_JSON "application/json"
#define GL_HTTP_TEXT "text/plain; charset=utf-8"
#define GL_HTTP_EVENTS "text/event-stream; charset=utf-8"

/* What all requests share. */
typedef struct {
    gl_http_options options;
    gl_server *server;
    gl_gate *gate;
    time_t started;
    gl_served_model *served; /* set before a handler gets its `inference` */
} gl_http_site;

typedef struct gl_http_request {
    const gl_http_site *site;
    struct MHD_Connection *connection;
    gl_http2_stream *stream; /* the gate's view of the connection */
    const char *path;
    gl_inference inference; /* unset on a route that needs no model */
    gl_text_buffer body;
    gl_share memory; /* for the body, the reply, and all that the handler holds between them */

    unsigned status;  /* 0 for 200, or for the one that an error's own status gives */
    const char *code; /* in an error object, or NULL */
    const char *type; /* of the reply */
    gl_text_buffer reply;
    /* A handler that streams sets these. Each time that `reply` has been sent and emptied, `more`
     * waits for something to add, and returns false if that is the last. `release` always runs. */
    bool (*more)(struct gl_http_request *request);
    void (*release)(void *state);
    void *state;
} gl_http_request;

/* On failure the client gets an error object in place of the reply. */
typedef gl_status gl_http_handler(gl_http_request *request, gl_error *err);

/* The value of a header, or NULL. */
const char *gl_http_header(const gl_http_request *request, const char *name);
/* Whether Content-Type is `type`, with any parameters. */
bool gl_http_has_type(const gl_http_request *request, const char *type);
/* The HTTP status of a request that has failed. */
unsigned gl_http_status(const gl_http_request *request, const gl_error *err);
/* Makes the request's share of --queue-memory `bytes`. It waits a moment for room. */
gl_status gl_http_reserve(gl_http_request *request, uint64_t bytes, gl_error *err);
/* Parses the body and frees it. The request's share then covers the object, for json_decref. */
gl_status gl_http_read_json(gl_http_request *request, json_t **object, gl_error *err);
/* Finds the model or adapter that has this name. */
gl_status gl_http_find_model(gl_http_request *request, gl_text name, gl_openai_model *model,
                             gl_error *err);
/* Finds the one in a body's `model`, or gives the default. */
gl_status gl_http_choose_model(gl_http_request *request, const json_t *body, gl_openai_model *model,
                               gl_error *err);
/* The most tokens that a request may have. */
uint32_t gl_http_max_context(const gl_http_request *request);

#endif
