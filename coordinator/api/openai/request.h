/* openai.h: the lines of OpenAI's Batch API, for completions and chat completions. */
#ifndef GL_COORDINATOR_API_OPENAI_REQUEST_H
#define GL_COORDINATOR_API_OPENAI_REQUEST_H
#include <jansson.h>

#include "coordinator/api/result.h"
#include "launch/batch/input/line.h"
#include "launch/batch/target.h"

/* It drops those of the format's fields that are null. */
bool gl_openai_recognise(json_t *object);
/* Gives the line its format and requests. It may change `object`. */
gl_status gl_openai_read(json_t *object, gl_batch_line *line, gl_error *err);
/* The fields id, custom_id and response. With an `error`, the results are not read. */
void gl_openai_put_response(gl_text_buffer *out, const gl_batch_line *line,
                            const gl_batch_result *results, const Gramline__V1__Error *error,
                            const gl_batch_target *target);

#endif
