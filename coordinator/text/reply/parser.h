/* parser.h: splits a model's reply into its thoughts, its text and its tool calls, as it comes. */
#ifndef GL_COORDINATOR_TEXT_REPLY_PARSER_H
#define GL_COORDINATOR_TEXT_REPLY_PARSER_H
#include "coordinator/text/reply/calls.h"

/* It reads a byte at a time, so its pieces join to the same result wherever the reply is cut. A
 * call is held back until it ends, because one that is malformed or cut off comes back as text.
 * Threads: one at a time for each parser. */
typedef struct gl_reply_parser gl_reply_parser;

typedef struct {
    gl_reply_syntax syntax;
    gl_thinking thinking;
    json_t *tools;       /* an object of the functions that may be called, by name; or NULL */
    uint32_t most_calls; /* further ones come back as text */
    uint64_t id_seed;    /* a call's id is a hash of this, its place and its arguments */
} gl_reply_options;

/* Both texts are whole UTF-8. A piece lasts until the next call on its parser. */
typedef struct {
    gl_text thoughts, text;
    const gl_tool_call *calls;
    size_t call_count;
    /* These two count from the reply's start. A caller that pushes each token alone gets the number
     * of tokens in the block of thoughts. */
    uint32_t calls_so_far, pushes_of_thoughts;
} gl_reply_piece;

typedef enum { GL_REPLY_GOES_ON, GL_REPLY_STOPS, GL_REPLY_IS_CUT } gl_reply_end;

/* Takes over the reference to `tools`. */
gl_reply_parser *gl_reply_parser_create(gl_reply_options options);
/* An estimate of the memory that it keeps for the tools. NULL has none. */
size_t gl_reply_parser_bytes(const gl_reply_parser *parser);
/* Accepts NULL. */
void gl_reply_parser_destroy(gl_reply_parser *parser);
/* Reads more of the reply, which must be whole UTF-8. The last piece releases all that is held. */
gl_reply_piece gl_reply_parser_push(gl_reply_parser *parser, gl_text text, gl_reply_end end);

#endif
