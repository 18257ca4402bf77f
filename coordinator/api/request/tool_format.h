/* tool_format.h: the format, in the sense of structured.h, that holds a model to its tools. */
#ifndef GL_COORDINATOR_API_REQUEST_TOOL_FORMAT_H
#define GL_COORDINATOR_API_REQUEST_TOOL_FORMAT_H
#include "coordinator/api/request/tools.h"
#include "coordinator/text/reply/syntax.h"

/* *format starts as the format of an answer in text, or NULL for any text. It becomes the format of
 * calls or such an answer, or stays NULL if nothing needs enforcing. The model must be allowed to
 * call some tool. The caller releases *format, after a failure too. */
gl_status gl_tool_format_add(const gl_tools *tools, const gl_call_syntax *syntax, json_t **format,
                             gl_error *err);

#endif
