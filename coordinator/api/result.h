/* result.h: joins one request's updates into one. */
#ifndef GL_COORDINATOR_API_RESULT_H
#define GL_COORDINATOR_API_RESULT_H
#include <stdbool.h>

#include "base/status.h"
#include "base/text.h"
#include "proto/inference.h"

/* Starts zeroed. */
typedef struct {
    gl_text_buffer text, reasoning, packed; /* the updates so far: their strings, and the rest */
    gl_api_update *whole;                   /* NULL until the request has ended */
} gl_api_result;

void gl_api_result_add(gl_api_result *result, const gl_api_update *update);
/* Ends the result with an error, in place of anything that it has so far. */
void gl_api_result_fail(gl_api_result *result, gl_status status, const char *message);
void gl_api_result_clear(gl_api_result *result);

/* Returns the status of an error code that is about the server and not the request, which may
 * succeed if it is sent again. Returns GL_OK for any other code. */
gl_status gl_transient_status(const char *code);

#endif
