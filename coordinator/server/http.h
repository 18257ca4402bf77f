/* http.h: a server's health and metrics over HTTP, on a thread of its own. */
#ifndef GL_COORDINATOR_SERVER_HTTP_H
#define GL_COORDINATOR_SERVER_HTTP_H
#include "coordinator/server/server.h"

typedef struct gl_http gl_http;

typedef struct {
    const char *address; /* HOST:PORT, where port 0 picks one; NULL for no HTTP port */
    const char *model_name;
} gl_http_options;

/* Listens at once, and logs where. The options' strings and the server must outlive it.
 * *out is NULL on failure, and if there is no address. */
gl_status gl_http_start(gl_http_options options, gl_server *server, gl_http **out, gl_error *err);
/* These two accept a NULL `http`. The engine must outlive it. */
void gl_http_watch(gl_http *http, gl_engine *engine);
void gl_http_stop(gl_http *http);

#endif
