/* routes.h: the paths that the HTTP server answers. Adding one takes a handler and a row in
 * routes.c. Origins, authentication and limits then cover it. */
#ifndef GL_COORDINATOR_SERVER_HTTP_ROUTES_H
#define GL_COORDINATOR_SERVER_HTTP_ROUTES_H
#include "coordinator/server/http/request.h"

typedef enum {
    GL_HTTP_GET, /* or HEAD */
    GL_HTTP_POST_JSON,
    GL_HTTP_POST_FORM,
} gl_http_method;

typedef enum {
    GL_HTTP_WORK,   /* it is served only while the server takes work */
    GL_HTTP_LOOKUP, /* it starts none, so it goes on during a drain */
    GL_HTTP_PROBE,  /* it needs neither credentials nor a model */
} gl_http_route_kind;

typedef struct {
    const char *path; /* one that ends in a slash covers all below it */
    gl_http_method method;
    gl_http_route_kind kind;
    gl_http_handler *handle;
} gl_http_route;

/* Returns NULL if there is none. */
const gl_http_route *gl_http_find_route(const char *path);

#endif
