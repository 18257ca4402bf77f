/* response.h: writes the body that answers an OpenAI request. */
#ifndef GL_COORDINATOR_API_OPENAI_RESPONSE_H
#define GL_COORDINATOR_API_OPENAI_RESPONSE_H
#include "coordinator/api/openai/error.h"
#include "coordinator/api/openai/request.h"
#include "coordinator/api/result.h"
#include "coordinator/api/served_model.h"

/* Appends a completion, a chat completion or a response, as a JSON object. `results` has one for
 * each choice, and all have ended without an error. `served` needs its vocabulary, to name tokens.
 * `number` makes the response's id. */
void gl_openai_put_response(gl_text_buffer *out, const gl_openai_request *request,
                            const gl_api_result *results, const gl_served_model *served,
                            uint64_t number);

/* The rest is what a stream's chunks share with a whole completion. */

/* Opens the object, as far as the bracket that opens its choices. */
void gl_openai_put_head(gl_text_buffer *out, const gl_openai_request *request,
                        const gl_served_model *served, uint64_t number, bool is_chunk);

/* It starts zeroed. */
typedef struct {
    uint64_t prompt, completion, cached, reasoning;
} gl_openai_usage;

/* Adds the tokens of choice `index`. A prompt counts once, whatever its number of choices. */
void gl_openai_usage_add(gl_openai_usage *sum, const gl_openai_request *request, uint32_t index,
                         const Gramline__V1__Usage *usage);
/* Appends the usage, and closes the object. */
void gl_openai_put_tail(gl_text_buffer *out, gl_openai_usage usage);

#endif
