#include "worker/step/token_step.h"

#include <stdlib.h>

#include "base/memory.h"
#include "model/cost/costs.h"

gl_status gl_token_step_init(gl_token_step *self, const gl_worker_context *ctx, const void *weights,
                             const gl_table_shard *shard, gl_stage_io *stage_io, gl_error *err) {
    size_t rows = ctx->plan.rows, row_bytes = ctx->model->info.stream_width * sizeof(float);
    *self = (gl_token_step){.ctx = ctx,
                            .weights = weights,
                            .shard = shard,
                            .stage_io = stage_io,
                            .graphs = gl_alloc(rows + 1, sizeof *self->graphs)};
    GL_TRY(ctx->device->allocate(ctx->device, rows * row_bytes, (void **)&self->x, err));
    GL_TRY(gl_step_input_init(&self->input, ctx, err));
    if (ctx->tables.count > 0)
        GL_TRY(gl_table_reader_init(&self->table_reader, ctx, shard, err));
    if (ctx->plan.draft_layer)
        GL_TRY(gl_draft_runner_init(&self->draft_runner, ctx, weights, err));
    return ctx->plan.head ? gl_sampler_init(&self->sampler, ctx, err) : GL_OK;
}

gl_status gl_token_step_allocate(gl_token_step *self, const gl_start_message *sizes,
                                 gl_error *err) {
    const gl_worker_context *ctx = self->ctx;
    self->cache_pages = sizes->kv_pages;
    gl_cache_cost cost = gl_worker_cache_cost(ctx->model, ctx->device->dtype, &ctx->plan);
    if ((cost.kv_bytes > 0 && sizes->kv_pages == 0) ||
        (cost.state_bytes > 0 && sizes->state_slots == 0))
        return gl_fail(err, GL_INTERNAL, "a stage cannot start with %u pages and %u state slots",
                       sizes->kv_pages, sizes->state_slots);
    size_t bytes = cost.kv_bytes * self->cache_pages * GL_PAGE_TOKENS;
    if (bytes > 0 && ctx->device->allocate(ctx->device, bytes, &self->cache, err) != GL_OK)
        return gl_fail_within(err, "the KV cache");
    return gl_state_pool_init(&self->states, ctx, sizes->state_slots, cost.state_bytes, err);
}

void gl_token_step_free(gl_token_step *self) {
    gl_state_pool_free(&self->states);
    gl_draft_runner_free(&self->draft_runner);
    gl_sampler_free(&self->sampler);
    gl_step_input_free(&self->input);
    gl_table_reader_free(&self->table_reader);
    free(self->graphs);
}

/* Returns whether the table rows are left until the pass comes to them, so that a GPU runs the
 * layers before meanwhile. They then travel on the table stream, so the server must not use it. */
static bool fetches_late(const gl_token_step *self) {
    const gl_worker_context *ctx = self->ctx;
    return ctx->tables.count > 0 && ctx->device->kind == GL_DEVICE_CUDA &&
           !self->input.shape.padded && !self->shard->gathered &&
           ctx->model->info.table_layers[ctx->tables.first] > ctx->plan.first_layer;
}

/* Uploads the bytes [first, end) of the step's arrays. */
static void upload_input(const gl_token_step *self, gl_stream stream, size_t first, size_t end) {
    gl_device *device = self->ctx->device;
    if (first < end)
        device->upload(device, stream, self->input.uploaded + first, self->input.pinned + first,
                       end - first);
}

static size_t table_index_bytes(const gl_step_input *input) {
    return (size_t)((char *)input->host.tokens - input->pinned);
}

/* Brings the table rows to the device, after the first `input_bytes` of the step's arrays. Those go
 * first so that they travel while the host waits for rows from other workers. */
static gl_status fetch_rows(gl_token_step *self, const gl_step_message *step, gl_stream stream,
                            size_t input_bytes, gl_error *err) {
    const gl_worker_context *ctx = self->ctx;
    gl_step_timer_wait(ctx->timer, GL_WAIT_TABLE, GL_STREAM_MAIN);
    gl_table_reader_locate(&self->table_reader, step->lanes[ctx->plan.lane], self->input.shape.rows,
                           self->input.host.table_index);
    upload_input(self, stream, 0, input_bytes);
    GL_TRY(gl_table_reader_fetch(&self->table_reader, step, stream, err));
    if (stream != GL_STREAM_MAIN)
        ctx->device->order(ctx->device, stream, GL_STREAM_MAIN);
    gl_step_timer_resume(ctx->timer, GL_WAIT_TABLE, GL_STREAM_MAIN);
    return GL_OK;
}

typedef struct {
    gl_token_step *self;
    const gl_step_message *step;
    gl_error failure;
} late_fetch;

/* After a failure the pass goes on with stale rows, which the index still keeps within their
 * buffer. Other lanes thus get their exchanges, and the step fails before its results go on. */
static void fetch_late(void *context) {
    late_fetch *fetch = context;
    gl_device *device = fetch->self->ctx->device;
    if (fetch_rows(fetch->self, fetch->step, GL_STREAM_TABLE,
                   table_index_bytes(&fetch->self->input), &fetch->failure) != GL_OK)
        device->order(device, GL_STREAM_TABLE, GL_STREAM_MAIN);
}

/* Checks the step, and queues the upload of its inputs and of any table rows that are due. */
static gl_status upload_step(gl_token_step *self, const gl_step_message *step, gl_error *err) {
    const gl_worker_context *ctx = self->ctx;
    gl_step_input *input = &self->input;
    GL_TRY(gl_context_check_step(ctx, step, err));
    GL_TRY(gl_state_pool_check(&self->states, step->lanes[ctx->plan.lane], err));
    GL_TRY(gl_step_input_fill(input, step, self->cache_pages, err));
    if (ctx->plan.draft_layer)
        gl_draft_runner_upload(&self->draft_runner, step, input);
    if (ctx->tables.count > 0 && !fetches_late(self))
        return fetch_rows(self, step, GL_STREAM_MAIN, input->bytes, err);
    upload_input(self, GL_STREAM_MAIN, table_index_bytes(input), input->bytes);
    return GL_OK;
}

/* A decode step gives the pass no spans, since those would differ from one replay to the next. */
static gl_pass describe_pass(gl_token_step *self, const gl_lane_message *lane, late_fetch *late) {
    const gl_worker_context *ctx = self->ctx;
    const gl_step_input *input = &self->input;
    bool decode = input->shape.decode;
    gl_pass pass = {.device = ctx->device,
                    .links = self->stage_io->links,
                    .batch = {.rows = input->shape.rows,
                              .positions = input->device.positions,
                              .page_starts = input->device.page_starts,
                              .pages = input->device.lists,
                              .state_slots = input->device.state_slots,
                              .spans = decode ? NULL : input->spans,
                              .span_count = decode ? 0 : (uint32_t)lane->n_spans,
                              .span_rows = input->shape.span_rows},
                    .lane_rows = input->shape.lane_rows,
                    .padded = input->shape.padded,
                    .expert_loads = ctx->expert_loads,
                    .x = self->x,
                    .cache = self->cache,
                    .cache_pages = self->cache_pages,
                    .loras = input->shape.has_lora ? input->device.loras : NULL,
                    .host_loras = input->shape.has_lora ? input->host.loras : NULL,
                    .tokens = input->device.tokens,
                    .tables = {.model = ctx->model,
                               .rows = self->shard->device_rows,
                               .index = input->device.table_index,
                               .first_table = ctx->tables.first,
                               .tokens = input->shape.rows,
                               .fetch = late ? fetch_late : NULL,
                               .context = late}};
    gl_state_pool_attach(&self->states, lane, &pass);
    return pass;
}

static void queue_sampling(gl_token_step *self, const gl_pass *pass) {
    gl_sampler_queue(&self->sampler, self->weights, pass, &self->input);
    if (self->ctx->plan.draft_layer)
        gl_draft_runner_follow(&self->draft_runner, pass, self->sampler.on_device);
}

/* Queues the forward pass and, on the last stage, any sampling that needs no masks. It reads
 * nothing back from the device, so it can be recorded as a graph. */
static void queue_compute(gl_token_step *self, const gl_lane_message *lane, late_fetch *late) {
    gl_pass pass = describe_pass(self, lane, late);
    self->ctx->model->family->forward(self->weights, &pass);
    if (self->ctx->plan.head && !self->input.shape.awaits_masks)
        queue_sampling(self, &pass);
}

/* Waits for the masks, and queues the sampling. If the worker is told to stop instead, nobody will
 * read the result, but its peers still need it to finish the step. */
static gl_status sample_with_masks(gl_token_step *self, const gl_lane_message *lane,
                                   gl_error *err) {
    gl_step_input *input = &self->input;
    const gl_to_worker *next;
    GL_TRY(gl_inbox_peek(self->ctx->inbox, &next, err));
    if (next->kind_case == GL_FOR_WORKER(STOP))
        memset(input->host.masks, 0xFF, input->mask_bytes);
    else if (next->kind_case != GL_FOR_WORKER(MASKS) || next->masks->words.len != input->mask_bytes)
        return gl_fail(err, GL_INTERNAL, "a step is not followed by its masks");
    else if (input->mask_bytes > 0)
        memcpy(input->host.masks, next->masks->words.data, input->mask_bytes);
    upload_input(self, GL_STREAM_MAIN, input->bytes, input->bytes + input->mask_bytes);
    gl_pass pass = describe_pass(self, lane, NULL);
    if (input->shape.padded) /* see queue_guesses */
        pass.links = gl_step_timer_unwatched(self->ctx->timer);
    queue_sampling(self, &pass);
    return GL_OK;
}

/* The timer's marks are numbered through a step, which a second graph cannot know when it is
 * recorded. So the exchanges of that graph count as computing. */
static void queue_guesses(gl_token_step *self) {
    gl_links *links = self->draft_runner.padded ? gl_step_timer_unwatched(self->ctx->timer)
                                                : self->stage_io->links;
    gl_pass caches = {.device = self->ctx->device,
                      .links = links,
                      .cache = self->cache,
                      .cache_pages = self->cache_pages,
                      .state = self->states.state};
    gl_draft_runner_guess(&self->draft_runner, &caches, &self->input);
}

/* Records the graph for this shape the first time that it is met. */
static void replay_compute(gl_token_step *self, const gl_lane_message *lane) {
    gl_device *device = self->ctx->device;
    const gl_step_shape *shape = &self->input.shape;
    gl_graph **graph =
        &self->graphs[shape->rows][shape->span_rows][shape->has_lora][shape->awaits_masks];
    if (!*graph) {
        device->begin_graph(device);
        queue_compute(self, lane, NULL);
        *graph = device->end_graph(device);
    }
    device->replay(device, *graph);
}

/* Runs one step. Nearly all of it is queued on the main stream, in this order.
 *
 * 1. The inputs and the table rows are uploaded, and snapshots of recurrent state are restored.
 * None of that needs the stage before, so it is done while that stage still computes.
 *
 * 2. The host waits until the table server has finished with the device for this step. That must
 * come before the first transfer; see gl_table_shard_await_gather.
 *
 * 3. The activations are received from the stage before.
 *
 * 4. The layers run, with their expert exchanges, and the last stage samples, once it has any
 * masks. Table rows that the first layer does not read may be fetched only here; see fetches_late.
 * A draft layer then guesses the next step's drafts.
 *
 * 5. Snapshots that fall among drafts or at the end of a span are saved, and the activations are
 * sent on. The send is not waited for.
 *
 * Then the host waits for the stream, which is where a failure of the device or a peer shows, and
 * the last stage reads out the result. */
gl_status gl_token_step_run(gl_token_step *self, const gl_step_message *step,
                            gl_step_result **result, gl_error *err) {
    const gl_stage_plan *plan = &self->ctx->plan;
    GL_TRY(upload_step(self, step, err));
    const gl_lane_message *lane = step->lanes[plan->lane];
    gl_state_pool_restore(&self->states, lane);
    GL_TRY(gl_table_shard_await_gather(self->shard, err));
    gl_stage_io_receive(self->stage_io, self->x, self->input.shape.rows);
    late_fetch late = {self, step, .failure.status = GL_OK};
    if (self->input.shape.padded)
        replay_compute(self, lane);
    else
        queue_compute(self, lane, fetches_late(self) ? &late : NULL);
    if (self->input.shape.awaits_masks)
        GL_TRY(sample_with_masks(self, lane, err));
    if (plan->draft_layer)
        queue_guesses(self);
    if (late.failure.status != GL_OK) {
        *err = late.failure;
        return err->status;
    }
    gl_state_pool_save(&self->states, lane);
    if (!plan->head)
        gl_stage_io_send(self->stage_io, self->x, self->input.shape.rows);
    GL_TRY(self->stage_io->links->finish(self->stage_io->links, GL_STREAM_MAIN, err));
    if (plan->head) {
        gl_sampler_collect(&self->sampler, step, self->input.shape.decode);
        if (plan->draft_layer)
            gl_draft_runner_collect(&self->draft_runner, lane, &self->sampler.result);
        *result = &self->sampler.result;
    }
    return GL_OK;
}
