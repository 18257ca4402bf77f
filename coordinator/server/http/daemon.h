/* daemon.h: OpenAI's API over HTTP/1.1, beside a gRPC server whose credentials, limits and phases
 * it shares. */
#ifndef GL_COORDINATOR_SERVER_HTTP_DAEMON_H
#define GL_COORDINATOR_SERVER_HTTP_DAEMON_H
#include "coordinator/server/http/options.h"
#include "coordinator/server/server.h"

typedef struct gl_http gl_http;

/* Listens at once, and logs where. The options' strings and the server must outlive it.
 * *out is NULL on failure, and if there is no address. */
gl_status gl_http_start(gl_http_options options, gl_server *server, gl_http **out, gl_error *err);
/* Call it after the engine has stopped, and just before the server does. Open requests get a second
 * to send their last bytes. Accepts NULL. */
void gl_http_stop(gl_http *http);

#endif
