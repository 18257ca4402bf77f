#include "coordinator/scheduler/scheduler.h"

#include <assert.h>
#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "coordinator/scheduler/admission.h"
#include "coordinator/scheduler/clip_steps.h"
#include "coordinator/scheduler/token_steps.h"

/* Creates all that depends on the grid, which is made anew after a recovery. */
static void open_lanes(gl_scheduler *scheduler) {
    const gl_scheduler_config *config = &scheduler->config;
    scheduler->step.n_lanes = config->lanes;
    scheduler->step.lanes = gl_alloc(config->lanes, sizeof *scheduler->step.lanes);
    scheduler->lanes = gl_alloc(config->lanes, sizeof *scheduler->lanes);
    scheduler->row_costs = (gl_row_costs){config->drafts.weights, .lanes = config->lanes};
    scheduler->timed_steps = gl_alloc(gl_scheduler_depth(config), sizeof *scheduler->timed_steps);
    scheduler->mask_queries =
        gl_alloc((size_t)config->lanes * config->max_sequences, sizeof *scheduler->mask_queries);
    scheduler->owes_masks = false;
    for (uint32_t i = 0; i < config->lanes; i++) {
        gl_lane_state *state = &scheduler->lanes[i];
        gl_lane_init(&state->lane,
                     gl_cache_create(config->pages, config->state_slots, config->prefix_cache));
        gl_in_flight_init(&state->steps, gl_scheduler_depth(config), config->max_sequences);
        scheduler->step.lanes[i] = &state->steps.message;
    }
}

static void close_lanes(gl_scheduler *scheduler) {
    for (uint32_t i = 0; i < scheduler->config.lanes; i++) {
        gl_in_flight_free(&scheduler->lanes[i].steps);
        gl_lane_free(&scheduler->lanes[i].lane);
    }
    free(scheduler->lanes);
    free(scheduler->timed_steps);
    free(scheduler->mask_queries);
    free(scheduler->step.lanes);
}

gl_scheduler *gl_scheduler_create(const gl_scheduler_config *config) {
    gl_scheduler *scheduler = gl_alloc(1, sizeof *scheduler);
    scheduler->config = *config;
    scheduler->next_deadline = INFINITY;
    TAILQ_INIT(&scheduler->waiting.queue);
    scheduler->step = (gl_step_message)GRAMLINE__CONTROL__STEP__INIT;
    open_lanes(scheduler);
    return scheduler;
}

void gl_scheduler_destroy(gl_scheduler *scheduler) {
    gl_engine_status status = gl_scheduler_status(scheduler);
    assert(status.waiting + status.running == 0 && status.used_pages + status.used_states == 0);
    close_lanes(scheduler);
    free(scheduler->ahead);
    free(scheduler->step.ahead);
    free(scheduler);
}

gl_engine_status gl_scheduler_status(const gl_scheduler *scheduler) {
    gl_engine_status status = scheduler->status;
    status.waiting = scheduler->waiting.count;
    for (uint32_t i = 0; i < scheduler->config.lanes; i++) {
        const gl_lane *lane = &scheduler->lanes[i].lane;
        gl_page_counts counts = gl_kv_pages_count(lane->cache.pages);
        status.running += lane->running_count;
        status.cached_tokens += lane->cached_tokens;
        status.total_pages += scheduler->config.pages;
        status.used_pages += counts.used;
        status.cached_pages += counts.cached;
        status.free_pages += counts.free;
        counts = gl_state_slots_count(lane->cache.states);
        status.total_states += scheduler->config.state_slots;
        status.used_states += counts.used;
        status.cached_states += counts.cached;
        status.free_states += counts.free;
    }
    return status;
}

void gl_scheduler_visit(const gl_scheduler *scheduler, size_t running, size_t waiting,
                        void (*visit)(void *context, const gl_sequence *sequence, int32_t lane),
                        void *context) {
    for (uint32_t i = 0; i < scheduler->config.lanes; i++)
        for (const gl_sequence *sequence = TAILQ_FIRST(&scheduler->lanes[i].lane.running);
             sequence && running > 0; sequence = TAILQ_NEXT(sequence, queue), running--)
            visit(context, sequence, (int32_t)i);
    for (const gl_sequence *sequence = TAILQ_FIRST(&scheduler->waiting.queue);
         sequence && waiting > 0; sequence = TAILQ_NEXT(sequence, queue), waiting--)
        visit(context, sequence, -1);
}

/* ---- Arriving and leaving. */

void gl_scheduler_submit(gl_scheduler *scheduler, const gl_submission *submission) {
    gl_sequence *sequence = (scheduler->config.speech_model ? gl_receive_clip : gl_receive_prompt)(
        scheduler, submission);
    if (!sequence)
        return;
    if (submission->deadline != 0)
        scheduler->next_deadline = fmin(scheduler->next_deadline, submission->deadline);
    gl_waiting_add(&scheduler->waiting, sequence);
}

typedef bool sequence_test(const gl_sequence *sequence, void *context);

/* Ends with `error` the requests that pass `test`, or all of them if it is NULL. */
static void fail_where(gl_scheduler *scheduler, sequence_test *test, void *context,
                       const gl_error *error) {
    for (uint32_t i = 0; i <= scheduler->config.lanes; i++) {
        gl_sequence *next = i < scheduler->config.lanes
                                ? TAILQ_FIRST(&scheduler->lanes[i].lane.running)
                                : TAILQ_FIRST(&scheduler->waiting.queue);
        while (next) {
            gl_sequence *sequence = next;
            next = TAILQ_NEXT(sequence, queue);
            if (test && !test(sequence, context))
                continue;
            gl_waiting_remove(&scheduler->waiting, sequence);
            gl_sequence_end(sequence, GL_FINISH_ERROR, error);
            if (sequence->spans_in_flight == 0)
                gl_sequence_destroy(sequence);
        }
    }
}

void gl_scheduler_fail_all(gl_scheduler *scheduler, const gl_error *error) {
    fail_where(scheduler, NULL, NULL, error);
}

typedef struct {
    const uint64_t *numbers;
    size_t count;
} number_set;

static int compare_numbers(const void *a, const void *b) {
    uint64_t left = *(const uint64_t *)a, right = *(const uint64_t *)b;
    return (left > right) - (left < right);
}

static bool is_among(const gl_sequence *sequence, void *context) {
    const number_set *set = context;
    return bsearch(&sequence->submitted.number, set->numbers, set->count, sizeof *set->numbers,
                   compare_numbers) != NULL;
}

void gl_scheduler_cancel(gl_scheduler *scheduler, uint64_t *numbers, size_t count) {
    static const gl_error cancelled = {GL_CANCELLED, "the request was cancelled"};
    if (count == 0)
        return;
    qsort(numbers, count, sizeof *numbers, compare_numbers);
    fail_where(scheduler, is_among, &(number_set){numbers, count}, &cancelled);
}

typedef struct {
    double now, next;
} deadline_search;

static bool is_overdue(const gl_sequence *sequence, void *context) {
    deadline_search *search = context;
    double deadline = sequence->submitted.deadline;
    if (deadline > search->now)
        search->next = fmin(search->next, deadline);
    return deadline != 0 && deadline <= search->now;
}

double gl_scheduler_expire(gl_scheduler *scheduler, double now) {
    static const gl_error overdue = {GL_DEADLINE_EXCEEDED, "the request's deadline passed"};
    scheduler->now = now;
    if (now >= scheduler->next_deadline) {
        deadline_search search = {now, INFINITY};
        fail_where(scheduler, is_overdue, &search, &overdue);
        scheduler->next_deadline = search.next;
    }
    return scheduler->next_deadline;
}

/* ---- Steps. */

gl_step_message *gl_scheduler_plan(gl_scheduler *scheduler) {
    return scheduler->config.speech_model ? gl_plan_clips(scheduler) : gl_plan_tokens(scheduler);
}

size_t gl_scheduler_due_masks(gl_scheduler *scheduler, const gl_mask_query **queries) {
    if (!scheduler->owes_masks ||
        (scheduler->step_follows && gl_count_steps_in_flight(scheduler) > 1))
        return 0;
    scheduler->owes_masks = false;
    size_t count = 0;
    for (uint32_t lane = 0; lane < scheduler->config.lanes; lane++) {
        const gl_in_flight *steps = &scheduler->lanes[lane].steps;
        const gl_lane_step *step = &steps->ring[scheduler->step.id % steps->depth];
        for (const gl_span_request *span = step->span_requests;
             span < step->span_requests + step->count; span++)
            if (span->samples && span->sequence->submitted.request.matcher)
                scheduler->mask_queries[count++] = gl_span_mask_query(span, lane);
    }
    *queries = scheduler->mask_queries;
    return count;
}

gl_status gl_scheduler_complete(gl_scheduler *scheduler, uint32_t lane,
                                const gl_step_result *result, gl_error *err) {
    return scheduler->config.speech_model ? gl_complete_clips(scheduler, lane, result, err)
                                          : gl_complete_tokens(scheduler, lane, result, err);
}

uint32_t gl_scheduler_steps_in_flight(const gl_scheduler *scheduler) {
    return gl_count_steps_in_flight(scheduler);
}

/* ---- Recovery.
 *
 * When the workers fail, the failure counts against each sequence that was in a step. A request
 * that kills workers does so at one place, so its failures add up only while the tokens in flight
 * have some in common each time, and the count is cleared once it gets past them. admission.c runs
 * a sequence with repeated failures alone, so that its neighbours are not blamed with it. */

/* Counts a failure at the positions [first, end). If those do not overlap the earlier failures',
 * the count starts again. */
static void add_failure(gl_sequence *sequence, uint32_t first, uint32_t end) {
    bool again = sequence->failures && first < sequence->failed_end && sequence->failed_first < end;
    sequence->failed_first = again ? GL_MAX(first, sequence->failed_first) : first;
    sequence->failed_end = again ? GL_MIN(end, sequence->failed_end) : end;
    sequence->failures = again ? sequence->failures + 1 : 1;
}

/* Call this before the step is dropped. A sequence may have spans in several steps, and its last
 * one counts the failure for them all. */
static void count_failures(const gl_lane_step *step, bool from_outside) {
    for (uint32_t i = 0; i < step->count; i++) {
        const gl_span_request *span_request = &step->span_requests[i];
        gl_sequence *sequence = span_request->sequence;
        sequence->lost_tokens += span_request->end - span_request->first;
        if (span_request->scored) /* their scores are lost, and must be asked for again */
            sequence->reached = GL_MIN(sequence->reached, span_request->first);
        if (sequence->spans_in_flight == 1) {
            add_failure(sequence, span_request->end - sequence->lost_tokens, span_request->end);
            sequence->lost_tokens = 0;
            if (from_outside) /* it ends the run of failures that the request may have caused */
                sequence->failures = 0;
        }
    }
}

static bool keeps_failing(const gl_sequence *sequence, void *found) {
    bool fatal = sequence->failures >= GL_FATAL_FAILURES;
    *(bool *)found |= fatal;
    return fatal;
}

bool gl_scheduler_abandon_steps(gl_scheduler *scheduler, const gl_error *cause, bool from_outside) {
    for (uint32_t i = 0; i < scheduler->config.lanes; i++) {
        gl_lane_state *state = &scheduler->lanes[i];
        while (!TAILQ_EMPTY(&state->lane.running))
            gl_waiting_requeue(&scheduler->waiting,
                               TAILQ_LAST(&state->lane.running, gl_sequence_queue));
        while (state->steps.completed < state->steps.planned) {
            count_failures(gl_in_flight_oldest(&state->steps), from_outside);
            gl_in_flight_drop_oldest(&state->steps);
        }
    }
    scheduler->has_suspects = true;
    gl_error error;
    gl_fail(&error, GL_INTERNAL, "the workers kept failing while they ran this request: %s",
            cause->message);
    bool found = false;
    fail_where(scheduler, keeps_failing, &found, &error);
    return found;
}

static bool outgrows_lane(const gl_sequence *sequence, void *scheduler) {
    return !gl_fits_a_lane(scheduler, sequence);
}

void gl_scheduler_regrid(gl_scheduler *scheduler, const gl_scheduler_config *config) {
    scheduler->status.cached_tokens = gl_scheduler_status(scheduler).cached_tokens;
    close_lanes(scheduler);
    scheduler->config = *config;
    scheduler->planned = 0;
    scheduler->pace = 0;
    open_lanes(scheduler);
    fail_where(scheduler, outgrows_lane, scheduler, &gl_outgrown_error);
}
