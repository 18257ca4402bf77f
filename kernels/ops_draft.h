/* ops_draft.h: the operation that joins a draft layer's passes to the trunk's and to each other, so
 * that the host need not see a token between them. The rules at the top of ops.h hold. */
#ifndef GL_KERNELS_OPS_DRAFT_H
#define GL_KERNELS_OPS_DRAFT_H
#include "base/random.h"
#include "kernels/ops.h"

/* Returns the random number with which the row at `position` is sampled. It depends on nothing
 * else, so a draft's row and a recomputed one draw the same token as any other. */
GL_INLINE uint32_t gl_row_random(uint64_t seed, uint32_t position) {
    return (uint32_t)(gl_random(seed, position + 1) >> 32);
}

/* A source says which row of an earlier pass a row of the draft layer follows. */
typedef struct {
    int32_t row;     /* -1 makes a padding row */
    uint32_t drafts; /* how many rows after it hold drafts; 0 without a sample */
    int32_t sample;  /* where the samples of those 1 + drafts rows start; -1 if there are none */
    int32_t token;   /* without a sample, the token after the row */
    uint64_t seed;
} gl_draft_source;

/* A draft is accepted if it is the token that was sampled at the row before it, and the drafts
 * before it are accepted. Row r follows its source's last accepted draft, or else the source's own
 * row. It takes the token after that row, and that row's position plus `advance`. A padding row
 * gets -1 in all three outputs.
 *
 * Unlike any other operation, this one may write the arrays of a later operation's gl_batch. */
typedef struct {
    int32_t *followed, *tokens, *positions;
    /* Unless this is NULL, each row gets the random number of the position after its own. That is
     * the number with which the trunk will sample the token that this row guesses. */
    gl_sampling *sampling;
    const gl_draft_source *sources;
    const int32_t *earlier_tokens, *earlier_positions;
    const gl_sample *samples;
    uint32_t rows, advance;
} gl_accept_drafts_op;

/* This is the whole of one row's work, which is the same on every back end. */
GL_INLINE void gl_accept_row(const gl_accept_drafts_op *op, uint32_t r) {
    gl_draft_source source = op->sources[r];
    if (source.row < 0) {
        op->followed[r] = op->tokens[r] = op->positions[r] = -1;
        return;
    }
    int32_t accepted = 0;
    while ((uint32_t)accepted < source.drafts && op->samples[source.sample + accepted].token ==
                                                     op->earlier_tokens[source.row + accepted + 1])
        accepted++;
    uint32_t position = (uint32_t)op->earlier_positions[source.row + accepted] + op->advance;
    op->followed[r] = source.row + accepted;
    op->tokens[r] = source.sample < 0 ? source.token : op->samples[source.sample + accepted].token;
    op->positions[r] = (int32_t)position;
    if (op->sampling)
        op->sampling[r].random = gl_row_random(source.seed, position + 1);
}

#endif
