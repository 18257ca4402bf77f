/* values.h: the types of arguments in a syntax of pairs. Such a syntax writes a string without
 * quotes and any other value as JSON, so only the tool's schema can tell "7" from 7. */
#ifndef GL_COORDINATOR_TEXT_REPLY_VALUES_H
#define GL_COORDINATOR_TEXT_REPLY_VALUES_H
#include <jansson.h>
#include <stdbool.h>

#include "base/text.h"

/* What a parameter's schema allows. */
typedef struct {
    bool any_string;
    json_t *literals; /* a list of the values that it names one by one */
    /* The types that it allows beyond those, as bits by json_type. A grammar writes such values as
     * JSON, and that goes for a string with a pattern or a length too. */
    unsigned types;
} gl_allowed_values;

/* `parameters` is the tool's schema. The caller releases `literals`. */
gl_allowed_values gl_values_allowed(const json_t *parameters, gl_text key);
/* Appends the JSON of an argument that the model wrote as `text`. What fits no type is a string. */
void gl_value_put_json(const json_t *parameters, gl_text key, gl_text text, gl_text_buffer *out);
/* Appends valid UTF-8 as a JSON string. */
void gl_value_put_string(gl_text text, gl_text_buffer *out);
/* Returns a keyword of `schema` that constrains values and is not among `known`, which has a space
 * before and after each word. Returns NULL if there is none. */
const char *gl_schema_other_keyword(const json_t *schema, const char *known);

#endif
