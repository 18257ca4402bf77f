/* server.h: a thread that sends this worker's table rows to the workers that read them, as
 * soon as each step arrives, without waiting for compute. */
#ifndef GL_WORKER_TABLES_SERVER_H
#define GL_WORKER_TABLES_SERVER_H
#include "worker/inbox.h"
#include "worker/tables/shard.h"

typedef struct gl_table_server gl_table_server;

/* Allocates its buffers and starts it, before the first step arrives. *out is NULL if it would
 * have nothing to do. The thread reports a failure of its own over `control`. */
gl_status gl_table_server_start(const gl_worker_context *ctx, const gl_table_shard *shard,
                                gl_inbox *inbox, gl_control *control, gl_table_server **out,
                                gl_error *err);
/* Waits for the thread. It ends once it has read Stop and its rows are delivered, or the inbox is
 * shut. Accepts NULL. */
void gl_table_server_join(gl_table_server *server);

#endif
