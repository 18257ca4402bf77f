/* server.h: the gRPC front of an engine: its services, and their health. */
#ifndef GL_COORDINATOR_SERVER_SERVER_H
#define GL_COORDINATOR_SERVER_SERVER_H
#include "coordinator/server/service.h"
#include "proto/inference.h"
#include "proto/rpc/server.h"

typedef struct gl_server gl_server;

/* A member that is zero takes its default. */
typedef struct {
    gl_rpc_listener rpc;
    uint32_t max_queue; /* requests, waiting or running */
} gl_server_options;

/* Listens at once, so that a taken port is found before a model loads. Until it has an engine,
 * health is NOT_SERVING and Inference is UNAVAILABLE. */
gl_status gl_server_start(const gl_server_options *options, gl_server **out, gl_error *err);
/* GL_OK while health is SERVING; otherwise it says why not, in words that anyone may see. */
gl_status gl_server_health(gl_server *server, gl_error *err);
/* Gives what a handler works with, but for its caller. It fails while the server takes no work. A
 * handler that starts none may go on `while_draining`. */
gl_status gl_server_admit(gl_server *server, bool while_draining, gl_inference *out, gl_error *err);
bool gl_server_is_draining(const gl_server *server);
gl_rpc_server *gl_server_rpc(gl_server *server);
/* HOST:PORT, with the real port. */
const char *gl_server_address(const gl_server *server);
/* The engine must outlive the server. */
void gl_server_serve(gl_server *server, gl_engine *engine, const gl_api_request *defaults);
/* Call it just before the engine drains. It sends clients elsewhere, and gives the calls that are
 * in a moment to submit their requests. */
void gl_server_drain(gl_server *server);
/* Reads the tokens and certificates again, and logs how that went. */
void gl_server_reload(gl_server *server);
/* Stop the engine first, so that open calls end with their results so far and the cause.
 * Accepts NULL. */
void gl_server_stop(gl_server *server);

#endif
