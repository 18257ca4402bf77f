/* origin.h: keeps the web pages in a user's browser from calling the server, unless their origin is
 * allowed. */
#ifndef GL_COORDINATOR_SERVER_HTTP_ORIGIN_H
#define GL_COORDINATOR_SERVER_HTTP_ORIGIN_H
#include "coordinator/server/http/request.h"

/* Refuses an allowed origin that no browser would send. */
gl_status gl_http_check_origin_list(const gl_http_options *options, gl_error *err);
/* The entry of the options that allows the request's Origin, or NULL. It is never the client's own
 * text, so it may go in a header. */
const char *gl_http_allowed_origin(const gl_http_request *request);
/* Refuses a request that has an Origin which is not allowed. */
gl_status gl_http_check_origin(gl_http_request *request, gl_error *err);
/* Refuses a browser's request that has no Origin, if a page could have made it. */
gl_status gl_http_check_browser(gl_http_request *request, bool is_post, gl_error *err);

#endif
