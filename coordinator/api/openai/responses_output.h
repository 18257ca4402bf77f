/* responses_output.h: writes a response of OpenAI's Responses API, whole or as its events. */
#ifndef GL_COORDINATOR_API_OPENAI_RESPONSES_OUTPUT_H
#define GL_COORDINATOR_API_OPENAI_RESPONSES_OUTPUT_H
#include "base/text.h"
#include "coordinator/api/openai/request.h"

/* `number` makes the ids of the response and of its items. */
void gl_responses_put_whole(gl_text_buffer *out, const gl_openai_request *request,
                            const char *model, uint64_t number, const gl_api_update *answer);

/* Threads: one at a time. */
typedef struct gl_responses_stream gl_responses_stream;

/* The request and the model's name must outlive it. */
gl_responses_stream *gl_responses_stream_create(const gl_openai_request *request, const char *model,
                                                uint64_t number);
/* Appends the update's server-sent events. Those of the last update end the stream. */
void gl_responses_stream_add(gl_responses_stream *stream, const gl_api_update *update,
                             gl_text_buffer *out);
/* Appends the events that end a stream that has failed. */
void gl_responses_stream_fail(gl_responses_stream *stream, int http_status, const char *message,
                              gl_text_buffer *out);
/* Accepts NULL. */
void gl_responses_stream_destroy(gl_responses_stream *stream);

#endif
