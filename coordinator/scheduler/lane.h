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
    /* The running sequences that can join a step, in the order that they will: `prefilling` for a
     * chunk of the prompt, and `ready` for one token. */
    struct gl_sequence_queue prefilling, ready;
    uint32_t running_count, ready_count;
    uint32_t decoding_count; /* ready, or in a step for one token */
    uint64_t cached_tokens;  /* that the prefix cache has supplied so far */
} gl_lane;

/* `state_slots` may be 0. */
void gl_lane_init(gl_lane *lane, uint32_t pages, uint32_t state_slots);
void gl_lane_free(gl_lane *lane);

/* Returns whether there is a state slot for a waiting sequence, and pages for all the tokens that
 * it has. *reused is how many of those the prefix cache would supply. */
bool gl_lane_has_room(const gl_lane *lane, const gl_sequence *sequence, uint32_t *reused);
/* Gives a sequence its pages and its slot, starting from what the prefix cache has. There must be
 * room. */
void gl_lane_admit(gl_lane *lane, gl_sequence *sequence);
/* Takes a sequence out of its lane, and releases its pages and its slot. */
void gl_lane_evict(gl_sequence *sequence);

/* ---- These take a running sequence. */
/* Keeps it out of steps, once all its tokens are scheduled and it awaits their result. */
void gl_lane_suspend(gl_sequence *sequence);
/* Queues it for a decode step, once it has its next token. */
void gl_lane_make_ready(gl_sequence *sequence);
/* Takes pages until it has enough for its goal. Returns false if they ran out. */
bool gl_lane_grow(gl_sequence *sequence);
/* Skips the next positions, as far as the prefix cache has them. Returns false if the sequence
 * should sit out this step, which takes a snapshot that it can start from. */
bool gl_lane_reuse(gl_sequence *sequence);
/* Gives the prefix cache the pages that its newest span fills, and adds snapshots to the span. */
void gl_lane_publish(gl_sequence *sequence, gl_span_message *span);

#endif
