/* syntax.h: how a model marks its thoughts and its tool calls. Its chat template shows which. */
#ifndef GL_COORDINATOR_TEXT_REPLY_SYNTAX_H
#define GL_COORDINATOR_TEXT_REPLY_SYNTAX_H
#include <stdbool.h>

#include "base/text.h"

/* A tag has its only "<" at its start. A part that a syntax lacks is an empty string. */
typedef struct {
    const char *open, *close;
} gl_tags;

/* A call is either a JSON object, or a name followed by pairs of a key and a value. */
typedef struct {
    const char *signs[2];      /* a template of this syntax holds both */
    gl_tags call;              /* empty if the call is a bare object at the start of the answer */
    const char *arguments_key; /* of the JSON object; NULL for pairs */
    gl_tags name, key, value;
    const char *pairs_close;
    bool values_have_own_lines;
} gl_call_syntax;

/* Either is NULL if the template shows none that is known. */
typedef struct {
    const gl_tags *thoughts;
    const gl_call_syntax *calls;
} gl_reply_syntax;

typedef enum {
    GL_THINKING_NONE,     /* the model cannot think, or the prompt has closed the block */
    GL_THINKING_OPTIONAL, /* the reply may start with the block */
    GL_THINKING_OPEN,     /* the prompt has opened the block */
} gl_thinking;

gl_reply_syntax gl_reply_syntax_of(gl_text template);
/* Whether a token is one of the syntax's tags. */
bool gl_reply_syntax_has_tag(gl_reply_syntax syntax, gl_text token);
/* How the reply to a rendered prompt starts. Tags in users' text do not count. */
gl_thinking gl_thinking_after(const gl_tags *thoughts, const gl_traced_text *prompt);

#endif
