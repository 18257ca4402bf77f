#include "launch/bench/simulator/event_loop.h"

#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "base/random.h"
#include "launch/job/signals.h"
#include "model/cost/constants.h"

/* The made-up result of one lane. */
typedef struct {
    int32_t *tokens;
    size_t entries, tops, drafts;
} lane_result;

/* A step on its way through the pipeline. */
typedef struct step_in_flight {
    STAILQ_ENTRY(step_in_flight) queue;
    uint64_t id;
    double completed;
    lane_result lanes[];
} step_in_flight;

typedef struct open_request open_request;

typedef struct {
    gl_scheduler *scheduler;
    gl_pipeline *pipeline;
    const gl_request_rules *rules;
    const gl_workload *workload;
    gl_recording *recording;
    double acceptance;
    double now;
    uint32_t sent;
    open_request *requests;
    STAILQ_HEAD(, step_in_flight) steps;
} simulation;

struct open_request {
    simulation *owner;
};

static void on_update(void *context, const gl_update *update) {
    simulation *self = ((open_request *)context)->owner;
    uint32_t request = (uint32_t)((open_request *)context - self->requests);
    gl_record_tokens(self->recording, request, update->generated != NULL, self->now);
    uint32_t given = self->workload->context;
    if (update->finish != GL_UNFINISHED)
        gl_record_end(self->recording, request, given ? given : update->prompt_tokens,
                      given ? given : update->cached_tokens, update->error, self->now);
}

static void submit(simulation *self, uint32_t index) {
    self->requests[index].owner = self;
    gl_submission submission = {
        .number = index + 1, .on_update = on_update, .context = &self->requests[index]};
    gl_error err;
    if (gl_request_check(self->rules, self->workload->list.requests[index], &submission.request,
                         &err) != GL_OK) {
        gl_record_end(self->recording, index, 0, 0, &err, self->now);
        return;
    }
    gl_request *request = &submission.request;
    request->stop_token_count = 0;
    while (request->stop_count > 0)
        free(request->stop[--request->stop_count]);
    gl_scheduler_submit(self->scheduler, &submission);
}

/* Returns when the next request is due. */
static double submit_due(simulation *self) {
    for (; self->sent < self->workload->list.count; self->sent++) {
        double due = gl_workload_due(self->workload, self->sent, self->recording->ended, self->now);
        if (due > self->now)
            return due;
        gl_record_sent(self->recording, self->sent, due);
        submit(self, self->sent);
    }
    return INFINITY;
}

/* Multiples of the golden ratio spread evenly, so that even a short sequence gets the mean. */
static uint32_t count_accepted(const simulation *self, const gl_span_message *span, uint64_t step) {
    static const double GOLDEN = 0.6180339887498949;
    double own = (double)(gl_random(span->sampling->seed, 0) >> 11) * 0x1p-53;
    return (uint32_t)(span->drafts * self->acceptance + fmod(own + GOLDEN * (double)step, 1));
}

/* The draft layer always guesses id 0, so a row samples that just if its draft is to be kept. */
static lane_result make_up_result(simulation *self, const Gramline__Control__Lane *lane,
                                  uint64_t step) {
    lane_result result = {0};
    uint32_t others = GL_MAX(self->rules->engine->model->vocab, 2) - 1;
    for (size_t i = 0; i < lane->n_spans; i++) {
        const gl_span_message *span = lane->spans[i];
        uint32_t accepted = span->drafts ? count_accepted(self, span, step) : 0;
        for (size_t row = 0; row < span->n_scored_tokens + gl_sampled_rows(span); row++) {
            result.tokens = gl_make_room(result.tokens, result.entries, sizeof *result.tokens);
            int32_t other = (int32_t)(1 + gl_random(step, result.entries) % others);
            result.tokens[result.entries++] = row < accepted ? 0 : other;
        }
        result.drafts += span->next_drafts;
        result.tops += span->n_scored_tokens * span->scored_top_logprobs +
                       (span->sampling ? gl_sampled_rows(span) * span->sampling->top_logprobs : 0);
    }
    return result;
}

static void post(simulation *self, const gl_step_message *step) {
    step_in_flight *fresh = gl_alloc(1, sizeof *fresh + step->n_lanes * sizeof *fresh->lanes);
    fresh->id = step->id;
    double planning = 0;
    for (size_t i = 0; i < step->n_lanes; i++) {
        fresh->lanes[i] = make_up_result(self, step->lanes[i], step->id);
        planning +=
            GL_SPAN_SECONDS * (double)GL_MAX(step->lanes[i]->n_spans, fresh->lanes[i].entries);
    }
    self->now += planning;
    if (!gl_step_follows(step))
        self->recording->forecast.seconds[GL_TIME_HOST] += planning + 2 * GL_MESSAGE_SECONDS;
    fresh->completed =
        gl_pipeline_run(self->pipeline, step, self->now + GL_MESSAGE_SECONDS, self->recording) +
        GL_MESSAGE_SECONDS;
    STAILQ_INSERT_TAIL(&self->steps, fresh, queue);
}

static gl_status complete_lane(simulation *self, const step_in_flight *step, uint32_t lane,
                               gl_error *err) {
    const lane_result *made = &step->lanes[lane];
    gl_step_result result = GRAMLINE__CONTROL__STEP_RESULT__INIT;
    result.id = step->id;
    result.tokens = made->tokens;
    result.n_tokens = result.n_logprobs = made->entries;
    result.n_top_tokens = result.n_top_logprobs = made->tops;
    result.n_drafts = result.n_draft_logprobs = made->drafts;
    size_t most = GL_MAX(GL_MAX(made->entries, made->tops), made->drafts);
    result.top_tokens = result.drafts = gl_alloc(most, sizeof *result.drafts);
    result.logprobs = result.top_logprobs = result.draft_logprobs =
        gl_alloc(most, sizeof *result.logprobs);
    gl_status status = gl_scheduler_complete(self->scheduler, lane, &result, err);
    free(result.drafts);
    free(result.logprobs);
    return status;
}

static step_in_flight *take_oldest(simulation *self) {
    step_in_flight *step = STAILQ_FIRST(&self->steps);
    STAILQ_REMOVE_HEAD(&self->steps, queue);
    return step;
}

static void free_step(const simulation *self, step_in_flight *step) {
    for (uint32_t lane = 0; lane < self->recording->grid.lanes; lane++)
        free(step->lanes[lane].tokens);
    free(step);
}

static gl_status complete_oldest(simulation *self, gl_error *err) {
    step_in_flight *step = take_oldest(self);
    self->now = fmax(self->now, step->completed);
    gl_status status = GL_OK;
    for (uint32_t lane = 0; lane < self->recording->grid.lanes && status == GL_OK; lane++)
        status = complete_lane(self, step, lane, err);
    free_step(self, step);
    return status;
}

/* Time jumps from one event to the next. Each turn posts the steps that the scheduler can plan, and
 * submits the requests that are due. It then moves the clock to whichever comes first: the end of
 * the oldest step, whose made-up tokens go to the scheduler, or the next request's arrival. */
static gl_status run(simulation *self, gl_error *err) {
    for (;;) {
        if (gl_signals_caught())
            return gl_fail(err, GL_CANCELLED, "interrupted");
        /* As in the engine, the next step is planned before a client can react to a result. */
        for (const gl_step_message *step; (step = gl_scheduler_plan(self->scheduler));)
            post(self, step);
        uint32_t sent = self->sent;
        double due = submit_due(self);
        const step_in_flight *oldest = STAILQ_FIRST(&self->steps);
        if (self->sent > sent)
            continue;
        if (oldest && oldest->completed <= due)
            GL_TRY(complete_oldest(self, err));
        else if (isfinite(due))
            self->now = due;
        else if (self->recording->ended < self->sent)
            return gl_fail(err, GL_INTERNAL, "the scheduler stalled with requests open");
        else
            return GL_OK;
    }
}

gl_status gl_simulate(gl_scheduler *scheduler, gl_pipeline *pipeline, const gl_request_rules *rules,
                      const gl_workload *workload, double acceptance, gl_recording *recording,
                      gl_error *err) {
    simulation self = {.scheduler = scheduler,
                       .pipeline = pipeline,
                       .rules = rules,
                       .workload = workload,
                       .acceptance = acceptance,
                       .recording = recording,
                       .requests = gl_alloc(workload->list.count, sizeof(open_request))};
    STAILQ_INIT(&self.steps);
    gl_status status = run(&self, err);
    if (status != GL_OK)
        gl_scheduler_fail_all(scheduler, err);
    while (!STAILQ_EMPTY(&self.steps))
        free_step(&self, take_oldest(&self));
    gl_engine_status counts = gl_scheduler_status(scheduler);
    recording->drafts = (gl_draft_counts){counts.drafted_tokens, counts.accepted_tokens};
    free(self.requests);
    return status;
}
