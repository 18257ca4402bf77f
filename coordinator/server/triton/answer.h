/* answer.h: turns a request's updates into Triton's responses. */
#ifndef GL_COORDINATOR_SERVER_TRITON_ANSWER_H
#define GL_COORDINATOR_SERVER_TRITON_ANSWER_H
#include "coordinator/api/call.h"
#include "coordinator/server/triton/request.h"

/* `error` is NULL, or the message of a request that failed. */
typedef gl_status gl_triton_send(void *context, Inference__ModelInferResponse *response,
                                 const char *error, gl_error *err);
/* Sends the responses to a request as its call makes them. If that fails, or the request
 * does, no final response has gone out. GL_CANCELLED leaves the cause to gl_call_finish. */
gl_status gl_triton_answer(const gl_inference *inference, const gl_triton_request *request,
                           gl_call *api_call, gl_triton_send *send, void *context, gl_error *err);
/* Sends a final response with no outputs. */
void gl_triton_refuse(const gl_triton_request *request, const gl_error *cause, gl_triton_send *send,
                      void *context);

#endif
