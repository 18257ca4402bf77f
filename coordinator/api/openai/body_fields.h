/* body_fields.h: the fields of OpenAI's and vLLM's bodies that a native request lacks. */
#ifndef GL_COORDINATOR_API_OPENAI_BODY_FIELDS_H
#define GL_COORDINATOR_API_OPENAI_BODY_FIELDS_H
#include <jansson.h>
#include <stdbool.h>

#include "base/status.h"

/* Removes the fields that cannot change the answer, and refuses by name any that is unknown or not
 * supported. What is left is native, or is to be translated. */
gl_status gl_openai_sift_fields(json_t *body, gl_error *err);
/* Removes the fields that are to be translated, once they have been. */
void gl_openai_drop_translated(json_t *body);
/* Whether a body may have a field of that name, supported or not. */
bool gl_openai_is_field(const char *name);

/* Whether the value equals one in a list, which is JSON text. */
bool gl_openai_is_listed(const json_t *value, const char *list);
/* Whether the value is that string. */
bool gl_openai_is_word(const json_t *value, const char *word);

#endif
