/* protocol.h: what the coordinator says to gramline-grammar, and to the processes that it forks.
 *
 * The first process gets a gl_vocabulary_message, each token's size as a uint32_t, and then their
 * bytes. After that each byte comes with a socket, for which it forks. The new process gets a
 * uint64_t size and a format's JSON, and answers with a gl_compiled_message. From then on it gets a
 * uint64_t size and that many bytes of queries, and answers each row of each in turn. */
#ifndef GL_COORDINATOR_GRAMMAR_PROTOCOL_H
#define GL_COORDINATOR_GRAMMAR_PROTOCOL_H
#include <stdint.h>

#include "base/status.h"

/* One grammar's process may take this much. */
enum { GL_GRAMMAR_MEMORY = 512 << 20 };

typedef struct {
    uint32_t tokens;
    uint32_t compile_milliseconds; /* of processor time */
} gl_vocabulary_message;

typedef struct {
    gl_error error;
    uint64_t bytes; /* that the compiled grammar takes */
} gl_compiled_message;

/* It is followed by `fresh` tokens to accept, and then by the rows - 1 drafts. With no rows it
 * frees the matcher. */
typedef struct {
    uint64_t matcher; /* a number that is new makes one */
    uint32_t fresh, rows;
} gl_query_message;

/* The answer for a row is one of these as a uint32_t, and then its mask. */
typedef enum {
    GL_ROW_OPEN,
    GL_ROW_COMPLETE,  /* the output may end here */
    GL_ROW_UNREACHED, /* a draft before it does not match */
    GL_ROW_FAILED,
} gl_row_state;

#endif
