/* structured.h: constrains a request's output to a format, which is JSON in XGrammar's language of
 * structural tags: schemas, regular expressions, grammars and free text, in sequences and tags. */
#ifndef GL_COORDINATOR_API_REQUEST_STRUCTURED_H
#define GL_COORDINATOR_API_REQUEST_STRUCTURED_H
#include <jansson.h>

#include "coordinator/api/request/rules.h"

/* Gives the format that response_format or structured_outputs asks for, or NULL. */
gl_status gl_structured_read(const gl_api_request *request, json_t **format, gl_error *err);
/* Takes over `format`, and returns one that starts with a think block. If the prompt has not opened
 * that block, the model may leave it out. */
json_t *gl_format_after_thinking(json_t *format, const char *open, const char *close, bool is_open);
/* Takes over `format`, compiles it, and gives `out` its matcher. Errors start with `field`. It does
 * nothing if `format` is NULL. */
gl_status gl_structured_take(const gl_request_rules *rules, const gl_api_request *request,
                             const char *field, json_t *format, gl_request *out, gl_error *err);

#endif
