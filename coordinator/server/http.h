/* http.h: a server's health and metrics over HTTP, on a thread of its own. */
#ifndef GL_MONITOR_H
#define GL_MONITOR_H
#include "coordinator/server/server.h"

typedef struct gl_monitor gl_monitor;

typedef struct {
    const char *address; /* HOST:PORT, where port 0 picks one; NULL for no monitor */
    const char *model_name;
} gl_monitor_options;

/* Listens at once, and logs where. The options' strings and the server must outlive it.
 * *out is NULL on failure, and if there is no address. */
gl_status gl_monitor_start(gl_monitor_options options, gl_server *server, gl_monitor **out,
                           gl_error *err);
/* These two accept a NULL monitor. The engine must outlive it. */
void gl_monitor_watch(gl_monitor *monitor, gl_engine *engine);
void gl_monitor_stop(gl_monitor *monitor);

#endif
