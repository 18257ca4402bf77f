/* cache.h: the compiled grammars of one vocabulary. Each is a process, which lasts while a request
 * holds it, and after that until its place is needed. Threads: any. */
#ifndef GL_COORDINATOR_GRAMMAR_CACHE_H
#define GL_COORDINATOR_GRAMMAR_CACHE_H
#include <stdatomic.h>

#include "coordinator/text/tokenizer/tokenizer.h"

typedef struct gl_grammar_cache gl_grammar_cache;

/* What a holder may use of a grammar. */
typedef struct {
    int socket;         /* only the engine's thread talks on it */
    atomic_bool broken; /* set by that thread when the process fails, so that nobody new gets it */
    gl_text_buffer queries; /* that thread's, for what it has yet to send */
} gl_grammar;

typedef struct {
    const char *format; /* JSON; see format.h */
    /* Grammars are shared only if both are equal, so that no tenant can time another's. */
    const uint8_t *caller; /* 32 bytes */
    gl_text salt;
    const atomic_bool *cancelled; /* may be NULL */
} gl_grammar_request;

/* It starts no process yet. The tokenizer must outlive it. */
gl_grammar_cache *gl_grammar_cache_create(const gl_tokenizer *tokenizer, uint32_t vocab);
/* Call once no grammar is held. Accepts NULL. */
void gl_grammar_cache_destroy(gl_grammar_cache *cache);
/* Waits until the grammar is compiled. A refusal is cached too. */
gl_status gl_grammar_hold(gl_grammar_cache *cache, gl_grammar_request request, gl_grammar **out,
                          gl_error *err);
void gl_grammar_release(gl_grammar *grammar);

#endif
