/* client.h: GET requests to the Hugging Face hub, with libcurl. */
#ifndef GL_LAUNCH_HUB_CLIENT_H
#define GL_LAUNCH_HUB_CLIENT_H
#include <stdint.h>

#include "base/status.h"
#include "base/text.h"

/* Starts zeroed, and connects at its first request. One thread uses it at a time. */
typedef struct {
    void *handle;
    char *endpoint;
    const char *host; /* the endpoint without any password, for messages */
    char *token;
} gl_hub_client;

typedef struct {
    const char *path; /* below the endpoint, with any query */
    uint64_t from;    /* the first byte wanted; a server may start from 0 all the same */
    long seconds;     /* of silence, after which it fails */
    /* Gets the pieces of the body in order, each with its offset in the whole file. */
    gl_status (*take)(void *context, uint64_t offset, gl_text piece, gl_error *err);
    void *context;
} gl_hub_request;

/* Follows redirects. A fault that may pass is GL_UNAVAILABLE. */
gl_status gl_hub_get(gl_hub_client *client, const gl_hub_request *request, gl_error *err);
/* Returns the query of the page that follows the latest answer, for free, or NULL. */
char *gl_hub_next_query(const gl_hub_client *client);
void gl_hub_client_clear(gl_hub_client *client);

#endif
