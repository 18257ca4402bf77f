/* drafter.h: one sequence's guesses at its next tokens, and the chance that each is right.
 *
 * Guesses fall into classes: lookup's by the length of their match, and the draft layer's by how
 * sure it is. A class's chance is learnt from the tokens that really follow, whether the guess was
 * verified or not. A sequence starts from what all sequences have shown. */
#ifndef GL_COORDINATOR_SCHEDULER_DRAFTS_DRAFTER_H
#define GL_COORDINATOR_SCHEDULER_DRAFTS_DRAFTER_H
#include "coordinator/scheduler/drafts/lookup.h"
#include "kernels/ops.h"

enum { GL_GUESS_CLASSES = 13 };

/* How the guesses of each class have done lately. Zero it to start. */
typedef struct {
    float hits[GL_GUESS_CLASSES], tries[GL_GUESS_CLASSES];
} gl_guess_record;

typedef struct {
    uint32_t count;
    bool copied; /* by lookup */
    int32_t tokens[GL_MAX_DRAFTS];
    float chances[GL_MAX_DRAFTS]; /* that a token and all before it are right */
} gl_guesses;

/* Zero it to start. */
typedef struct {
    gl_guess_record record;
    gl_guesses offered; /* for the step being planned, and then for the span in flight */
    uint32_t layer_count;
    int32_t layer_tokens[GL_MAX_DRAFTS];
    uint8_t layer_classes[GL_MAX_DRAFTS];
    gl_lookup_drafts lookup;
} gl_drafter;

/* Below, `all` is the record of all sequences. */

/* Returns up to `most` guesses from the sequence's `length` tokens. It first reads those that are
 * new to it, so a sequence that is never asked costs nothing. */
gl_guesses gl_drafter_look_up(gl_drafter *drafter, gl_guess_record *all, const int32_t *tokens,
                              uint32_t prompt_length, uint32_t length, uint32_t most);

/* Judges the draft layer's last guesses by the tokens that followed them, and forgets them. */
void gl_drafter_judge_layer(gl_drafter *drafter, gl_guess_record *all, const int32_t *followed,
                            uint32_t count);
void gl_drafter_take_layer(gl_drafter *drafter, const int32_t *tokens, const float *logprobs,
                           uint32_t count);
/* Returns up to `most` of the guesses last taken. */
gl_guesses gl_drafter_from_layer(const gl_drafter *drafter, const gl_guess_record *all,
                                 uint32_t most);
/* Returns the chances, without tokens, of `count` guesses that the draft layer has yet to make. */
gl_guesses gl_drafter_expect_layer(const gl_drafter *drafter, const gl_guess_record *all,
                                   uint32_t count);

#endif
