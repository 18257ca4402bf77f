/* schema.h: rewrites a JSON Schema into one that XGrammar enforces in full.
 *
 * XGrammar ignores without a word the keywords that it does not know, and those beside $ref, enum
 * or anyOf. So the new schema is built from nothing, and each keyword is carried over or refused.
 * It may match fewer values than the old one, but never more. */
#ifndef GL_COORDINATOR_GRAMMAR_SCHEMA_H
#define GL_COORDINATOR_GRAMMAR_SCHEMA_H
#include <jansson.h>

#include "base/status.h"

/* A failure names the keyword and its place. The caller releases *out. All the schemas of one
 * request add to the same *work, which starts at 0 and has a limit. */
gl_status gl_schema_rewrite(json_t *schema, size_t *work, json_t **out, gl_error *err);

#endif
