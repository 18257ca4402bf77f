/* lane.h: the sequences that run in one lane, and how far the lane's cache has each of them. */
#ifndef GL_COORDINATOR_SCHEDULER_LANE_H
#define GL_COORDINATOR_SCHEDULER_LANE_H
#include "coordinator/scheduler/sequence.h"

TAILQ_HEAD(gl_sequence_queue, gl_sequence);

typedef struct gl_lane {
    gl_cache cache;
    struct gl_sequence_queue running;
    /* The running sequences that can join a step, in the order that they will: `prefilling` for a
     * chunk of the prompt, and `ready` for a decode span. */
    struct gl_sequence_queue prefilling, ready;
    uint32_t running_count, ready_count;
    uint32_t decoding_count; /* ready, or in a step with a decode span */
    uint64_t cached_tokens;  /* that the prefix cache has supplied so far */
} gl_lane;

/* Takes over the cache. */
void gl_lane_init(gl_lane *lane, gl_cache cache);
void gl_lane_free(gl_lane *lane);

/* Returns whether the cache has room for all the tokens of a waiting sequence. *reused is how many
 * of those the prefix cache would supply. */
bool gl_lane_has_room(const gl_lane *lane, const gl_sequence *sequence, uint32_t *reused);
/* Gives a sequence its part of the cache, starting from what the prefix cache has. There must be
 * room. */
void gl_lane_admit(gl_lane *lane, gl_sequence *sequence);
/* Takes a sequence out of its lane, and releases its part of the cache. */
void gl_lane_evict(gl_sequence *sequence);

/* ---- These take a running sequence. */
/* Keeps it out of steps, once all its tokens are scheduled and it awaits their result. */
void gl_lane_suspend(gl_sequence *sequence);
/* Queues it for a decode step, once it has its next token. */
void gl_lane_make_ready(gl_sequence *sequence);
/* Reserves enough for its goal. Returns false if the pages ran out. */
bool gl_lane_grow(gl_sequence *sequence);
/* Skips the next positions, as far as the prefix cache has them. Returns false if the sequence
 * should sit out this step, which takes a snapshot that it can start from. */
bool gl_lane_reuse(gl_sequence *sequence);
/* Commits its scheduled positions. `span` is as for gl_cache_commit. */
void gl_lane_commit(gl_sequence *sequence, gl_span_message *span);
/* Gives back what it has reserved for drafts. Those in flight that lose their page are not kept. */
void gl_lane_rewind(gl_sequence *sequence);

#endif
