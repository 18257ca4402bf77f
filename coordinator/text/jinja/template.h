/* template.h: the part of Jinja that chat templates use, set up as transformers sets it up.
 * The result is Jinja's or an error: whatever is not known is refused. */
#ifndef GL_COORDINATOR_TEXT_JINJA_TEMPLATE_H
#define GL_COORDINATOR_TEXT_JINJA_TEMPLATE_H
#include <jansson.h>

#include "base/status.h"
#include "base/text.h"

/* Threads: a parsed template never changes, so any number of threads may render it at once. */
typedef struct gl_template gl_template;

/* Work is counted in bytes, or in steps of about as much time. This much allows several copies of
 * the longest prompt, or about a second. */
enum { GL_MAX_TEMPLATE_WORK = 384 << 20 };

typedef struct {
    gl_text role, content;
    char origin;  /* of the content; the role counts as the template's */
    json_t *more; /* an object of further fields, whose strings count as the user's; or NULL */
} gl_template_message;

/* These origins are GL_FROM_USER with one more bit, which shows whether a template wrote them. */
enum { GL_FROM_TOOLS = GL_FROM_USER | 4, GL_FROM_TOOL_RESULT = GL_FROM_USER | 8 };

/* Any pointer may be NULL. */
typedef struct {
    json_t *own, *given; /* variables, whose strings count as the template's and as the user's */
    const gl_template_message *messages;
    size_t message_count;
    const json_t *unsure; /* a list of names. Reading one fails, unless a variable has it. */
    size_t work_limit;
    json_t *tools; /* its strings are GL_FROM_TOOLS */
} gl_template_input;

/* `source` must be valid UTF-8. On failure *out is NULL. */
gl_status gl_template_parse(gl_text source, gl_template **out, gl_error *err);
/* Time and memory are bounded. The caller clears *out, after a failure too. Its `origins` are empty
 * if the template wrote all of the text. */
gl_status gl_template_render(const gl_template *template, const gl_template_input *input,
                             gl_traced_text *out, gl_error *err);
/* Accepts NULL. */
void gl_template_destroy(gl_template *template);

#endif
