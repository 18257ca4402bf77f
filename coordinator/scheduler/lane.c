#include "coordinator/scheduler/lane.h"

#include <assert.h>

#include "base/memory.h"

void gl_lane_init(gl_lane *lane, gl_cache cache) {
    *lane = (gl_lane){.cache = cache};
    TAILQ_INIT(&lane->running);
    TAILQ_INIT(&lane->prefilling);
    TAILQ_INIT(&lane->ready);
}

void gl_lane_free(gl_lane *lane) {
    gl_cache_free(&lane->cache);
}

/* Counts the first `cached` positions as computed. */
static void skip_cached(gl_sequence *sequence, uint32_t cached) {
    sequence->scheduled = GL_MAX(sequence->scheduled, cached);
    if (sequence->scheduled > sequence->reached) {
        sequence->cached_tokens += sequence->scheduled - sequence->reached;
        sequence->lane->cached_tokens += sequence->scheduled - sequence->reached;
        sequence->reached = sequence->scheduled;
    }
}

bool gl_lane_has_room(const gl_lane *lane, const gl_sequence *sequence, uint32_t *reused) {
    return gl_cache_has_room(&lane->cache, &sequence->hold, gl_sequence_goal(sequence),
                             gl_sequence_reusable(sequence), reused);
}

void gl_lane_admit(gl_lane *lane, gl_sequence *sequence) {
    sequence->lane = lane;
    TAILQ_INSERT_TAIL(&lane->running, sequence, queue);
    lane->running_count++;
    sequence->run_queue = &lane->prefilling;
    TAILQ_INSERT_TAIL(sequence->run_queue, sequence, run_link);
    if (sequence->submitted.request.clip.mel_frames > 0) /* a clip has no cache */
        return;
    uint32_t cached;
    gl_cache_admit(&lane->cache, &sequence->hold, gl_sequence_reusable(sequence), &cached);
    skip_cached(sequence, cached);
    bool grown = gl_lane_grow(sequence);
    assert(grown);
}

void gl_lane_evict(gl_sequence *sequence) {
    gl_lane *lane = sequence->lane;
    gl_lane_suspend(sequence);
    lane->decoding_count -= sequence->decoding;
    sequence->decoding = false;
    gl_cache_release(&lane->cache, &sequence->hold);
    sequence->scheduled = sequence->read_ahead_end = 0;
    sequence->lane = NULL;
    TAILQ_REMOVE(&lane->running, sequence, queue);
    lane->running_count--;
}

void gl_lane_suspend(gl_sequence *sequence) {
    if (!sequence->run_queue)
        return;
    TAILQ_REMOVE(sequence->run_queue, sequence, run_link);
    sequence->lane->ready_count -= sequence->decoding;
    sequence->run_queue = NULL;
}

void gl_lane_make_ready(gl_sequence *sequence) {
    gl_lane *lane = sequence->lane;
    sequence->run_queue = &lane->ready;
    TAILQ_INSERT_TAIL(sequence->run_queue, sequence, run_link);
    lane->ready_count++;
    lane->decoding_count += !sequence->decoding;
    sequence->decoding = true;
}

bool gl_lane_grow(gl_sequence *sequence) {
    uint32_t goal = gl_sequence_goal(sequence);
    return gl_cache_reserve(&sequence->lane->cache, &sequence->hold, goal) == goal;
}

bool gl_lane_reuse(gl_sequence *sequence) {
    uint32_t cached;
    if (!gl_cache_reuse(&sequence->lane->cache, &sequence->hold, gl_sequence_reusable(sequence),
                        &cached))
        return false;
    skip_cached(sequence, cached);
    return true;
}

void gl_lane_commit(gl_sequence *sequence, gl_span_message *span) {
    gl_cache_commit(&sequence->lane->cache, &sequence->hold, sequence->scheduled, sequence->length,
                    span);
}

void gl_lane_rewind(gl_sequence *sequence) {
    gl_cache_rewind(&sequence->lane->cache, &sequence->hold, gl_sequence_goal(sequence));
}
