/* link.h: starts gramline-grammar, has it fork, and talks to those processes; see protocol.h. */
#ifndef GL_COORDINATOR_GRAMMAR_LINK_H
#define GL_COORDINATOR_GRAMMAR_LINK_H
#include <pthread.h>
#include <sys/types.h>

#include "coordinator/text/tokenizer/tokenizer.h"

/* The process that holds the vocabulary. It starts on first use. Threads: any. */
typedef struct {
    const gl_tokenizer *tokenizer;
    uint32_t vocab;
    pthread_mutex_t lock;
    pid_t pid; /* 0 while none runs */
    int socket;
} gl_grammar_parent;

/* Gives the socket of a new process, which ends when that is closed. */
gl_status gl_grammar_fork(gl_grammar_parent *parent, int *socket, gl_error *err);
/* Ends the parent, and with it all that it has forked. */
void gl_grammar_parent_stop(gl_grammar_parent *parent);

/* These fail if the other end has gone, or is silent for `seconds`. */
bool gl_grammar_send(int socket, const void *bytes, size_t size, uint32_t seconds);
bool gl_grammar_receive(int socket, void *bytes, size_t size, uint32_t seconds);
/* Sends the size, and then the text. */
bool gl_grammar_send_sized(int socket, gl_text text, uint32_t seconds);
/* Returns whether the process has spoken or ended, after waiting at most that long for it. */
bool gl_grammar_is_readable(int socket, int milliseconds);

#endif
