/* reply.h: what a request's reply must look like, and how it is taken apart. */
#ifndef GL_COORDINATOR_API_REQUEST_REPLY_H
#define GL_COORDINATOR_API_REQUEST_REPLY_H
#include "coordinator/api/request/rules.h"
#include "coordinator/api/request/tools.h"
#include "coordinator/text/reply/syntax.h"

/* What is known of the reply once the prompt has been rendered. It starts zeroed. */
typedef struct {
    gl_tools tools;
    gl_thinking thinking;
} gl_reply_plan;

/* Gives `out` its grammar and its parser, if it needs them. It must have its prompt. */
gl_status gl_reply_take(const gl_request_rules *rules, const gl_api_request *request,
                        const gl_reply_plan *plan, gl_request *out, gl_error *err);

#endif
