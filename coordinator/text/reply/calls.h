/* calls.h: reads the text between the tags of a tool call. */
#ifndef GL_COORDINATOR_TEXT_REPLY_CALLS_H
#define GL_COORDINATOR_TEXT_REPLY_CALLS_H
#include <jansson.h>

#include "coordinator/text/reply/syntax.h"

typedef struct {
    uint32_t index; /* among the calls of its reply */
    char id[24];
    char *name;
    gl_text_buffer arguments; /* a JSON object, with numbers spelt as the model spelt them */
} gl_tool_call;

/* Starts zeroed, and grows. */
typedef struct {
    gl_tool_call *items;
    size_t count;
} gl_tool_calls;

/* Appends the calls in `body`, which is valid UTF-8, without their indices and ids. `tools` is an
 * object of functions by name. If any call is malformed or names no such tool, it appends none and
 * returns false. */
bool gl_tool_calls_read(const gl_call_syntax *syntax, const json_t *tools, gl_text body,
                        gl_tool_calls *calls);
/* Frees all but the first `kept` calls. */
void gl_tool_calls_cut(gl_tool_calls *calls, size_t kept);

static inline bool gl_is_blank(char byte) {
    return byte == ' ' || byte == '\n' || byte == '\t' || byte == '\r';
}

#endif
