/* waiting.h: the queue of sequences that wait for a lane.
 *
 * Admission goes in rounds, and a call has one request in each: a request with n of its own call
 * ahead of it is due n rounds after the next. So calls take turns, without the scheduler knowing
 * which request belongs to which. */
#ifndef GL_COORDINATOR_SCHEDULER_WAITING_H
#define GL_COORDINATOR_SCHEDULER_WAITING_H
#include "coordinator/scheduler/lane.h"

typedef struct {
    struct gl_sequence_queue queue; /* ordered by round, then by number */
    uint32_t count;
    uint64_t tokens;         /* in all their prompts */
    gl_sequence *last_added; /* NULL unless it still waits */
    uint64_t round;          /* the latest that admission has reached */
    uint32_t displacers;     /* how many have may_displace set */
} gl_waiting;

/* Queues a new sequence. */
void gl_waiting_add(gl_waiting *waiting, gl_sequence *sequence);
/* Evicts a running sequence from its lane, and queues it in the place that it had before. */
void gl_waiting_requeue(gl_waiting *waiting, gl_sequence *sequence);
/* Takes a sequence out of the queue, or out of its lane if it is running. */
void gl_waiting_remove(gl_waiting *waiting, gl_sequence *sequence);
/* Ends a sequence's right to displace bulk calls, so that it is admitted only in its turn. */
void gl_waiting_clear_displacer(gl_waiting *waiting, gl_sequence *sequence);

#endif
