/* The draft layer's row at position p takes the trunk's state at p and the token at p + 1, and
 * guesses the token at p + 2. It is a single layer, so what it caches of a row depends on that
 * row's inputs alone. Every row of a step therefore goes only as far as the cache, and the rest of
 * the layer runs on one row for each span that wants drafts: the last that was accepted.
 *
 * Each later row of a chain takes the state and the guess of the row before. Those rows are cached
 * too, as are the rows of rejected drafts, and the sequence's next span overwrites both kinds. */
#include "worker/step/draft_runner.h"

#include <stdlib.h>

#include "base/log.h"
#include "base/memory.h"

static const gl_draft_source PADDING = {.row = -1};

/* A guess is drawn with the settings and the random number that will verify it, so that it follows
 * the trunk through a toss-up. But the two draws seldom meet on an unlikely token, whose share of
 * the random numbers is narrower than the layer's error. So the temperature is scaled by this. */
static const float COOLING = 0.6F;
/* That thins the tail about as much as a top_p from here up would, and saves finding its cut. */
static const float WIDE_TOP_P = 0.8F;

/* Places the arrays from `base` on. Those that follow `sampling` start at a multiple of 16. */
static gl_draft_inputs lay_out(void *base, size_t most_chains) {
    size_t room = GL_ROUND_UP(most_chains, 4);
    uintptr_t sampling = (uintptr_t)base + 2 * room * sizeof(int32_t);
    uintptr_t links = sampling + room * sizeof(gl_sampling);
    return (gl_draft_inputs){
        base, (int32_t *)((uintptr_t)base + room * sizeof(int32_t)), (gl_sampling *)sampling,
        (gl_draft_source *)links,
        (gl_draft_source *)(links + GL_MAX_DRAFTS * room * sizeof(gl_draft_source))};
}

static gl_status allocate_rows(gl_device *device, size_t count, gl_draft_rows *rows,
                               gl_error *err) {
    GL_TRY(device->allocate(device, count * sizeof(int32_t), (void **)&rows->followed, err));
    GL_TRY(device->allocate(device, count * sizeof(int32_t), (void **)&rows->tokens, err));
    return device->allocate(device, count * sizeof(int32_t), (void **)&rows->positions, err);
}

gl_status gl_draft_runner_init(gl_draft_runner *runner, const gl_worker_context *ctx,
                               const void *weights, gl_error *err) {
    gl_device *device = ctx->device;
    /* With a multiple of 4, each pass's part of an array is aligned. */
    size_t most = GL_ROUND_UP(GL_MIN(ctx->setup->max_sequences, ctx->plan.rows), 4);
    size_t guesses = GL_MAX_DRAFTS * most;
    *runner = (gl_draft_runner){.ctx = ctx,
                                .weights = weights,
                                .most_chains = (uint32_t)most,
                                .padded = ctx->setup->graphs && device->begin_graph,
                                .traced = getenv("GRAMLINE_TRACE_DRAFTS") && ctx->plan.tp_rank == 0,
                                .graphs = gl_alloc(most + 1, sizeof *runner->graphs),
                                .drafts = gl_alloc(guesses, sizeof *runner->drafts),
                                .logprobs = gl_alloc(guesses, sizeof *runner->logprobs),
                                .chains = gl_alloc(most, sizeof *runner->chains)};
    size_t bytes = (uintptr_t)lay_out(NULL, most).rows + ctx->plan.rows * sizeof(gl_draft_source);
    void *pinned, *uploaded;
    GL_TRY(device->allocate_pinned(device, bytes, &pinned, err));
    GL_TRY(device->allocate(device, bytes, &uploaded, err));
    runner->host = lay_out(pinned, most);
    runner->device = lay_out(uploaded, most);
    GL_TRY(allocate_rows(device, ctx->plan.rows, &runner->step_rows, err));
    GL_TRY(allocate_rows(device, guesses, &runner->chain_rows, err));
    GL_TRY(device->allocate(device, most * ctx->model->info.stream_width * sizeof(float),
                            (void **)&runner->x, err));
    GL_TRY(device->allocate(device, guesses * sizeof(gl_sample), (void **)&runner->guesses, err));
    return device->allocate_pinned(device, guesses * sizeof(gl_sample),
                                   (void **)&runner->pinned_guesses, err);
}

void gl_draft_runner_free(gl_draft_runner *runner) {
    free(runner->graphs);
    free(runner->drafts);
    free(runner->logprobs);
    free(runner->chains);
}

/* If the layer has experts, all lanes must join each exchange, and so each counts the others' rows
 * too. Otherwise a lane goes its own way. */
static void count_passes(gl_draft_runner *runner, const gl_step_message *step,
                         const gl_step_shape *shape) {
    const gl_stage_plan *plan = &runner->ctx->plan;
    uint32_t most = 0, limit = GL_MIN(runner->most_chains, plan->rows);
    runner->passes = 0;
    for (uint32_t lane = 0; lane < plan->lanes; lane++) {
        for (size_t pass = 0; pass < GL_MAX_DRAFTS; pass++)
            runner->lane_rows[pass][lane] = 0;
        if (lane != plan->lane && runner->ctx->model->info.draft_experts == 0)
            continue;
        for (size_t i = 0; i < step->lanes[lane]->n_spans; i++) {
            uint32_t wanted = step->lanes[lane]->spans[i]->next_drafts;
            runner->passes = GL_MAX(runner->passes, wanted);
            for (size_t pass = 0; pass < wanted; pass++)
                runner->lane_rows[pass][lane]++;
        }
        most = GL_MAX(most, runner->lane_rows[0][lane]);
    }
    for (size_t pass = 0; runner->padded && pass < runner->passes; pass++)
        for (uint32_t lane = 0; lane < plan->lanes; lane++)
            runner->lane_rows[pass][lane] = GL_MIN(gl_bucket_of(most), limit);
    runner->starts = shape->padded ? GL_MIN(shape->rows, limit) : runner->lane_rows[0][plan->lane];
}

static void number_chains(gl_draft_runner *runner, const gl_lane_message *lane) {
    uint32_t next = 0;
    for (uint32_t length = runner->passes; length > 0; length--)
        for (size_t i = 0; i < lane->n_spans; i++)
            if (lane->spans[i]->next_drafts == length)
                runner->chains[i] = next++;
}

static void pad_chains(const gl_draft_runner *runner) {
    const gl_draft_inputs *host = &runner->host;
    for (size_t chain = 0; chain < runner->starts; chain++) {
        host->page_starts[chain] = host->state_slots[chain] = 0;
        host->sampling[chain] = (gl_sampling){.params = gl_neutral_sampling()};
        for (size_t pass = 0; pass < GL_MAX(runner->passes, 1); pass++)
            host->links[pass * runner->most_chains + chain] = PADDING;
    }
}

/* A guess has no masks or biases, since those hold only for the span's own rows.
 *
 * The step's lists lie at another address for each shape. So a chain counts from the start of their
 * buffer instead, and its graph serves every shape. */
static void add_chain(const gl_draft_runner *runner, const gl_step_input *input, uint32_t chain,
                      const gl_span_message *span, gl_draft_source start) {
    const gl_draft_inputs *host = &runner->host;
    uint32_t skipped = (uint32_t)((char *)input->host.lists - input->pinned);
    host->page_starts[chain] =
        input->host.page_starts[start.row] + (int32_t)(skipped / sizeof(int32_t));
    host->state_slots[chain] = input->host.state_slots[start.row];
    const gl_sampling *rule = &input->host.sampling[start.sample];
    uint32_t skipped_tokens = skipped / sizeof(gl_seen_token);
    host->sampling[chain] = (gl_sampling){.forced_token = -1,
                                          .params = rule->params,
                                          .seen_start = rule->seen_start + skipped_tokens,
                                          .seen_count = rule->seen_count,
                                          .own_seen_start = rule->own_seen_start + skipped_tokens,
                                          .own_seen_count = rule->own_seen_count};
    gl_sampling_params *params = &host->sampling[chain].params;
    params->temperature *= COOLING;
    params->top_p = params->top_p < WIDE_TOP_P ? params->top_p : 1;
    host->links[chain] = start;
    for (size_t pass = 1; pass < span->next_drafts; pass++)
        host->links[pass * runner->most_chains + chain] =
            (gl_draft_source){.row = (int32_t)chain, .sample = (int32_t)chain, .seed = start.seed};
}

static void upload_between(const gl_draft_runner *runner, void *to, const void *first,
                           const void *end) {
    gl_device *device = runner->ctx->device;
    device->upload(device, GL_STREAM_MAIN, to, first, (size_t)((char *)end - (char *)first));
}

void gl_draft_runner_upload(gl_draft_runner *runner, const gl_step_message *step,
                            const gl_step_input *input) {
    const gl_lane_message *lane = step->lanes[runner->ctx->plan.lane];
    const gl_draft_inputs *host = &runner->host;
    count_passes(runner, step, &input->shape);
    number_chains(runner, lane);
    pad_chains(runner);
    int32_t row = 0, sample = 0;
    for (size_t i = 0; i < lane->n_spans; i++) {
        const gl_span_message *span = lane->spans[i];
        size_t given = span->n_tokens - gl_sampled_rows(span);
        for (size_t j = 1; j <= given; j++, row++)
            host->rows[row] = (gl_draft_source){
                .row = row,
                .sample = -1,
                .token = j < span->n_tokens ? span->tokens[j] : (int32_t)span->next_token};
        sample += (int32_t)span->n_scored_tokens + (input->shape.decode && !span->sampling);
        if (span->next_drafts > 0)
            add_chain(runner, input, runner->chains[i], span,
                      (gl_draft_source){row, span->drafts, sample, .seed = span->sampling->seed});
        for (size_t j = given; j < span->n_tokens; j++, row++)
            host->rows[row] = (gl_draft_source){.row = row, .sample = sample++};
    }
    while ((uint32_t)row < input->shape.rows)
        host->rows[row++] = PADDING;
    if (row > 0)
        upload_between(runner, runner->device.rows, host->rows, host->rows + row);
    if (runner->starts > 0)
        upload_between(runner, runner->device.page_starts, host->page_starts,
                       host->links + (size_t)GL_MAX(runner->passes, 1) * runner->most_chains);
}

static gl_accept_drafts_op rows_of_pass(const gl_draft_runner *runner, size_t pass, uint32_t rows) {
    size_t first = pass * runner->most_chains;
    return (gl_accept_drafts_op){.followed = runner->chain_rows.followed + first,
                                 .tokens = runner->chain_rows.tokens + first,
                                 .positions = runner->chain_rows.positions + first,
                                 .sampling = runner->device.sampling,
                                 .sources = runner->device.links + first,
                                 .rows = rows};
}

void gl_draft_runner_follow(const gl_draft_runner *runner, const gl_pass *pass,
                            const gl_sample *samples) {
    gl_device *device = pass->device;
    const gl_model *model = runner->ctx->model;
    gl_accept_drafts_op starts = rows_of_pass(runner, 0, runner->starts);
    gl_accept_drafts_op all = {.followed = runner->step_rows.followed,
                               .tokens = runner->step_rows.tokens,
                               .positions = runner->step_rows.positions,
                               .sources = runner->device.rows,
                               .rows = pass->batch.rows};
    starts.earlier_tokens = all.earlier_tokens = pass->tokens;
    starts.earlier_positions = all.earlier_positions = pass->batch.positions;
    starts.samples = all.samples = samples;
    device->accept_drafts(device, GL_STREAM_MAIN, &starts);
    device->gather(device, GL_STREAM_MAIN,
                   &(gl_gather_op){.out = runner->x,
                                   .table = pass->x,
                                   .index = starts.followed,
                                   .out_dtype = GL_F32,
                                   .table_dtype = GL_F32,
                                   .rows = starts.rows,
                                   .width = model->info.stream_width,
                                   .scale = 1});
    device->accept_drafts(device, GL_STREAM_MAIN, &all);
    gl_pass shifted = *pass;
    shifted.tokens = all.tokens;
    shifted.loras = shifted.host_loras = NULL;
    model->family->draft->fill_cache(runner->weights, &shifted);
}

static void sample_guesses(const gl_draft_runner *runner, const gl_pass *pass, size_t first_guess,
                           const void *lists) {
    gl_device *device = pass->device;
    const gl_model *model = runner->ctx->model;
    uint32_t rows = pass->batch.rows;
    for (uint32_t first = 0; first < rows; first += GL_MAX_LOGIT_ROWS) {
        uint32_t count = GL_MIN(rows - first, GL_MAX_LOGIT_ROWS);
        float *logits = model->family->draft->logits(runner->weights, pass, first, count);
        device->sample(device, GL_STREAM_MAIN,
                       &(gl_sample_op){.samples = runner->guesses + first_guess + first,
                                       .logits = logits,
                                       .sampling = runner->device.sampling + first,
                                       .seen = lists,
                                       .rows = count,
                                       .vocab = model->info.vocab});
    }
}

static void queue_chains(const gl_draft_runner *runner, const gl_pass *trunk, const void *lists) {
    gl_device *device = trunk->device;
    size_t most = runner->most_chains, sampled = 0;
    for (size_t number = 0; number < runner->passes; number++) {
        const uint32_t *lane_rows = runner->lane_rows[number];
        gl_accept_drafts_op op = rows_of_pass(runner, number, lane_rows[runner->ctx->plan.lane]);
        if (number > 0) {
            op.earlier_positions = op.positions - most;
            op.samples = runner->guesses + (number - 1) * most;
            op.advance = 1;
            device->accept_drafts(device, GL_STREAM_MAIN, &op);
        }
        gl_pass pass = {.device = device,
                        .links = trunk->links,
                        .batch = {.rows = op.rows,
                                  .positions = op.positions,
                                  .page_starts = runner->device.page_starts,
                                  .pages = lists,
                                  .state_slots = runner->device.state_slots},
                        .lane_rows = lane_rows,
                        .padded = runner->padded,
                        .x = runner->x,
                        .cache = trunk->cache,
                        .cache_pages = trunk->cache_pages,
                        .state = trunk->state,
                        .tokens = op.tokens};
        runner->ctx->model->family->draft->forward(runner->weights, &pass, number > 0);
        sample_guesses(runner, &pass, number * most, lists);
        sampled = op.rows > 0 ? number * most + op.rows : sampled;
    }
    if (sampled > 0)
        device->download(device, GL_STREAM_MAIN, runner->pinned_guesses, runner->guesses,
                         sampled * sizeof(gl_sample));
}

void gl_draft_runner_guess(gl_draft_runner *runner, const gl_pass *pass,
                           const gl_step_input *input) {
    gl_device *device = pass->device;
    if (!runner->padded || runner->passes == 0) {
        queue_chains(runner, pass, input->uploaded);
        return;
    }
    gl_graph **graph = &runner->graphs[runner->lane_rows[0][0]][runner->passes];
    if (!*graph) {
        device->begin_graph(device);
        queue_chains(runner, pass, input->uploaded);
        *graph = device->end_graph(device);
    }
    device->replay(device, *graph);
}

void gl_draft_runner_collect(const gl_draft_runner *runner, const gl_lane_message *lane,
                             gl_step_result *result) {
    size_t count = 0;
    for (size_t i = 0; i < lane->n_spans; i++) {
        const gl_span_message *span = lane->spans[i];
        for (size_t pass = 0; pass < span->next_drafts; pass++, count++) {
            const gl_sample *guess =
                &runner->pinned_guesses[pass * runner->most_chains + runner->chains[i]];
            runner->drafts[count] = guess->token;
            runner->logprobs[count] = guess->logprob;
            if (runner->traced)
                gl_log("after %zu tokens and %u drafts, guess %zu is %d, of log-probability %.9g",
                       span->first_position + span->n_tokens - span->drafts, span->drafts, pass,
                       guess->token, guess->logprob);
        }
    }
    result->drafts = runner->drafts;
    result->draft_logprobs = runner->logprobs;
    result->n_drafts = result->n_draft_logprobs = count;
}
