#include "coordinator/scheduler/token_steps.h"

#include "base/memory.h"
#include "coordinator/scheduler/admission.h"
#include "parallel/grid.h"

/* Prompts' table rows are asked for this many of the largest steps before they are needed. */
enum { STEPS_READ_AHEAD = 2 };
/* However much a lane's decoding costs, its prompts get at least one part in this many of a step,
 * so that they never starve. */
enum { LEAST_PROMPT_RATIO = 8 };

gl_sequence *gl_receive_prompt(gl_scheduler *scheduler, const gl_submission *submission) {
    gl_sequence *sequence = gl_sequence_create(submission, scheduler->config.tokenizer);
    scheduler->status.prompt_tokens += sequence->length;
    bool fits = gl_fits_a_lane(scheduler, sequence);
    if (!fits || gl_sequence_goal(sequence) == 0) {
        gl_sequence_end(sequence, fits ? GL_FINISH_LENGTH : GL_FINISH_ERROR,
                        fits ? NULL : &gl_outgrown_error);
        gl_sequence_destroy(sequence);
        return NULL;
    }
    return sequence;
}

/* ---- Planning. */

static bool has_room_for(const gl_scheduler_config *config, const gl_in_flight *steps,
                         const gl_sequence *sequence) {
    return steps->message.n_spans < config->max_sequences &&
           steps->rows < config->max_batch_tokens &&
           (!config->max_seen_tokens || steps->seen_tokens == 0 ||
            steps->seen_tokens + sequence->seen_count + sequence->bias_count <=
                config->max_seen_tokens);
}

static const gl_span_message *add_span(const gl_scheduler_config *config, gl_lane_state *state,
                                       gl_sequence *sequence, uint32_t most) {
    gl_span_message *span = gl_in_flight_add(&state->steps, sequence, most, config->history);
    if (config->prefix_cache)
        gl_lane_publish(sequence, span);
    if (gl_sequence_unscheduled(sequence) == 0)
        gl_lane_suspend(sequence);
    return span;
}

/* Shares the lane's decoding sequences evenly among the steps that the pipeline holds. */
static void plan_decoding(const gl_scheduler_config *config, gl_lane_state *state,
                          uint32_t free_steps) {
    gl_lane *lane = &state->lane;
    uint32_t quota = GL_MIN(GL_CEIL_DIV(lane->decoding_count, config->stages),
                            GL_CEIL_DIV(lane->ready_count, free_steps));
    for (; quota > 0 && has_room_for(config, &state->steps, TAILQ_FIRST(&lane->ready)); quota--) {
        const gl_span_message *span = add_span(config, state, TAILQ_FIRST(&lane->ready), 1);
        state->steps.decode_cost += gl_decode_cost(&config->attention, span->first_position);
    }
}

/* Adds chunks of prompts, in order of admission, until the lane's step costs `level`. A chunk does
 * not wait for the result of the one before, so one prompt can fill the pipeline. */
static void plan_prompts(const gl_scheduler_config *config, gl_lane_state *state, double level) {
    gl_in_flight *steps = &state->steps;
    for (gl_sequence *next = TAILQ_FIRST(&state->lane.prefilling); next;) {
        gl_sequence *sequence = next;
        next = TAILQ_NEXT(sequence, run_link);
        double spare = level - steps->decode_cost - steps->prompt_cost;
        if (steps->prompt_cost == 0)
            spare = GL_MAX(spare, level / LEAST_PROMPT_RATIO);
        else if (spare < gl_chunk_cost(&config->attention, sequence->scheduled, 1))
            return;
        if (!has_room_for(config, steps, sequence))
            return;
        /* Another sequence may have computed more of its prefix since it was admitted. */
        if (!gl_lane_reuse(sequence))
            continue;
        uint32_t most = gl_chunk_within(&config->attention, sequence->scheduled,
                                        config->max_batch_tokens - steps->rows, spare);
        const gl_span_message *span = add_span(config, state, sequence, most);
        steps->prompt_cost +=
            gl_chunk_cost(&config->attention, span->first_position, (uint32_t)span->n_tokens);
        if (gl_sequence_unscheduled(sequence) > 0 && span->n_tokens == most)
            return;
    }
}

/* Fills in all but decode_cost, which is known only once decoding is planned. If `backlogged`, the
 * waiting prompts are held back only by those admitted, so they count too. */
static gl_demand measure_demand(const gl_scheduler *scheduler, bool backlogged) {
    const gl_scheduler_config *config = &scheduler->config;
    gl_demand demand = {.stages = config->stages,
                        .lanes = config->lanes,
                        .max_batch_tokens = config->max_batch_tokens};
    double backlogs[GL_MAX_STAGE_WORKERS];
    for (const gl_lane_state *state = scheduler->lanes; state < scheduler->lanes + config->lanes;
         state++) {
        double prompt_cost = state->backlog_cost;
        for (uint32_t i = 0; i < state->steps.depth; i++)
            prompt_cost += state->steps.ring[i].prompt_cost;
        demand.fullest_cost = GL_MAX(demand.fullest_cost, prompt_cost);
        demand.decoding += state->lane.decoding_count;
        demand.backlog_tokens += (double)state->backlog_tokens;
        demand.backlog_cost += backlogs[state - scheduler->lanes] = state->backlog_cost;
    }
    if (demand.backlog_cost > 0)
        demand.median_cost = gl_median_cost(backlogs, config->lanes);
    if (backlogged) {
        demand.backlog_cost *= 1 + (double)scheduler->waiting.tokens / demand.backlog_tokens;
        demand.backlog_tokens += (double)scheduler->waiting.tokens;
    }
    return demand;
}

/* Lists in the step those of a prompt's next `window` tokens that no step has listed yet. Returns
 * what is left of the window. */
static uint64_t add_read_ahead(gl_scheduler *scheduler, gl_sequence *sequence, uint64_t window) {
    uint32_t due = (uint32_t)GL_MIN(gl_sequence_unscheduled(sequence), window);
    uint32_t first = GL_MAX(sequence->read_ahead_end, sequence->scheduled);
    for (uint32_t end = sequence->scheduled + due; first < end; first = sequence->read_ahead_end) {
        gl_step_message *step = &scheduler->step;
        if (step->n_ahead == scheduler->ahead_capacity) {
            size_t capacity = scheduler->ahead_capacity = 2 * step->n_ahead + 1;
            scheduler->ahead = gl_resize(scheduler->ahead, capacity, sizeof *scheduler->ahead);
            step->ahead = gl_resize(step->ahead, capacity, sizeof(gl_span_message *));
        }
        sequence->read_ahead_end = GL_MIN(end, first + scheduler->config.max_batch_tokens);
        gl_sequence_view(sequence, first, sequence->read_ahead_end, scheduler->config.history,
                         &scheduler->ahead[step->n_ahead++]);
    }
    return window - due;
}

/* Tells the workers of the prompt tokens that come next, so that their table rows can be read from
 * disk before a step needs them. */
static void plan_reading_ahead(gl_scheduler *scheduler) {
    const gl_scheduler_config *config = &scheduler->config;
    uint64_t unclaimed = 0;
    scheduler->step.n_ahead = 0;
    for (uint32_t i = 0; i < config->lanes; i++) {
        uint64_t window = (uint64_t)STEPS_READ_AHEAD * config->max_batch_tokens;
        for (gl_sequence *next = TAILQ_FIRST(&scheduler->lanes[i].lane.prefilling); next && window;
             next = TAILQ_NEXT(next, run_link))
            window = add_read_ahead(scheduler, next, window);
        unclaimed += window;
    }
    for (gl_sequence *next = TAILQ_FIRST(&scheduler->waiting.queue); next && unclaimed;
         next = TAILQ_NEXT(next, queue))
        unclaimed = add_read_ahead(scheduler, next, unclaimed);
    for (size_t i = 0; i < scheduler->step.n_ahead; i++)
        scheduler->step.ahead[i] = &scheduler->ahead[i];
}

/* Returns whether only some lanes have sent a step's result. A step planned then would leave out
 * the sequences whose results are a moment away. */
static bool is_between_results(const gl_scheduler *scheduler) {
    for (uint32_t i = 1; i < scheduler->config.lanes; i++)
        if (scheduler->lanes[i].steps.completed != scheduler->lanes[0].steps.completed)
            return true;
    return false;
}

/* Plans one step, in this order.
 *
 * 1. It waits if the pipeline is full, since a step planned later can take in more.
 *
 * 2. Admission gives running sequences the pages that they need, by preempting if it must, and only
 * then lets new ones in.
 *
 * 3. Each lane gets its decoding sequences. They go first because a client is waiting on each of
 * their tokens.
 *
 * 4. Pacing sets one cost for all lanes, and each is filled up to it with chunks of prompts. Lanes
 * meet at every expert exchange and stages follow each other, so the slowest holds up the rest.
 *
 * 5. Each lane records what its spans ask for, so that the result can be checked and matched to
 * sequences. */
gl_step_message *gl_plan_tokens(gl_scheduler *scheduler) {
    const gl_scheduler_config *config = &scheduler->config;
    gl_lane_state *lanes = scheduler->lanes, *end = lanes + config->lanes;
    uint32_t in_flight = gl_count_steps_in_flight(scheduler);
    if (in_flight == gl_scheduler_depth(config) || is_between_results(scheduler))
        return NULL;
    gl_demand demand = measure_demand(scheduler, gl_admit_sequences(scheduler));
    bool spare = in_flight >= config->stages; /* wanted only while nothing is decoding */
    if (spare && !gl_wants_spare_step(&demand))
        return NULL;

    for (gl_lane_state *state = lanes; state < end; state++) {
        gl_in_flight_begin(&state->steps);
        if (!spare && state->lane.ready_count > 0)
            plan_decoding(config, state, config->stages - in_flight);
        demand.decode_cost += state->steps.decode_cost;
    }
    double level = gl_step_level(&demand, &scheduler->pace);
    bool any = false;
    for (gl_lane_state *state = lanes; state < end; state++) {
        plan_prompts(config, state, level);
        any |= state->steps.rows > 0;
    }
    if (!any)
        return NULL;

    scheduler->step.id = scheduler->planned++;
    for (gl_lane_state *state = lanes; state < end; state++) {
        gl_in_flight_end(&state->steps, scheduler->step.id);
        if (state->lane.states)
            gl_state_slots_end_step(state->lane.states, &state->steps.message);
    }
    if (config->read_ahead)
        plan_reading_ahead(scheduler);
    return &scheduler->step;
}

/* ---- Results. */

/* Delivers one span's results. A sequence that has its next token becomes ready for another step,
 * unless it was preempted meanwhile. */
static void take_span_results(gl_scheduler *scheduler, gl_lane_state *state,
                              const gl_span_request *span_request, gl_span_results results) {
    gl_sequence *sequence = span_request->sequence;
    uint32_t length = sequence->length;
    if (span_request->end >= sequence->failed_end)
        sequence->failures = 0;
    gl_sequence_take_results(span_request, results);
    scheduler->status.completion_tokens += sequence->length - length;
    if (sequence->ended) {
        gl_waiting_remove(&scheduler->waiting, sequence);
    } else if (span_request->samples && sequence->lane) {
        gl_lane_make_ready(sequence);
        state->short_of_pages |= !gl_lane_grow(sequence);
    }
}

gl_status gl_complete_tokens(gl_scheduler *scheduler, uint32_t lane, const gl_step_result *result,
                             gl_error *err) {
    gl_lane_state *state = &scheduler->lanes[lane];
    const gl_lane_step *step = gl_in_flight_oldest(&state->steps);
    if (state->steps.completed == scheduler->planned || result->id != state->steps.completed ||
        result->n_tokens != step->entries || result->n_logprobs != step->entries ||
        result->n_top_tokens != step->tops || result->n_top_logprobs != step->tops)
        return gl_fail(err, GL_INTERNAL, "its result is not what the step asked for");
    /* Each token's text is a cache miss, and fetching them in a loop of their own overlaps the
     * misses. */
    for (size_t i = 0; scheduler->config.tokenizer && i < result->n_tokens; i++)
        __builtin_prefetch(
            gl_tokenizer_token(scheduler->config.tokenizer, result->tokens[i]).bytes);
    gl_span_results results = {.result = result};
    for (uint32_t i = 0; i < step->count; i++) {
        const gl_span_request *span_request = &step->span_requests[i];
        gl_span_requests_prefetch(span_request, step->count - i);
        if (!span_request->sequence->ended)
            take_span_results(scheduler, state, span_request, results);
        results.entry += span_request->scored + span_request->samples;
        results.top += span_request->tops;
    }
    gl_in_flight_drop_oldest(&state->steps);
    return GL_OK;
}
