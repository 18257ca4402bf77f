/* options.h: what the user chooses for the HTTP server. */
#ifndef GL_COORDINATOR_SERVER_HTTP_OPTIONS_H
#define GL_COORDINATOR_SERVER_HTTP_OPTIONS_H
#include <stddef.h>

typedef struct {
    const char *address; /* HOST:PORT, where port 0 picks one; NULL for no HTTP server */
    /* What a request's `model` may be. There is at least one, and the first is the default. */
    const char *const *names;
    size_t name_count;
    /* The web pages that may call, each as SCHEME://HOST[:PORT], or "*" for all. */
    const char *const *origins;
    size_t origin_count;
} gl_http_options;

#endif
