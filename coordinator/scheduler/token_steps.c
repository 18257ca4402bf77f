/* token_steps.c: what the next step computes. */
#include "base/memory.h"
#include "coordinator/scheduler/internal.h"

/* Prompts' table rows are asked for this many of the largest steps before they are needed. */
enum { STEPS_READ_AHEAD = 2 };
/* However much a lane's decoding costs, its prompts get this part of a step. */
enum { LEAST_PROMPT_RATIO = 8 };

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
        gl_lane_rest(sequence);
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

/* In order of admission. A chunk does not wait for the one before to come back. */
static void plan_prompts(const gl_scheduler_config *config, gl_lane_state *state, double level) {
    gl_in_flight *steps = &state->steps;
    for (gl_sequence *next = TAILQ_FIRST(&state->lane.prompting); next;) {
        gl_sequence *sequence = next;
        next = TAILQ_NEXT(sequence, turn);
        double spare = level - steps->decode_cost - steps->prompt_cost;
        if (steps->prompt_cost == 0)
            spare = GL_MAX(spare, level / LEAST_PROMPT_RATIO);
        else if (spare < gl_chunk_cost(&config->attention, sequence->scheduled, 1))
            return;
        if (!has_room_for(config, steps, sequence))
            return;
        /* A neighbour may have computed more of it since admission. */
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

/* All but its decode_cost. */
static gl_demand measure_demand(const gl_scheduler *scheduler, bool backlogged) {
    const gl_scheduler_config *config = &scheduler->config;
    gl_demand demand = {.stages = config->stages,
                        .lanes = config->lanes,
                        .max_batch_tokens = config->max_batch_tokens};
    for (const gl_lane_state *state = scheduler->lanes; state < scheduler->lanes + config->lanes;
         state++) {
        double prompt_cost = state->backlog_cost;
        for (uint32_t i = 0; i < state->steps.depth; i++)
            prompt_cost += state->steps.ring[i].prompt_cost;
        demand.fullest_cost = GL_MAX(demand.fullest_cost, prompt_cost);
        demand.decoding += state->lane.decoding_count;
        demand.backlog_tokens += (double)state->backlog_tokens;
        demand.backlog_cost += state->backlog_cost;
    }
    if (backlogged) {
        demand.backlog_cost *= 1 + (double)scheduler->waiting_tokens / demand.backlog_tokens;
        demand.backlog_tokens += (double)scheduler->waiting_tokens;
    }
    return demand;
}

/* Tells of a prompt's next `window` tokens, each once. Returns what is left of the window. */
static uint64_t announce(gl_scheduler *scheduler, gl_sequence *sequence, uint64_t window) {
    uint32_t due = (uint32_t)GL_MIN(gl_sequence_unscheduled(sequence), window);
    uint32_t first = GL_MAX(sequence->announced, sequence->scheduled);
    for (uint32_t end = sequence->scheduled + due; first < end; first = sequence->announced) {
        gl_step_message *step = &scheduler->step;
        if (step->n_ahead == scheduler->ahead_capacity) {
            size_t capacity = scheduler->ahead_capacity = 2 * step->n_ahead + 1;
            scheduler->ahead = gl_resize(scheduler->ahead, capacity, sizeof *scheduler->ahead);
            step->ahead = gl_resize(step->ahead, capacity, sizeof(gl_span_message *));
        }
        sequence->announced = GL_MIN(end, first + scheduler->config.max_batch_tokens);
        gl_sequence_show(sequence, first, sequence->announced, scheduler->config.history,
                         &scheduler->ahead[step->n_ahead++]);
    }
    return window - due;
}

static void plan_reading_ahead(gl_scheduler *scheduler) {
    const gl_scheduler_config *config = &scheduler->config;
    uint64_t unclaimed = 0;
    scheduler->step.n_ahead = 0;
    for (uint32_t i = 0; i < config->lanes; i++) {
        uint64_t window = (uint64_t)STEPS_READ_AHEAD * config->max_batch_tokens;
        for (gl_sequence *next = TAILQ_FIRST(&scheduler->lanes[i].lane.prompting); next && window;
             next = TAILQ_NEXT(next, turn))
            window = announce(scheduler, next, window);
        unclaimed += window;
    }
    for (gl_sequence *next = TAILQ_FIRST(&scheduler->waiting); next && unclaimed;
         next = TAILQ_NEXT(next, queue))
        unclaimed = announce(scheduler, next, unclaimed);
    for (size_t i = 0; i < scheduler->step.n_ahead; i++)
        scheduler->step.ahead[i] = &scheduler->ahead[i];
}

/* A step planned then would leave out the lanes whose answers are a moment away. */
static bool is_between_answers(const gl_scheduler *scheduler) {
    for (uint32_t i = 1; i < scheduler->config.lanes; i++)
        if (scheduler->lanes[i].steps.answered != scheduler->lanes[0].steps.answered)
            return true;
    return false;
}

gl_step_message *gl_scheduler_plan(gl_scheduler *scheduler) {
    const gl_scheduler_config *config = &scheduler->config;
    if (config->speech_model)
        return gl_plan_clips(scheduler);
    gl_lane_state *lanes = scheduler->lanes, *end = lanes + config->lanes;
    uint32_t in_flight = gl_scheduler_steps_in_flight(scheduler);
    if (in_flight == gl_scheduler_depth(config) || is_between_answers(scheduler))
        return NULL;
    gl_demand demand = measure_demand(scheduler, gl_scheduler_admit(scheduler));
    if (in_flight >= config->stages && !gl_wants_spare_step(&demand))
        return NULL;

    for (gl_lane_state *state = lanes; state < end; state++) {
        gl_in_flight_begin(&state->steps);
        if (state->lane.ready_count > 0)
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
