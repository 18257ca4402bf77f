/* json.h: reads a request from JSON. It checks names and types, and no ranges. */
#ifndef GL_COORDINATOR_API_REQUEST_JSON_H
#define GL_COORDINATOR_API_REQUEST_JSON_H
#include <jansson.h>

#include "base/status.h"
#include "base/text.h"
#include "proto/inference.h"

/* Parses one JSON object. A value that JSON does not allow (NaN, a number that overflows, bad
 * UTF-8) does not fail here. It fails in gl_request_from_json, which can name its field. */
gl_status gl_request_parse_json(gl_text text, json_t **object, gl_error *err);
/* A null leaves its field unset. *out is for gl_message_free, and NULL on failure. */
gl_status gl_request_from_json(json_t *object, gl_api_request **out, gl_error *err);

#endif
