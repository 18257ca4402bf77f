#include "worker/step/token_step.h"

#include <stdlib.h>

#include "base/memory.h"

gl_status gl_token_step_init(gl_token_step *self, const gl_cell *cell, const void *weights,
                             const gl_table_shard *shard, gl_relay *relay, gl_error *err) {
    size_t rows = cell->plan.rows, row_bytes = cell->model->info.stream_width * sizeof(float);
    *self = (gl_token_step){.cell = cell,
                            .weights = weights,
                            .shard = shard,
                            .relay = relay,
                            .graphs = gl_alloc(rows + 1, sizeof *self->graphs)};
    GL_TRY(cell->device->allocate(cell->device, rows * row_bytes, (void **)&self->x, err));
    GL_TRY(gl_step_input_init(&self->input, cell, err));
    if (cell->tables.count > 0)
        GL_TRY(gl_table_reader_init(&self->table_reader, cell, shard, err));
    return cell->plan.head ? gl_sampler_init(&self->sampler, cell, err) : GL_OK;
}

gl_status gl_token_step_allocate(gl_token_step *self, const gl_start_message *sizes,
                                 gl_error *err) {
    const gl_cell *cell = self->cell;
    self->cache_pages = sizes->kv_pages;
    gl_cache_cost cost = gl_model_cache_cost(cell->model, cell->device->dtype,
                                             cell->plan.first_layer, cell->plan.end_layer);
    if ((cost.kv_bytes > 0 && sizes->kv_pages == 0) ||
        (cost.state_bytes > 0 && sizes->state_slots == 0))
        return gl_fail(err, GL_INTERNAL, "a stage cannot start with %u pages and %u state slots",
                       sizes->kv_pages, sizes->state_slots);
    size_t bytes = cost.kv_bytes * self->cache_pages * GL_PAGE_TOKENS;
    if (bytes > 0 && cell->device->allocate(cell->device, bytes, &self->cache, err) != GL_OK)
        return gl_fail_within(err, "the KV cache");
    return gl_state_pool_init(&self->states, cell, sizes->state_slots, cost.state_bytes, err);
}

void gl_token_step_free(gl_token_step *self) {
    gl_state_pool_free(&self->states);
    gl_sampler_free(&self->sampler);
    gl_step_input_free(&self->input);
    gl_table_reader_free(&self->table_reader);
    free(self->graphs);
}

static gl_status upload_step(gl_token_step *self, const gl_step_message *step, gl_error *err) {
    const gl_cell *cell = self->cell;
    gl_step_input *input = &self->input;
    GL_TRY(gl_cell_check_step(cell, step, err));
    GL_TRY(gl_state_pool_check(&self->states, step->lanes[cell->plan.lane], err));
    GL_TRY(gl_step_input_fill(input, step, self->cache_pages, err));
    if (cell->tables.count > 0)
        gl_table_reader_locate(&self->table_reader, step->lanes[cell->plan.lane], input->shape.rows,
                               input->host.table_index);
    if (input->bytes > 0)
        cell->device->upload(cell->device, GL_STREAM_MAIN, input->uploaded, input->pinned,
                             input->bytes);
    if (cell->tables.count == 0)
        return GL_OK;
    gl_step_timer_wait(cell->timer, GL_WAIT_TABLE, GL_STREAM_MAIN);
    GL_TRY(gl_table_reader_fetch(&self->table_reader, step, err));
    gl_step_timer_resume(cell->timer, GL_WAIT_TABLE, GL_STREAM_MAIN);
    return GL_OK;
}

static void queue_compute(gl_token_step *self, const gl_lane_message *lane) {
    const gl_cell *cell = self->cell;
    const gl_step_input *input = &self->input;
    bool decode = input->shape.decode;
    gl_pass pass = {.device = cell->device,
                    .links = self->relay->links,
                    .batch = {.rows = input->shape.rows,
                              .positions = input->device.positions,
                              .page_starts = input->device.page_starts,
                              .pages = input->device.lists,
                              .state_slots = input->device.state_slots,
                              .spans = decode ? NULL : input->spans,
                              .span_count = decode ? 0 : (uint32_t)lane->n_spans},
                    .lane_rows = input->shape.lane_rows,
                    .x = self->x,
                    .cache = self->cache,
                    .cache_pages = self->cache_pages,
                    .adapters = input->shape.adapted ? input->device.adapters : NULL,
                    .host_adapters = input->shape.adapted ? input->host.adapters : NULL,
                    .tokens = input->device.tokens,
                    .tables = {.model = cell->model,
                               .rows = self->shard->device_rows,
                               .index = input->device.table_index,
                               .first_table = cell->tables.first,
                               .tokens = input->shape.rows}};
    gl_state_pool_attach(&self->states, lane, &pass);
    cell->model->family->forward(self->weights, &pass);
    if (cell->plan.head)
        gl_sampler_queue(&self->sampler, self->weights, input);
}

static bool can_replay(const gl_token_step *self) {
    const gl_step_shape *shape = &self->input.shape;
    return shape->padded && !(shape->adapted && self->cell->model->info.split_by_adapter);
}

static void replay_compute(gl_token_step *self, const gl_lane_message *lane) {
    gl_device *device = self->cell->device;
    gl_graph **graph = &self->graphs[self->input.shape.rows][self->input.shape.adapted];
    if (!*graph) {
        device->begin_graph(device);
        queue_compute(self, lane);
        *graph = device->end_graph(device);
    }
    device->replay(device, *graph);
}

gl_status gl_token_step_run(gl_token_step *self, const gl_step_message *step,
                            Gramline__Control__StepResult **result, gl_error *err) {
    const gl_stage_plan *plan = &self->cell->plan;
    GL_TRY(upload_step(self, step, err));
    const gl_lane_message *lane = step->lanes[plan->lane];
    gl_state_pool_restore(&self->states, lane);
    GL_TRY(gl_table_shard_await_gather(self->shard, err));
    gl_relay_receive(self->relay, self->x, self->input.shape.rows);
    if (can_replay(self))
        replay_compute(self, lane);
    else
        queue_compute(self, lane);
    gl_state_pool_save(&self->states, lane);
    if (!plan->head)
        gl_relay_send(self->relay, self->x, self->input.shape.rows);
    GL_TRY(self->relay->links->finish(self->relay->links, GL_STREAM_MAIN, err));
    if (plan->head) {
        gl_sampler_collect(&self->sampler, step, self->input.shape.decode);
        *result = &self->sampler.result;
    }
    return GL_OK;
}
