/* syntax.h: a template as tokens, and as a tree. Both live as long as the work that made them. */
#ifndef GL_COORDINATOR_TEXT_JINJA_SYNTAX_H
#define GL_COORDINATOR_TEXT_JINJA_SYNTAX_H
#include "coordinator/text/jinja/value.h"

/* A word is a name, an operator, "{{", "{%", or "%}" for the end of either. */
typedef enum { GL_TOKEN_END, GL_TOKEN_TEXT, GL_TOKEN_LITERAL, GL_TOKEN_WORD } gl_token_kind;

typedef struct {
    gl_token_kind kind;
    int line;
    gl_value value; /* a string, but for some literals */
} gl_token;

/* The comments say what a node's three parts are. Plural ones are chained by `next`. */
typedef enum {
    GL_N_LITERAL,
    GL_N_NAME,
    GL_N_LIST,     /* items; `value` has the kind */
    GL_N_MEMBER,   /* object, key */
    GL_N_DOT,      /* object, and `value` is the key */
    GL_N_SLICE,    /* object, three bounds */
    GL_N_CALL,     /* subject, keys and arguments in turn; `value` is the name */
    GL_N_OPERATOR, /* left, right; `value` is the symbol */
    GL_N_NOT,      /* operand */
    GL_N_CHOICE,   /* condition, then, else or NULL */

    GL_N_OUTPUT,  /* expression */
    GL_N_IF,      /* condition, statements, else statements */
    GL_N_FOR,     /* target, sequence and perhaps a condition, statements */
    GL_N_SET,     /* target, expression */
    GL_N_CAPTURE, /* statements, whose output is this expression's value */
    GL_N_MACRO,   /* names, each with its default as its first part; statements */
    GL_N_BREAK,
    GL_N_CONTINUE,
} gl_node_kind;

typedef struct gl_node {
    gl_node_kind kind;
    gl_call_style style;
    int line;
    gl_value value;
    struct gl_node *parts[3], *next;
} gl_node;

/* The last token is GL_TOKEN_END. */
const gl_token *gl_template_tokens(gl_work *work, gl_text source);
/* The tree is whole only if the work has not failed. */
const gl_node *gl_template_tree(gl_work *work, const gl_token *tokens);

#endif
