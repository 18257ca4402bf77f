/* matcher.h: one request's place in its grammar, and the masks that follow from it. That place
 * follows from the output's tokens alone, so a preemption or a recovery changes nothing here.
 * Threads: one at a time, and only the engine's once it has been in a query. */
#ifndef GL_COORDINATOR_GRAMMAR_MATCHER_H
#define GL_COORDINATOR_GRAMMAR_MATCHER_H
#include "coordinator/grammar/cache.h"

typedef struct gl_matcher gl_matcher;

/* Takes over the grammar, and `banned`, which lists tokens that no mask may have. */
gl_matcher *gl_matcher_create(gl_grammar *grammar, gl_int_list banned);
/* Accepts NULL. */
void gl_matcher_destroy(gl_matcher *matcher);

/* Asks for the masks of one span's sampled rows. */
typedef struct {
    gl_matcher *matcher;   /* NULL if nobody will read the samples */
    const int32_t *output; /* `length` tokens, and then rows - 1 drafts */
    uint32_t length, rows;
    const int32_t *stop_tokens; /* which are allowed just where the output is complete */
    uint32_t stop_token_count;
    const int32_t *biased_tokens; /* of which those with a bias of -infinity are forbidden */
    const float *biases;
    uint32_t bias_count;
    uint32_t lane;
} gl_mask_query;

/* Writes the masks of each query in turn. The grammars work on theirs at the same time. Every mask
 * allows some token: see gl_matcher_ending. */
void gl_matchers_fill(const gl_mask_query *queries, size_t count, uint32_t vocab, uint32_t *masks);
/* Returns NULL if the token sampled after `length` tokens of output is to be taken. Otherwise no
 * token could follow them, and the status is GL_OK if that is because they are complete. */
const gl_error *gl_matcher_ending(const gl_matcher *matcher, uint32_t length);

#endif
