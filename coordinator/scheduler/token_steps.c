#include "coordinator/scheduler/token_steps.h"

#include "base/memory.h"
#include "coordinator/scheduler/admission.h"
#include "coordinator/scheduler/drafts/draft_steps.h"
#include "coordinator/scheduler/drafts/overlap.h"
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
           (!sequence->submitted.request.matcher || steps->masked_rows < GL_MAX_LOGIT_ROWS) &&
           (!config->max_seen_tokens || steps->seen_tokens == 0 ||
            steps->seen_tokens + sequence->seen_count + sequence->bias_count <=
                config->max_seen_tokens);
}

static const gl_span_message *add_span(const gl_scheduler_config *config, gl_lane_state *state,
                                       gl_sequence *sequence, uint32_t most) {
    gl_span_message *span = gl_in_flight_add(&state->steps, sequence, most, config->history);
    gl_lane_commit(sequence, span);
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

static void list_ahead(gl_scheduler *scheduler, const gl_sequence *sequence, uint32_t first,
                       uint32_t end) {
    gl_step_message *step = &scheduler->step;
    if (step->n_ahead == scheduler->ahead_capacity) {
        size_t capacity = scheduler->ahead_capacity = 2 * step->n_ahead + 1;
        scheduler->ahead = gl_resize(scheduler->ahead, capacity, sizeof *scheduler->ahead);
        step->ahead = gl_resize(step->ahead, capacity, sizeof(gl_span_message *));
    }
    gl_sequence_view(sequence, first, GL_MIN(end, first + scheduler->config.max_batch_tokens),
                     scheduler->config.history, &scheduler->ahead[step->n_ahead++]);
}

/* Lists in the step those of a prompt's next `window` tokens that no step has listed yet. Returns
 * what is left of the window. */
static uint64_t add_read_ahead(gl_scheduler *scheduler, gl_sequence *sequence, uint64_t window) {
    uint32_t due = (uint32_t)GL_MIN(gl_sequence_unscheduled(sequence), window);
    uint32_t first = GL_MAX(sequence->read_ahead_end, sequence->scheduled);
    for (uint32_t end = sequence->scheduled + due; first < end; first = sequence->read_ahead_end) {
        sequence->read_ahead_end = GL_MIN(end, first + scheduler->config.max_batch_tokens);
        list_ahead(scheduler, sequence, first, sequence->read_ahead_end);
    }
    return window - due;
}

/* A span whose drafts were copied is likely to be followed by one that copies on from there. */
static void read_ahead_of_drafts(gl_scheduler *scheduler, const gl_in_flight *steps) {
    for (size_t i = 0; i < steps->message.n_spans; i++) {
        const gl_span_message *span = &steps->spans[i];
        const gl_sequence *sequence = steps->sequences[i];
        uint32_t first = sequence->drafter.lookup.source + span->drafts;
        if (span->drafts && !span->follows && sequence->drafter.offered.copied &&
            first < sequence->length)
            list_ahead(scheduler, sequence, first,
                       GL_MIN(first + 1 + span->drafts, sequence->length));
    }
}

/* Tells the workers of the tokens that come next, so that their table rows can be read from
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
        read_ahead_of_drafts(scheduler, &scheduler->lanes[i].steps);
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

/* Fills each lane's step with spans, in this order. Returns false if there are none.
 *
 * 1. Admission gives running sequences the pages that they need, by preempting if it must, and only
 * then lets new ones in.
 *
 * 2. Each lane gets its decoding sequences. They go first because a client is waiting on each of
 * their tokens.
 *
 * 3. Pacing sets one cost for all lanes, and each is filled up to it with chunks of prompts. Lanes
 * meet at every expert exchange and stages follow each other, so the slowest holds up the rest. */
static bool plan_spans(gl_scheduler *scheduler, uint32_t in_flight) {
    const gl_scheduler_config *config = &scheduler->config;
    gl_lane_state *lanes = scheduler->lanes, *end = lanes + config->lanes;
    gl_demand demand = measure_demand(scheduler, gl_admit_sequences(scheduler));
    bool spare = in_flight >= config->stages; /* wanted only while nothing is decoding */
    if (spare && !gl_wants_spare_step(&demand))
        return false;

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
    return any;
}

/* It waits if the pipeline is full, since a step planned later can take in more. Once the step has
 * its spans and their drafts, each lane records what they ask for, so that the result can be
 * checked and matched to sequences. */
gl_step_message *gl_plan_tokens(gl_scheduler *scheduler) {
    const gl_scheduler_config *config = &scheduler->config;
    uint32_t in_flight = gl_count_steps_in_flight(scheduler);
    if (in_flight == gl_scheduler_depth(config) || is_between_results(scheduler))
        return NULL;
    bool follows = config->overlap && in_flight > 0;
    if (follows ? !gl_plan_followers(scheduler) : !plan_spans(scheduler, in_flight))
        return NULL;
    gl_plan_drafts(scheduler);

    scheduler->step.id = scheduler->planned++;
    scheduler->step.masked = false;
    for (gl_lane_state *state = scheduler->lanes; state < scheduler->lanes + config->lanes;
         state++) {
        gl_in_flight_end(&state->steps, scheduler->step.id);
        gl_cache_end_step(&state->lane.cache, &state->steps.message);
        scheduler->step.masked |= state->steps.masked_rows > 0;
    }
    scheduler->owes_masks = scheduler->step.masked;
    scheduler->step_follows = follows;
    if (config->read_ahead)
        plan_reading_ahead(scheduler);
    gl_time_step_begin(scheduler);
    return &scheduler->step;
}

/* ---- Results. */

/* Delivers one span's tokens, and gives the sequence's drafter what the draft layer guessed after
 * them. An accepted draft is not kept if its page was taken back meanwhile. */
static void take_tokens(gl_scheduler *scheduler, const gl_span_request *span_request,
                        gl_span_results results) {
    gl_sequence *sequence = span_request->sequence;
    uint32_t length = sequence->length, accepted = gl_span_accepted(span_request, results);
    uint32_t kept = accepted > 0 && sequence->lane
                        ? GL_MIN(accepted, gl_cache_reserved(&sequence->hold) - length)
                        : accepted;
    gl_sequence_take_results(span_request, results, kept);
    uint32_t count = sequence->length - length;
    if (count == 0)
        return;
    scheduler->status.completion_tokens += count;
    scheduler->status.drafted_tokens += span_request->samples - 1;
    scheduler->status.accepted_tokens += count - 1;
    if (!scheduler->config.drafts.layer)
        return;
    gl_drafter_judge_layer(&sequence->drafter, &scheduler->guesses, sequence->tokens + length,
                           count);
    if (span_request->next_drafts > 0 && kept == accepted)
        gl_drafter_take_layer(&sequence->drafter, results.result->drafts + results.draft,
                              results.result->draft_logprobs + results.draft,
                              span_request->next_drafts);
}

/* Takes one span's results. A sequence that has its next token commits all before it, and becomes
 * ready for another step, unless it was preempted meanwhile or is in the next step already. */
static void take_span_results(gl_scheduler *scheduler, gl_lane_state *state,
                              const gl_span_request *span_request, gl_span_results results) {
    gl_sequence *sequence = span_request->sequence;
    if (span_request->end >= sequence->failed_end)
        sequence->failures = 0;
    uint32_t length = sequence->length;
    take_tokens(scheduler, span_request, results);
    bool sampled = sequence->length > length, followed = sampled && sequence->spans_in_flight > 1;
    if (sampled)
        sequence->reached = GL_MAX(sequence->reached, sequence->length - 1);
    if (sampled && sequence->lane) {
        sequence->scheduled = sequence->length - 1;
        gl_lane_commit(sequence, NULL);
    }
    if (sequence->ended) {
        gl_waiting_remove(&scheduler->waiting, sequence);
    } else if (followed) {
        gl_sequence_set_drafts(sequence, sequence->drafter.layer_tokens, span_request->next_drafts);
    } else if (sampled && sequence->lane) {
        gl_lane_rewind(sequence);
        gl_lane_make_ready(sequence);
        state->short_of_pages |= !gl_lane_grow(sequence);
    }
}

static bool matches(const gl_step_result *result, const gl_lane_step *step) {
    return result->n_tokens == step->entries && result->n_logprobs == step->entries &&
           result->n_top_tokens == step->tops && result->n_top_logprobs == step->tops &&
           result->n_drafts == step->drafts && result->n_draft_logprobs == step->drafts;
}

gl_status gl_complete_tokens(gl_scheduler *scheduler, uint32_t lane, const gl_step_result *result,
                             gl_error *err) {
    gl_lane_state *state = &scheduler->lanes[lane];
    const gl_lane_step *step = gl_in_flight_oldest(&state->steps);
    if (state->steps.completed == scheduler->planned || result->id != state->steps.completed ||
        !matches(result, step))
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
        results.draft += span_request->next_drafts;
    }
    uint32_t in_flight = gl_count_steps_in_flight(scheduler);
    gl_in_flight_drop_oldest(&state->steps);
    if (gl_count_steps_in_flight(scheduler) < in_flight)
        gl_time_step_end(scheduler, result->id);
    return GL_OK;
}
