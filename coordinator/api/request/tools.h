/* tools.h: the tools that a request offers, and which of them the model may or must call. */
#ifndef GL_COORDINATOR_API_REQUEST_TOOLS_H
#define GL_COORDINATOR_API_REQUEST_TOOLS_H
#include <jansson.h>
#include <stdbool.h>

#include "base/status.h"
#include "proto/inference.h"

typedef struct {
    json_t *list;     /* for the template, as Chat Completions spells them; NULL without tools */
    json_t *callable; /* an object of functions by name; NULL if the model may call none */
    bool is_required, is_single;
} gl_tools;

/* Reads `tools`, `tool_choice` and `parallel_tool_calls`. The caller clears *out, after a failure
 * too. */
gl_status gl_tools_read(const gl_api_request *request, gl_tools *out, gl_error *err);
/* Whether `tool_choice` names one function. The request must have passed its checks. */
bool gl_tools_names_one(const gl_api_request *request);
void gl_tools_clear(gl_tools *tools);

#endif
