/* lane.h: the sequences that run in one lane, their KV pages and their state.
 *
 * Each stage runs steps in the order planned and keeps its own part of a page. So a later step
 * may read a page that an earlier one writes, or overwrite one that an earlier one reads, while
 * both are in flight: pages change hands between plans, and wait for no result. A layer
 * stores the keys of all its rows before any attends, so a span may even read a page that another
 * writes in the same step. */
#ifndef GL_COORDINATOR_SCHEDULER_LANE_H
#define GL_COORDINATOR_SCHEDULER_LANE_H
#include "coordinator/scheduler/cache/state_slots.h"
#include "coordinator/scheduler/sequence.h"

TAILQ_HEAD(gl_sequence_queue, gl_sequence);

typedef struct gl_lane {
    gl_kv_pages *pages;
    gl_state_slots *states; /* NULL unless the model has recurrent state */
    struct gl_sequence_queue running;
    /* Those of them that can be in a step, in turn: for a chunk, and for one token. */
    struct gl_sequence_queue prompting, ready;
    uint32_t running_count, ready_count;
    uint32_t decoding_count; /* ready, or in a step for one token */
    uint64_t cached_tokens;  /* that the prefix cache has supplied so far */
} gl_lane;

/* `state_slots` may be 0. */
void gl_lane_init(gl_lane *lane, uint32_t pages, uint32_t state_slots);
void gl_lane_free(gl_lane *lane);

/* Whether there is a state slot, and pages for all that a waiting sequence has. *reused is how
 * many of its tokens the prefix cache would supply. */
bool gl_lane_has_room(const gl_lane *lane, const gl_sequence *sequence, uint32_t *reused);
void gl_lane_admit(gl_lane *lane, gl_sequence *sequence);
/* Takes a sequence out of its lane, and releases its pages and its slot. */
void gl_lane_evict(gl_sequence *sequence);

/* These take a running sequence. */
/* Ends its turn, once all that it has is scheduled. */
void gl_lane_rest(gl_sequence *sequence);
/* Makes it ready, once it has its next token. */
void gl_lane_wake(gl_sequence *sequence);
/* Holds pages up to its goal, or says that they ran out. */
bool gl_lane_grow(gl_sequence *sequence);
/* Skips the next positions, as far as the prefix cache has them. Returns false if the sequence
 * should sit out this step, which takes a snapshot that it can start from. */
bool gl_lane_reuse(gl_sequence *sequence);
/* Gives the prefix cache the pages that its newest span fills, and adds snapshots to the span. */
void gl_lane_publish(gl_sequence *sequence, gl_span_message *span);

#endif
