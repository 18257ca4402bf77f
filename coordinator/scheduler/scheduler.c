#include <assert.h>
#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "coordinator/scheduler/internal.h"

void gl_scheduler_open_lanes(gl_scheduler *scheduler) {
    const gl_scheduler_config *config = &scheduler->config;
    scheduler->step.n_lanes = config->lanes;
    scheduler->step.lanes = gl_alloc(config->lanes, sizeof *scheduler->step.lanes);
    scheduler->lanes = gl_alloc(config->lanes, sizeof *scheduler->lanes);
    for (uint32_t i = 0; i < config->lanes; i++) {
        gl_lane_state *state = &scheduler->lanes[i];
        gl_lane_init(&state->lane, config->pages, config->state_slots);
        gl_in_flight_init(&state->steps, gl_scheduler_depth(config), config->max_sequences);
        scheduler->step.lanes[i] = &state->steps.message;
    }
}

void gl_scheduler_close_lanes(gl_scheduler *scheduler) {
    for (uint32_t i = 0; i < scheduler->config.lanes; i++) {
        gl_in_flight_free(&scheduler->lanes[i].steps);
        gl_lane_free(&scheduler->lanes[i].lane);
    }
    free(scheduler->lanes);
    free(scheduler->step.lanes);
}

gl_scheduler *gl_scheduler_create(const gl_scheduler_config *config) {
    gl_scheduler *scheduler = gl_alloc(1, sizeof *scheduler);
    scheduler->config = *config;
    scheduler->next_deadline = INFINITY;
    TAILQ_INIT(&scheduler->waiting);
    scheduler->step = (gl_step_message)GRAMLINE__CONTROL__STEP__INIT;
    gl_scheduler_open_lanes(scheduler);
    return scheduler;
}

void gl_scheduler_destroy(gl_scheduler *scheduler) {
    gl_engine_status status = gl_scheduler_status(scheduler);
    assert(status.waiting + status.running == 0 && status.used_pages + status.used_states == 0);
    gl_scheduler_close_lanes(scheduler);
    free(scheduler->ahead);
    free(scheduler->step.ahead);
    free(scheduler);
}

gl_engine_status gl_scheduler_status(const gl_scheduler *scheduler) {
    gl_engine_status status = scheduler->status;
    for (uint32_t i = 0; i < scheduler->config.lanes; i++) {
        const gl_lane *lane = &scheduler->lanes[i].lane;
        gl_page_counts counts = gl_kv_pages_count(lane->pages);
        status.running += lane->running_count;
        status.cached_tokens += lane->cached_tokens;
        status.total_pages += scheduler->config.pages;
        status.used_pages += counts.used;
        status.cached_pages += counts.cached;
        status.free_pages += counts.free;
        counts = lane->states ? gl_state_slots_count(lane->states) : (gl_page_counts){0};
        status.total_states += scheduler->config.state_slots;
        status.used_states += counts.used;
        status.cached_states += counts.cached;
        status.free_states += counts.free;
    }
    return status;
}

uint32_t gl_scheduler_steps_in_flight(const gl_scheduler *scheduler) {
    uint32_t steps = 0;
    for (uint32_t i = 0; i < scheduler->config.lanes; i++) {
        const gl_in_flight *lane = &scheduler->lanes[i].steps;
        uint32_t open = (uint32_t)(lane->planned - lane->answered);
        steps = scheduler->config.speech_model ? steps + open : GL_MAX(steps, open);
    }
    return steps;
}

/* ---- Arriving and leaving. */

/* Returns the sequence if it is to wait. */
static gl_sequence *receive_prompt(gl_scheduler *scheduler, const gl_submission *submission) {
    gl_sequence *sequence = gl_sequence_create(submission, scheduler->config.tokenizer);
    scheduler->status.prompt_tokens += sequence->length;
    bool fits = gl_scheduler_fits(scheduler, sequence);
    if (!fits || gl_sequence_goal(sequence) == 0) {
        gl_sequence_end(sequence, fits ? GL_FINISH_LENGTH : GL_FINISH_ERROR,
                        fits ? NULL : &gl_outgrown_error);
        gl_sequence_destroy(sequence);
        return NULL;
    }
    return sequence;
}

void gl_scheduler_submit(gl_scheduler *scheduler, const gl_submission *submission) {
    gl_sequence *sequence =
        (scheduler->config.speech_model ? gl_receive_clip : receive_prompt)(scheduler, submission);
    if (!sequence)
        return;
    if (submission->deadline != 0)
        scheduler->next_deadline = fmin(scheduler->next_deadline, submission->deadline);
    gl_scheduler_enqueue(scheduler, sequence);
}

void gl_scheduler_fail_where(gl_scheduler *scheduler, gl_sequence_test *test, void *context,
                             const gl_error *error) {
    for (uint32_t i = 0; i <= scheduler->config.lanes; i++) {
        gl_sequence *next = i < scheduler->config.lanes
                                ? TAILQ_FIRST(&scheduler->lanes[i].lane.running)
                                : TAILQ_FIRST(&scheduler->waiting);
        while (next) {
            gl_sequence *sequence = next;
            next = TAILQ_NEXT(sequence, queue);
            if (test && !test(sequence, context))
                continue;
            gl_scheduler_dequeue(scheduler, sequence);
            gl_sequence_end(sequence, GL_FINISH_ERROR, error);
            if (sequence->spans_in_flight == 0)
                gl_sequence_destroy(sequence);
        }
    }
}

void gl_scheduler_fail_all(gl_scheduler *scheduler, const gl_error *error) {
    gl_scheduler_fail_where(scheduler, NULL, NULL, error);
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
    gl_scheduler_fail_where(scheduler, is_among, &(number_set){numbers, count}, &cancelled);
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
        gl_scheduler_fail_where(scheduler, is_overdue, &search, &overdue);
        scheduler->next_deadline = search.next;
    }
    return scheduler->next_deadline;
}

/* ---- Results. */

static void take_answer(gl_scheduler *scheduler, gl_lane_state *state, const gl_span_request *asked,
                        gl_span_results answers) {
    gl_sequence *sequence = asked->sequence;
    uint32_t length = sequence->length;
    if (asked->end >= sequence->struck_end)
        sequence->strikes = 0;
    gl_sequence_take_results(asked, answers);
    scheduler->status.completion_tokens += sequence->length - length;
    if (sequence->ended) {
        gl_scheduler_dequeue(scheduler, sequence);
    } else if (asked->picks && sequence->lane) {
        gl_lane_wake(sequence);
        state->short_of_pages |= !gl_lane_grow(sequence);
    }
}

gl_status gl_scheduler_complete(gl_scheduler *scheduler, uint32_t lane,
                                const gl_step_result *result, gl_error *err) {
    if (scheduler->config.speech_model)
        return gl_complete_clips(scheduler, lane, result, err);
    gl_lane_state *state = &scheduler->lanes[lane];
    const gl_lane_step *step = gl_in_flight_oldest(&state->steps);
    if (state->steps.answered == scheduler->planned || result->id != state->steps.answered ||
        result->n_tokens != step->entries || result->n_logprobs != step->entries ||
        result->n_top_tokens != step->tops || result->n_top_logprobs != step->tops)
        return gl_fail(err, GL_INTERNAL, "its result is not what the step asked for");
    /* In a loop of their own, these cache misses overlap. */
    for (size_t i = 0; scheduler->config.tokenizer && i < result->n_tokens; i++)
        __builtin_prefetch(
            gl_tokenizer_token(scheduler->config.tokenizer, result->tokens[i]).bytes);
    gl_span_results answers = {.result = result};
    for (uint32_t i = 0; i < step->count; i++) {
        const gl_span_request *asked = &step->questions[i];
        gl_span_requests_prefetch(asked, step->count - i);
        if (!asked->sequence->ended)
            take_answer(scheduler, state, asked, answers);
        answers.entry += asked->targets + asked->picks;
        answers.top += asked->tops;
    }
    gl_in_flight_drop_oldest(&state->steps);
    return GL_OK;
}
