/* responses_input.h: rewrites a body of OpenAI's Responses API as one of a chat completion. */
#ifndef GL_COORDINATOR_API_OPENAI_RESPONSES_INPUT_H
#define GL_COORDINATOR_API_OPENAI_RESPONSES_INPUT_H
#include <jansson.h>

#include "base/status.h"

/* Returns the members of the body that a response repeats, as JSON without the braces around it.
 * Call it before the translation, and free the result. */
char *gl_responses_settings(const json_t *body);
/* Changes `body` in place. Fields that it does not know stay, for the chat's reader to judge. */
gl_status gl_responses_to_chat(json_t *body, gl_error *err);

#endif
