/* metrics_port.h: a server's health and metrics over HTTP, on a thread of its own. */
#ifndef GL_COORDINATOR_SERVER_METRICS_PORT_H
#define GL_COORDINATOR_SERVER_METRICS_PORT_H
#include "coordinator/server/server.h"

typedef struct gl_metrics_port gl_metrics_port;

typedef struct {
    const char *address; /* HOST:PORT, where port 0 picks one; NULL for no HTTP port */
    const char *model_name;
} gl_metrics_port_options;

/* Listens at once, and logs where. The options' strings and the server must outlive it.
 * *out is NULL on failure, and if there is no address. */
gl_status gl_metrics_port_start(gl_metrics_port_options options, gl_server *server,
                                gl_metrics_port **out, gl_error *err);
/* These two accept a NULL `port`. The engine must outlive it. */
void gl_metrics_port_watch(gl_metrics_port *port, gl_engine *engine);
void gl_metrics_port_stop(gl_metrics_port *port);

#endif
