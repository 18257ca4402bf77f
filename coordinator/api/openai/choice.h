/* choice.h: writes one choice of a completion or a chat completion, whole or in pieces. */
#ifndef GL_COORDINATOR_API_OPENAI_CHOICE_H
#define GL_COORDINATOR_API_OPENAI_CHOICE_H
#include "coordinator/api/openai/request.h"
#include "coordinator/api/served_model.h"

/* What a choice's earlier pieces have covered. It starts zeroed. */
typedef struct {
    bool has_begun;
    size_t text_offset; /* in characters */
} gl_openai_progress;

/* Appends choice `index`. With `progress`, the answer is the next piece of a stream, and an echo's
 * first piece must have all of the prompt's scores. Without it, the answer is whole. */
void gl_openai_put_choice(gl_text_buffer *out, const gl_openai_request *request,
                          const gl_served_model *served, uint32_t index,
                          const gl_api_update *answer, gl_openai_progress *progress);
/* Appends what vLLM's fields ask to know of a whole answer's prompt, each member after a comma. A
 * completion has them in each choice, and a chat completion beside its choices. */
void gl_openai_put_prompt(gl_text_buffer *out, const gl_openai_request *request,
                          const gl_served_model *served, const gl_api_update *answer);

#endif
