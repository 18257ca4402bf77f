/* string_formats.h: the `format`, `pattern` and lengths of a string's schema, of which XGrammar
 * enforces only one. */
#ifndef GL_COORDINATOR_GRAMMAR_STRING_FORMATS_H
#define GL_COORDINATOR_GRAMMAR_STRING_FORMATS_H
#include <jansson.h>

#include "base/status.h"

/* Turns those keywords of `schema` into one that says it all, or fails. Their types are checked. */
gl_status gl_string_schema_simplify(json_t *schema, gl_error *err);

#endif
