/* call.h: a batch that runs for an HTTP request. It ends when the client goes, and the first of its
 * requests to fail fails it all. */
#ifndef GL_COORDINATOR_SERVER_HTTP_CALL_H
#define GL_COORDINATOR_SERVER_HTTP_CALL_H
#include "coordinator/api/call.h"
#include "coordinator/server/http/request.h"

typedef struct {
    gl_http_request *request;
    gl_call *call; /* NULL once it has ended */
} gl_http_call;

/* The batch must outlive it. */
gl_http_call gl_http_call_start(gl_http_request *request, const gl_api_batch *batch);
/* Waits for updates, for gl_message_free. *response is NULL at the end, and on failure. */
gl_status gl_http_call_read(gl_http_call *call, gl_api_response **response, gl_error *err);
/* Cancels what is left, if anything is. */
void gl_http_call_cancel(gl_http_call *call);

#endif
