/* recovery.c: carrying requests over to new workers, and finding one that kills them.
 *
 * A failure is a strike against each sequence that was in a step. One that kills workers does so at
 * one place, so strikes add up only while the tokens in flight have some in common each time. They
 * are forgiven once it gets past those. A suspect runs alone until it is forgiven or fails. */
#include "base/memory.h"
#include "coordinator/scheduler/internal.h"
#include "kernels/ops.h"

enum { SUSPECT_STRIKES = 2 };

static void add_strike(gl_sequence *sequence, uint32_t first, uint32_t end) {
    bool again = sequence->strikes && first < sequence->struck_end && sequence->struck_first < end;
    sequence->struck_first = again ? GL_MAX(first, sequence->struck_first) : first;
    sequence->struck_end = again ? GL_MIN(end, sequence->struck_end) : end;
    sequence->strikes = again ? sequence->strikes + 1 : 1;
}

/* Call it before the step is dropped. A sequence's last span in flight brings its strike. */
static void strike(const gl_lane_step *step) {
    for (uint32_t i = 0; i < step->count; i++) {
        const gl_span_request *asked = &step->questions[i];
        gl_sequence *sequence = asked->sequence;
        sequence->lost_tokens += asked->end - asked->first;
        if (asked->targets) /* their scores are lost, and must be asked for again */
            sequence->reached = GL_MIN(sequence->reached, asked->first);
        if (sequence->spans_in_flight == 1) {
            add_strike(sequence, asked->end - sequence->lost_tokens, asked->end);
            sequence->lost_tokens = 0;
        }
    }
}

static bool is_guilty(const gl_sequence *sequence, void *found) {
    bool guilty = sequence->strikes >= GL_FATAL_FAILURES;
    *(bool *)found |= guilty;
    return guilty;
}

bool gl_scheduler_abandon_steps(gl_scheduler *scheduler, const gl_error *cause) {
    for (uint32_t i = 0; i < scheduler->config.lanes; i++) {
        gl_lane_state *state = &scheduler->lanes[i];
        while (!TAILQ_EMPTY(&state->lane.running))
            gl_scheduler_requeue(scheduler, TAILQ_LAST(&state->lane.running, gl_sequence_queue));
        while (state->steps.answered < state->steps.planned) {
            strike(gl_in_flight_oldest(&state->steps));
            gl_in_flight_drop_oldest(&state->steps);
        }
    }
    scheduler->has_suspects = true;
    gl_error verdict;
    gl_fail(&verdict, GL_INTERNAL, "the workers kept failing while they ran this request: %s",
            cause->message);
    bool found = false;
    gl_scheduler_fail_where(scheduler, is_guilty, &found, &verdict);
    return found;
}

static bool outgrows_lane(const gl_sequence *sequence, void *scheduler) {
    return !gl_scheduler_fits(scheduler, sequence);
}

void gl_scheduler_regrid(gl_scheduler *scheduler, const gl_scheduler_config *config) {
    scheduler->status.cached_tokens = gl_scheduler_status(scheduler).cached_tokens;
    gl_scheduler_close_lanes(scheduler);
    scheduler->config = *config;
    scheduler->planned = 0;
    scheduler->pace = 0;
    gl_scheduler_open_lanes(scheduler);
    gl_scheduler_fail_where(scheduler, outgrows_lane, scheduler, &gl_outgrown_error);
}

const gl_error gl_outgrown_error = {
    GL_FAILED_PRECONDITION, "the request does not fit the KV cache of the workers that are left"};

bool gl_scheduler_fits(const gl_scheduler *scheduler, const gl_sequence *sequence) {
    const gl_request *request = &sequence->submitted.request;
    if (scheduler->config.speech_model)
        return gl_clip_check_room(sequence, &scheduler->config, &(gl_error){0}) == GL_OK;
    return GL_CEIL_DIV(request->prompt_length + request->max_tokens, GL_PAGE_TOKENS) <=
           scheduler->config.pages;
}

/* The one with the fewest strikes, so that a run of unrelated failures does not fall on one. */
static gl_sequence *next_suspect(const gl_scheduler *scheduler) {
    gl_sequence *next = NULL;
    for (gl_sequence *each = TAILQ_FIRST(&scheduler->waiting); each; each = TAILQ_NEXT(each, queue))
        if (each->strikes >= SUSPECT_STRIKES && (!next || each->strikes < next->strikes))
            next = each;
    return next;
}

bool gl_scheduler_try_suspects(gl_scheduler *scheduler) {
    gl_lane *lane = &scheduler->lanes[0].lane;
    gl_sequence *on_trial = TAILQ_FIRST(&lane->running);
    if (on_trial && on_trial->strikes >= SUSPECT_STRIKES)
        return true;
    gl_sequence *next = next_suspect(scheduler);
    scheduler->has_suspects = next != NULL;
    if (!next)
        return false;
    if (on_trial)
        gl_scheduler_requeue(scheduler, on_trial);
    if (gl_scheduler_steps_in_flight(scheduler) == 0) {
        gl_scheduler_dequeue(scheduler, next);
        gl_lane_admit(lane, next);
    }
    return true;
}
