/* service.h: a gRPC service. Adding one takes a .proto file in proto/, a file of handlers, and a
 * name in SERVICES in server.c. Reflection, health, authentication and limits then cover it. */
#ifndef GL_COORDINATOR_SERVER_SERVICE_H
#define GL_COORDINATOR_SERVER_SERVICE_H
#include "coordinator/api/request/check.h"
#include "proto/rpc/server.h"

/* What handlers work with. */
typedef struct {
    gl_engine *engine;
    gl_request_rules rules;
} gl_inference;

typedef struct {
    const char *name;
    /* The status that it returns ends the gRPC call. */
    gl_status (*handle)(gl_rpc_call *call, const gl_inference *inference, gl_error *err);
    /* While the server is not ready, methods fail with UNAVAILABLE. With this set, the method is
     * called even then, with a NULL `inference`. */
    bool when_not_ready;
    bool while_draining; /* it starts no work, so it goes on being served then */
} gl_method;

typedef struct {
    const char *name;         /* such as "package.Service" */
    const gl_method *methods; /* up to one with no name */
} gl_service;

#endif
