/* lookup.h: guesses that a sequence goes on as it did the last time that it ended in these tokens.
 * It keeps an index of n-grams, and takes constant time a token. */
#ifndef GL_COORDINATOR_SCHEDULER_DRAFTS_LOOKUP_H
#define GL_COORDINATOR_SCHEDULER_DRAFTS_LOOKUP_H
#include <stdint.h>

/* Zero it to start. */
typedef struct {
    uint32_t length; /* the tokens that it has read */
    /* The guesses are the tokens from `source` on. `matched` tokens before it equal the last ones
     * read, and with 0 there is no guess. */
    uint32_t source, matched;
    uint32_t left_at, left_since; /* where it left its last long match, and the length then */
    uint32_t *index, slots;       /* by the hash of an n-gram, the position after its latest use */
} gl_lookup_drafts;

void gl_lookup_drafts_free(gl_lookup_drafts *lookup);
/* Reads on to `length` tokens, and leaves no guess. */
void gl_lookup_drafts_skip(gl_lookup_drafts *lookup, const int32_t *tokens, uint32_t length);
/* Reads one more token, and finds the next guess. */
void gl_lookup_drafts_read(gl_lookup_drafts *lookup, const int32_t *tokens);
/* Returns the guess at the token `ahead` places after the next. */
int32_t gl_lookup_drafts_guess(const gl_lookup_drafts *lookup, const int32_t *tokens,
                               uint32_t ahead);

#endif
