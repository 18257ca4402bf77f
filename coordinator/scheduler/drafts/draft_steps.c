#include "coordinator/scheduler/drafts/draft_steps.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>

#include "coordinator/scheduler/drafts/policy.h"

/* Where a row costs this much of a token, lookup could gain too little to repay its index. */
static const double HIGHEST_LOOKUP_PRICE = 0.85;
/* Lookup is expected to pay only if the token in flight is at least this likely to be its guess. */
static const double LIKELY = 0.5;

/* This step has no drafts, and nor has each one twice as late as the last such. */
enum { FIRST_PLAIN_STEP = 16 };
/* Every few of the first steps make a pass of the draft layer even if that seems not to pay, which
 * shows what it costs. */
enum { TRIAL_STEPS = 128, TRIAL_INTERVAL = 8 };

static bool adapts(const gl_draft_config *config) {
    return gl_most_drafts(config) > 0 && config->tokens == 0;
}

typedef void span_fn(gl_scheduler *scheduler, gl_in_flight *steps, gl_sequence *sequence,
                     gl_span_message *span, void *context);

static void for_each_span(gl_scheduler *scheduler, span_fn *visit, void *context) {
    for (uint32_t lane = 0; lane < scheduler->config.lanes; lane++) {
        gl_in_flight *steps = &scheduler->lanes[lane].steps;
        for (size_t i = 0; i < steps->message.n_spans; i++)
            visit(scheduler, steps, steps->sequences[i], &steps->spans[i], context);
    }
}

static void weigh_span(gl_scheduler *scheduler, gl_in_flight *steps, gl_sequence *sequence,
                       gl_span_message *span, void *context) {
    (void)steps, (void)sequence;
    gl_undrafted_step *step = context;
    const gl_step_weights *weights = &scheduler->config.drafts.weights;
    uint32_t rows = (uint32_t)span->n_tokens - span->drafts;
    gl_step_load_add(&step->whole, weights, span->first_position, rows,
                     (uint32_t)span->n_scored_tokens + (span->sampling != NULL));
    if (span->sampling)
        gl_step_load_add(&step->decoding, weights, span->first_position + rows - 1, 1, 1);
}

/* ---- The drafts of this step. */

static gl_guesses read_script(const json_t *scripts, const gl_sequence *sequence, uint32_t most) {
    char seed[24];
    snprintf(seed, sizeof seed, "%" PRIu64, sequence->submitted.request.seed);
    const json_t *entry = json_object_get(scripts, seed), *token;
    const json_t *script = json_object_get(entry, "tokens");
    most = GL_MIN(most, (uint32_t)json_integer_value(json_object_get(entry, "most")));
    uint32_t generated = sequence->length - sequence->submitted.request.prompt_length;
    gl_guesses guesses = {0};
    while (guesses.count < most && (token = json_array_get(script, generated + guesses.count))) {
        guesses.chances[guesses.count] = 1;
        guesses.tokens[guesses.count++] = (int32_t)json_integer_value(token);
    }
    return guesses;
}

static bool looks_up(const gl_scheduler *scheduler) {
    const gl_draft_config *config = &scheduler->config.drafts;
    return config->lookup && scheduler->draft_price < HIGHEST_LOOKUP_PRICE;
}

static gl_guesses look_up(gl_scheduler *scheduler, gl_sequence *sequence, uint32_t most) {
    return gl_drafter_look_up(&sequence->drafter, &scheduler->guesses, sequence->tokens,
                              sequence->submitted.request.prompt_length, sequence->length, most);
}

static bool takes_drafts(const gl_sequence *sequence, const gl_span_message *span) {
    return sequence->decoding && !span->follows;
}

/* Offers the guesses of whichever source promises more. */
static void offer_guesses(gl_scheduler *scheduler, gl_in_flight *steps, gl_sequence *sequence,
                          gl_span_message *span, void *tally) {
    (void)steps;
    if (!takes_drafts(sequence, span))
        return;
    const gl_draft_config *config = &scheduler->config.drafts;
    uint32_t most = GL_MIN(gl_most_drafts(config), gl_sequence_draft_room(sequence, 0));
    gl_guesses *offered = &sequence->drafter.offered;
    /* A recovery may have left the draft layer out, and its last guesses behind. */
    *offered = config->scripts ? read_script(config->scripts, sequence, most)
               : config->layer
                   ? gl_drafter_from_layer(&sequence->drafter, &scheduler->guesses, most)
                   : (gl_guesses){0};
    if (looks_up(scheduler) && !config->scripts) {
        gl_guesses copied = look_up(scheduler, sequence, most);
        if (gl_guesses_profit(&copied, scheduler->draft_price) >
            gl_guesses_profit(offered, scheduler->draft_price))
            *offered = copied;
    }
    gl_tally_by_chance(tally, offered);
}

/* Returns how many of `wanted` positions after the span the cache has room for. */
static uint32_t reserve_after(gl_sequence *sequence, const gl_span_message *span, uint32_t wanted) {
    uint32_t end = span->first_position + (uint32_t)span->n_tokens;
    return gl_cache_reserve(&sequence->lane->cache, &sequence->hold, end + wanted) - end;
}

static void add_drafts(gl_scheduler *scheduler, gl_in_flight *steps, gl_sequence *sequence,
                       gl_span_message *span, void *least_chance) {
    if (!takes_drafts(sequence, span))
        return;
    gl_guesses *offered = &sequence->drafter.offered;
    gl_guesses_trim(offered, *(const float *)least_chance);
    uint32_t rows_left = scheduler->config.max_batch_tokens - steps->rows;
    bool masked = gl_masked_rows(span) > 0;
    if (masked)
        rows_left = GL_MIN(rows_left, GL_MAX_LOGIT_ROWS - steps->masked_rows);
    offered->count = reserve_after(sequence, span, GL_MIN(offered->count, rows_left));
    gl_sequence_set_drafts(sequence, offered->tokens, offered->count);
    span->drafts = offered->count;
    span->n_tokens += offered->count;
    steps->rows += offered->count;
    steps->masked_rows += masked ? offered->count : 0;
    gl_cache_place_span(&sequence->hold, span);
}

/* ---- The drafts of the next step. */

/* Sets next_drafts to the most that could pay. A sequence that lookup serves better needs none. */
static void want_layer(gl_scheduler *scheduler, gl_in_flight *steps, gl_sequence *sequence,
                       gl_span_message *span, void *tally) {
    (void)steps;
    if (!span->sampling)
        return;
    const gl_draft_config *config = &scheduler->config.drafts;
    uint32_t end = span->first_position + (uint32_t)span->n_tokens;
    /* With no draft accepted there is the most room for the next ones. */
    uint32_t room = gl_sequence_draft_room(sequence, 1 + (span->follows != 0));
    uint32_t most = GL_MIN(GL_MIN(gl_most_drafts(config), room), config->max_context - end + 1);
    gl_guesses expected = gl_drafter_expect_layer(&sequence->drafter, &scheduler->guesses, most);
    gl_guesses_trim(&expected, scheduler->draft_price);
    const gl_guesses *offered = &sequence->drafter.offered;
    if (takes_drafts(sequence, span) && span->drafts > 0 && offered->copied && expected.count > 0 &&
        offered->chances[span->drafts - 1] > expected.chances[0])
        expected.count = 0;
    span->next_drafts = expected.count;
    gl_tally_by_place(tally, &expected);
}

static void ask_layer(gl_scheduler *scheduler, gl_in_flight *steps, gl_sequence *sequence,
                      gl_span_message *span, void *passes) {
    (void)scheduler, (void)steps;
    span->next_drafts = GL_MIN(span->next_drafts, *(const uint32_t *)passes);
    if (span->next_drafts == 0)
        return;
    span->next_drafts = 1 + reserve_after(sequence, span, span->next_drafts - 1);
    gl_cache_place_span(&sequence->hold, span);
}

void gl_plan_drafts(gl_scheduler *scheduler) {
    const gl_draft_config *config = &scheduler->config.drafts;
    if (gl_most_drafts(config) == 0)
        return;
    /* Steps that all have as many drafts would never show what those cost. */
    uint64_t id = scheduler->planned;
    if (adapts(config) && id >= FIRST_PLAIN_STEP && (id & (id - 1)) == 0)
        return;
    gl_undrafted_step step = {.costs = &scheduler->row_costs};
    for_each_span(scheduler, weigh_span, &step);
    if (step.decoding.rows == 0)
        return;
    step.decoding_time = gl_load_time(step.costs, &step.decoding);
    step.whole_time = gl_load_time(step.costs, &step.whole);
    scheduler->draft_price = adapts(config) ? gl_draft_price(&step) : 0;

    gl_guess_tally by_chance = {0}, by_place = {0};
    for_each_span(scheduler, offer_guesses, &by_chance);
    for_each_span(scheduler, add_drafts,
                  &(float){adapts(config) ? gl_choose_least_chance(&step, &by_chance) : 0});
    if (!config->layer)
        return;
    for_each_span(scheduler, want_layer, &by_place);
    uint32_t passes = adapts(config) ? gl_choose_passes(&step, &by_place) : config->tokens;
    if (passes == 0 && id < TRIAL_STEPS && id % TRIAL_INTERVAL == 0)
        passes = 1;
    for_each_span(scheduler, ask_layer, &passes);
}

bool gl_expects_lookup(gl_scheduler *scheduler, gl_sequence *sequence) {
    const gl_draft_config *config = &scheduler->config.drafts;
    if (config->scripts || (config->lookup && config->tokens))
        return true;
    if (!looks_up(scheduler))
        return false;
    gl_guesses copied = look_up(scheduler, sequence, 2);
    gl_guesses layer = gl_drafter_expect_layer(&sequence->drafter, &scheduler->guesses, 1);
    return copied.count > 0 && copied.chances[0] > LIKELY &&
           copied.chances[1] > fmax(scheduler->draft_price, config->layer ? layer.chances[0] : 0);
}

/* ---- Step times. */

static gl_timed_step *timed_step(gl_scheduler *scheduler, uint64_t id) {
    return &scheduler->timed_steps[id % gl_scheduler_depth(&scheduler->config)];
}

static void add_load(gl_scheduler *scheduler, gl_in_flight *steps, gl_sequence *sequence,
                     gl_span_message *span, void *context) {
    (void)steps, (void)sequence;
    gl_step_load *load = context;
    gl_step_load_add(load, &scheduler->config.drafts.weights, span->first_position,
                     (uint32_t)span->n_tokens,
                     (uint32_t)span->n_scored_tokens + gl_sampled_rows(span));
    load->passes = fmax(load->passes, span->next_drafts);
    load->pass_rows += span->next_drafts;
}

void gl_time_step_begin(gl_scheduler *scheduler) {
    if (!adapts(&scheduler->config.drafts))
        return;
    gl_timed_step *step = timed_step(scheduler, scheduler->step.id);
    *step = (gl_timed_step){.began = scheduler->now};
    for_each_span(scheduler, add_load, &step->load);
}

/* On one stage a step begins when the one before it ends. In a pipeline it may also wait between
 * stages, which counts as part of its cost. */
void gl_time_step_end(gl_scheduler *scheduler, uint64_t id) {
    if (!adapts(&scheduler->config.drafts))
        return;
    const gl_timed_step *step = timed_step(scheduler, id);
    gl_row_costs_learn(&scheduler->row_costs, &step->load, scheduler->now - step->began);
    if (scheduler->config.stages == 1 && id + 1 < scheduler->planned)
        timed_step(scheduler, id + 1)->began = scheduler->now;
}
