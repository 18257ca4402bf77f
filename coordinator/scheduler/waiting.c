/* waiting.c: the order in which requests wait. Admission goes in rounds, and a call has one request
 * in each: a request with n of its own ahead of it is due n rounds after the next. So calls take
 * turns, without the scheduler knowing which request belongs to which. */
#include <stdlib.h>

#include "coordinator/scheduler/internal.h"

static bool goes_before(const gl_sequence *a, const gl_sequence *b) {
    return a->round != b->round ? a->round < b->round : a->submitted.number < b->submitted.number;
}

static gl_sequence *nearer(gl_sequence *a, gl_sequence *b, uint64_t round) {
    return a && llabs((int64_t)(a->round - round)) <= llabs((int64_t)(b->round - round)) ? a : b;
}

/* A request nearly always belongs at an end of the queue, or beside the one that came before. */
static void insert(gl_scheduler *scheduler, gl_sequence *sequence) {
    struct gl_sequence_queue *waiting = &scheduler->waiting;
    gl_sequence *at = TAILQ_LAST(waiting, gl_sequence_queue);
    if (at && goes_before(sequence, at)) {
        at = nearer(TAILQ_FIRST(waiting), at, sequence->round);
        at = nearer(scheduler->last_enqueued, at, sequence->round);
        while (goes_before(at, sequence))
            at = TAILQ_NEXT(at, queue);
        while (at && goes_before(sequence, at))
            at = TAILQ_PREV(at, gl_sequence_queue, queue);
    }
    if (at)
        TAILQ_INSERT_AFTER(waiting, at, sequence, queue);
    else
        TAILQ_INSERT_HEAD(waiting, sequence, queue);
    scheduler->last_enqueued = sequence;
    scheduler->status.waiting++;
    scheduler->waiting_tokens += sequence->submitted.request.prompt_length;
}

void gl_scheduler_enqueue(gl_scheduler *scheduler, gl_sequence *sequence) {
    gl_request_share share = sequence->submitted.request.share;
    sequence->round = scheduler->round + 1 + share.ahead;
    sequence->may_displace = !share.bulk;
    scheduler->displacers += sequence->may_displace;
    insert(scheduler, sequence);
}

void gl_scheduler_requeue(gl_scheduler *scheduler, gl_sequence *sequence) {
    gl_lane_evict(sequence);
    insert(scheduler, sequence);
}

void gl_scheduler_end_privilege(gl_scheduler *scheduler, gl_sequence *sequence) {
    scheduler->displacers -= sequence->may_displace;
    sequence->may_displace = false;
}

void gl_scheduler_dequeue(gl_scheduler *scheduler, gl_sequence *sequence) {
    if (sequence->lane) {
        gl_lane_evict(sequence);
        return;
    }
    if (scheduler->last_enqueued == sequence)
        scheduler->last_enqueued = NULL;
    TAILQ_REMOVE(&scheduler->waiting, sequence, queue);
    gl_scheduler_end_privilege(scheduler, sequence);
    scheduler->status.waiting--;
    scheduler->waiting_tokens -= sequence->submitted.request.prompt_length;
}
