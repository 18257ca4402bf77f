/* followers.h: completes the spans that were planned before the result of the step that they
 * follow; see Span.follows. The rest of the worker sees only whole steps. */
#ifndef GL_WORKER_STEP_FOLLOWERS_H
#define GL_WORKER_STEP_FOLLOWERS_H
#include "base/status.h"
#include "parallel/control/messages.h"

typedef struct {
    uint32_t own_lane, lane_count;
    uint32_t history;                 /* ids before a span that the model needs */
    struct gl_span_outcome *outcomes; /* of the lane's spans in the last step */
    size_t outcome_count;

    /* The rest is the completed step. */
    gl_step_message step;
    gl_lane_message lane, **lanes;
    struct gl_follower *spans;
    int32_t *seen; /* for each span its seen tokens, then their counts */
    size_t seen_capacity;
} gl_followers;

gl_followers gl_followers_create(uint32_t lane, uint32_t lanes, uint32_t max_sequences,
                                 uint32_t history);
/* Accepts one that is all zeros. */
void gl_followers_free(gl_followers *self);
/* If its spans follow others, replaces *step with a whole one, which lasts until the next call. */
gl_status gl_followers_complete(gl_followers *self, const gl_step_message **step, gl_error *err);
/* Keeps what the followers of a whole step's spans would need. */
void gl_followers_remember(gl_followers *self, const gl_step_message *step,
                           const gl_step_result *result);

#endif
