#include "coordinator/scheduler/waiting.h"

#include <stdlib.h>

static bool goes_before(const gl_sequence *a, const gl_sequence *b) {
    return a->round != b->round ? a->round < b->round : a->submitted.number < b->submitted.number;
}

static gl_sequence *nearer(gl_sequence *a, gl_sequence *b, uint64_t round) {
    return a && llabs((int64_t)(a->round - round)) <= llabs((int64_t)(b->round - round)) ? a : b;
}

/* A request nearly always belongs at an end of the queue or beside the last one added, so the
 * search starts from the nearest of those three. */
static void insert(gl_waiting *waiting, gl_sequence *sequence) {
    struct gl_sequence_queue *sequences = &waiting->queue;
    gl_sequence *at = TAILQ_LAST(sequences, gl_sequence_queue);
    if (at && goes_before(sequence, at)) {
        at = nearer(TAILQ_FIRST(sequences), at, sequence->round);
        at = nearer(waiting->last_added, at, sequence->round);
        while (goes_before(at, sequence))
            at = TAILQ_NEXT(at, queue);
        while (at && goes_before(sequence, at))
            at = TAILQ_PREV(at, gl_sequence_queue, queue);
    }
    if (at)
        TAILQ_INSERT_AFTER(sequences, at, sequence, queue);
    else
        TAILQ_INSERT_HEAD(sequences, sequence, queue);
    waiting->last_added = sequence;
    waiting->count++;
    waiting->tokens += sequence->submitted.request.prompt_length;
}

void gl_waiting_add(gl_waiting *waiting, gl_sequence *sequence) {
    gl_request_share share = sequence->submitted.request.share;
    sequence->round = waiting->round + 1 + share.ahead;
    sequence->may_displace = !share.bulk;
    waiting->displacers += sequence->may_displace;
    insert(waiting, sequence);
}

void gl_waiting_requeue(gl_waiting *waiting, gl_sequence *sequence) {
    gl_lane_evict(sequence);
    insert(waiting, sequence);
}

void gl_waiting_clear_displacer(gl_waiting *waiting, gl_sequence *sequence) {
    waiting->displacers -= sequence->may_displace;
    sequence->may_displace = false;
}

void gl_waiting_remove(gl_waiting *waiting, gl_sequence *sequence) {
    if (sequence->lane) {
        gl_lane_evict(sequence);
        return;
    }
    if (waiting->last_added == sequence)
        waiting->last_added = NULL;
    TAILQ_REMOVE(&waiting->queue, sequence, queue);
    gl_waiting_clear_displacer(waiting, sequence);
    waiting->count--;
    waiting->tokens -= sequence->submitted.request.prompt_length;
}
