/* response.h: writes the body that answers an OpenAI request. */
#ifndef GL_COORDINATOR_API_OPENAI_RESPONSE_H
#define GL_COORDINATOR_API_OPENAI_RESPONSE_H
#include "coordinator/api/openai/request.h"
#include "coordinator/api/result.h"
#include "coordinator/api/served_model.h"

/* Appends a completion or a chat completion, as a JSON object. `results` has one for each choice,
 * and all have ended without an error. `served` needs its vocabulary, to name tokens. `number`
 * makes the response's id. */
void gl_openai_put_response(gl_text_buffer *out, const gl_openai_request *request,
                            const gl_api_result *results, const gl_served_model *served,
                            uint64_t number);
/* Appends the object that is sent in its place when the request has failed. */
void gl_openai_put_error(gl_text_buffer *out, const Gramline__V1__Error *error);
/* NULL stands for success. */
int gl_openai_http_status(const Gramline__V1__Error *error);

#endif
