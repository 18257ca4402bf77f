/* error.h: OpenAI's error objects. */
#ifndef GL_COORDINATOR_API_OPENAI_ERROR_H
#define GL_COORDINATOR_API_OPENAI_ERROR_H
#include "base/text.h"
#include "proto/inference.h"

/* Appends an error object, whose `type` follows from the status. Its `param` is the field with
 * which the message starts, if any. `code`, such as "model_not_found", may be NULL. */
void gl_openai_put_error_object(gl_text_buffer *out, int http_status, const char *code,
                                const char *message);
/* Appends the object that is sent in place of a response when a request has failed. */
void gl_openai_put_error(gl_text_buffer *out, const Gramline__V1__Error *error);
/* NULL stands for success. */
int gl_openai_http_status(const Gramline__V1__Error *error);

#endif
