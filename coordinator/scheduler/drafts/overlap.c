#include "coordinator/scheduler/drafts/overlap.h"

#include "coordinator/scheduler/admission.h"
#include "coordinator/scheduler/drafts/draft_steps.h"

/* Returns whether the sequence will need another span after this one. If a stop ends it after all,
 * that span is wasted, and its result is dropped. */
static bool goes_on(const gl_span_request *before) {
    const gl_sequence *sequence = before->sequence;
    return before->samples && !sequence->ended && sequence->lane &&
           sequence->length + 1 < sequence->hold.longest;
}

/* The follower must be right whatever the span before it yields, so it is judged by the most. */
static bool can_follow(gl_scheduler *scheduler, const gl_span_request *before) {
    gl_sequence *sequence = before->sequence;
    gl_cache *cache = &sequence->lane->cache;
    uint32_t after = gl_sequence_reach(before), end = after + 1 + before->next_drafts;
    return gl_sequence_is_steady(sequence, before->samples + 1 + before->next_drafts) &&
           !gl_cache_commit_reads_state(cache, &sequence->hold, after) &&
           !gl_expects_lookup(scheduler, sequence) &&
           gl_cache_reserve(cache, &sequence->hold, end) == end;
}

static bool lane_can_follow(gl_scheduler *scheduler, gl_lane_state *state, uint32_t *spans) {
    const gl_scheduler_config *config = &scheduler->config;
    if (!TAILQ_EMPTY(&state->lane.prefilling) || state->lane.ready_count > 0)
        return false;
    const gl_lane_step *step = gl_in_flight_oldest(&state->steps);
    uint64_t rows = 0, masked = 0, seen = 0;
    for (const gl_span_request *before = step->span_requests;
         before < step->span_requests + step->count; before++) {
        if (!goes_on(before))
            continue;
        if (!can_follow(scheduler, before))
            return false;
        const gl_sequence *sequence = before->sequence;
        rows += 1 + before->next_drafts;
        masked += sequence->submitted.request.matcher ? 1 + before->next_drafts : 0;
        seen +=
            sequence->bias_count + (sequence->seen ? sequence->seen_count + before->samples : 0);
        ++*spans;
    }
    return rows <= config->max_batch_tokens && masked <= GL_MAX_LOGIT_ROWS &&
           (!config->max_seen_tokens || seen <= config->max_seen_tokens);
}

bool gl_plan_followers(gl_scheduler *scheduler) {
    gl_lane_state *lanes = scheduler->lanes, *end = lanes + scheduler->config.lanes;
    /* Pages are taken back only between steps: the workers would still keep the drafts in them. */
    for (gl_lane_state *state = lanes; state < end; state++)
        if (state->short_of_pages)
            return false;
    gl_admit_sequences(scheduler);
    uint32_t spans = 0;
    for (gl_lane_state *state = lanes; state < end; state++)
        if (!lane_can_follow(scheduler, state, &spans))
            return false;
    for (gl_lane_state *state = lanes; state < end; state++) {
        const gl_lane_step *step = gl_in_flight_oldest(&state->steps);
        gl_in_flight_begin(&state->steps);
        for (uint32_t i = 0; i < step->count; i++)
            if (goes_on(&step->span_requests[i]))
                gl_in_flight_add_follower(&state->steps, i, scheduler->config.history);
    }
    return spans > 0;
}
