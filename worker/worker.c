#include "worker/worker.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/host/build.h"
#include "base/host/free_memory.h"
#include "base/memory.h"
#include "model/fingerprint.h"
#include "proto/rpc/rpc.h"
#include "worker/expert_counter.h"
#include "worker/stage.h"
#include "worker/step/followers.h"
#include "worker/tables/server.h"

typedef struct {
    gl_control *control;
    gl_usage *usage;
    gl_inbox *inbox;
    gl_setup_message *setup;
    gl_device_options device_options;
    gl_model *model;
    gl_fingerprint files;
    gl_worker_context ctx;
    gl_expert_counter experts;
    gl_stage *stage;
    gl_table_server *table_server;
    gl_followers followers;
    bool started;
} worker;

static gl_status open_device(worker *self, gl_device_options options, gl_error *err) {
    gl_worker_context *ctx = &self->ctx;
    gl_worker_place place = gl_job_place(ctx->job);
    options.host_rank = place.host_rank;
    options.host_workers = place.host_workers;
    ctx->rank = place.rank;
    ctx->threads = options.threads;
    self->device_options = options;
    GL_TRY(gl_device_open(&options, &ctx->device, err));

    Gramline__Control__Hello hello = GRAMLINE__CONTROL__HELLO__INIT;
    hello.device_kind = ctx->device->kind;
    hello.device_name = ctx->device->name;
    hello.device_free_bytes = ctx->device->free_bytes(ctx->device);
    hello.host_free_bytes = gl_host_free_bytes();
    gl_build_id module = gl_find_build_id("libgramline-cuda");
    hello.cuda_build = module.text;
    hello.threads = options.threads;
    return gl_control_send(self->control, GL_TO_COORDINATOR(HELLO, hello, &hello), err);
}

static gl_status open_model(const gl_setup_message *setup, gl_model **out, gl_error *err) {
    gl_model_options options = {.random_weights = setup->random_weights,
                                .quantize = (gl_quantize)setup->quantize,
                                .fp8_activations = setup->fp8_activations,
                                .draft_layer = setup->draft_layer,
                                .lora_count = GL_MIN(setup->n_loras, GL_MAX_LORAS)};
    for (uint32_t i = 0; i < options.lora_count; i++)
        options.loras[i] = (gl_lora_place){setup->loras[i]->name, setup->loras[i]->folder};
    return gl_model_open(setup->model, &options, out, err);
}

/* Fails unless this host's copy of the model's files matches the coordinator's. */
static gl_status compare_files(worker *self, const gl_setup_message *setup, gl_error *err) {
    gl_fingerprint theirs = {gl_alloc(setup->n_files, sizeof *theirs.files), setup->n_files};
    for (size_t i = 0; i < theirs.count; i++) {
        const Gramline__Control__ModelFile *file = setup->files[i];
        theirs.files[i] = (gl_model_file){file->path, file->part, file->digest,
                                          .stamp = {file->version, file->change}};
    }
    gl_status status = gl_fingerprint_take(self->model, &theirs, &self->files, err);
    if (status == GL_OK)
        status = gl_fingerprint_compare(&self->files, &theirs, err);
    free(theirs.files);
    return status;
}

/* Each instruction set rounds in its own way, so all workers take the one that all of them have. */
static gl_status adopt_cpu_path(worker *self, const char *path, gl_error *err) {
    gl_device **device = &self->ctx.device;
    if ((*device)->kind != GL_DEVICE_CPU || !*path || strcmp(path, (*device)->name) == 0)
        return GL_OK;
    gl_device_options options = self->device_options;
    options.kind = GL_DEVICE_CPU;
    options.cpu_path = path;
    (*device)->close(*device);
    return gl_device_open(&options, device, err);
}

static gl_status report_loaded(worker *self, gl_error *err) {
    Gramline__Control__ModelFile *files = gl_alloc(self->files.count, sizeof *files);
    Gramline__Control__Loaded loaded = GRAMLINE__CONTROL__LOADED__INIT;
    loaded.weight_bytes = gl_stage_weight_bytes(self->stage);
    loaded.spare_bytes = self->ctx.device->free_bytes(self->ctx.device);
    loaded.sampled_files = gl_alloc(self->files.count, sizeof *loaded.sampled_files);
    for (size_t i = 0; i < self->files.count; i++) {
        gramline__control__model_file__init(&files[i]);
        files[i].path = self->files.files[i].path;
        files[i].version = self->files.files[i].stamp.version;
        files[i].change = self->files.files[i].stamp.change;
        files[i].attributes = self->files.files[i].stamp.attributes;
        if (self->files.files[i].sampled)
            loaded.sampled_files[loaded.n_sampled_files++] = &files[i];
    }
    gl_status status =
        gl_control_send(self->control, GL_TO_COORDINATOR(LOADED, loaded, &loaded), err);
    free(loaded.sampled_files);
    free(files);
    return status;
}

static gl_status load(worker *self, const gl_setup_message *setup, gl_error *err) {
    gl_worker_context *ctx = &self->ctx;
    GL_TRY(adopt_cpu_path(self, setup->cpu_path, err));
    GL_TRY(open_model(setup, &self->model, err));
    GL_TRY(compare_files(self, setup, err));
    if (self->model->info.no_draft_layer)
        return gl_fail(err, GL_BAD_DRAFT_LAYER,
                       "its copy of %s lacks the coordinator's draft layer: %s", setup->model,
                       self->model->info.no_draft_layer);
    ctx->model = self->model;
    /* A message lives only until the next is read. */
    ctx->setup = self->setup = gl_message_copy(&setup->base);
    GL_TRY(gl_context_plan(ctx, err));
    ctx->timer = gl_step_timer_create(ctx->device, gl_stage_workers(ctx->grid));
    GL_TRY(gl_expert_counter_init(&self->experts, ctx, err));
    ctx->expert_loads = self->experts.on_device;
    self->followers = gl_followers_create(ctx->plan.lane, ctx->plan.lanes,
                                          GL_MIN(setup->max_sequences, ctx->plan.rows),
                                          self->model->info.history);
    GL_TRY(gl_stage_load(ctx, &self->stage, err));
    GL_TRY(gl_table_server_start(ctx, gl_stage_shard(self->stage), self->inbox, self->control,
                                 &self->table_server, err));
    /* A file that was written to meanwhile may have given weights of two models. */
    GL_TRY(gl_fingerprint_check_files(&self->files, err));
    return report_loaded(self, err);
}

static gl_status start(worker *self, const gl_start_message *sizes, gl_error *err) {
    GL_TRY(gl_stage_allocate_cache(self->stage, sizes, err));
    self->started = true;
    Gramline__Control__Empty ready = GRAMLINE__CONTROL__EMPTY__INIT;
    return gl_control_send(self->control, GL_TO_COORDINATOR(READY, ready, &ready), err);
}

/* Only this thread writes, so the sum need not be one atomic step. */
static void add_usage(gl_usage *usage, gl_usage_kind kind, double amount) {
    double old = usage->totals[kind];
    usage->totals[kind] = old + amount;
}

/* Adds a step to the totals that heartbeats carry to the coordinator. */
static void record_usage(worker *self, const gl_step_time *step) {
    gl_usage *usage = self->usage;
    const gl_table_shard *shard = gl_stage_shard(self->stage);
    add_usage(usage, GL_USED_STEPS, 1);
    add_usage(usage, GL_USED_COMPUTE, step->compute);
    add_usage(usage, GL_USED_RECEIVE, step->receive);
    add_usage(usage, GL_USED_TABLE, step->table);
    add_usage(usage, GL_USED_EXCHANGE, step->exchange);
    add_usage(usage, GL_USED_SEND, step->send);
    add_usage(usage, GL_USED_TABLE_ROWS, (double)step->tokens * self->ctx.tables.count);
    if (!shard->disk)
        return;
    gl_table_disk_counts disk = gl_table_disk_count(shard->disk);
    usage->totals[GL_USED_DISK_HITS] = (double)disk.hits;
    usage->totals[GL_USED_DISK_MISSES] = (double)disk.misses;
    usage->totals[GL_USED_DISK_READS] = (double)disk.reads;
    usage->totals[GL_USED_DISK_BYTES] = (double)disk.bytes;
}

/* The result is sent before the step's times are read, since the coordinator is waiting for it. */
static gl_status run_step(worker *self, const gl_step_message *step, gl_error *err) {
    gl_step_result *result = NULL;
    GL_TRY(gl_followers_complete(&self->followers, &step, err));
    gl_step_timer_begin(self->ctx.timer);
    GL_TRY(gl_stage_run(self->stage, step, &result, err));
    double ended = gl_seconds();
    if (result && self->ctx.plan.tp_rank == 0) /* a lane's workers all have the same */
        GL_TRY(gl_control_send(self->control, GL_TO_COORDINATOR(RESULT, result, result), err));
    const gl_step_time *time = gl_step_timer_end(self->ctx.timer, step, self->ctx.plan.lane, ended);
    record_usage(self, time);
    gl_expert_counter_note_step(&self->experts);
    if (self->setup->stages == 1 && !self->model->family->speech)
        gl_followers_remember(&self->followers, step, result);
    return GL_OK;
}

static gl_status report_times(worker *self, const gl_step_times_request *request, gl_error *err) {
    gl_worker_times times = gl_step_timer_report(self->ctx.timer, request);
    gl_status status = gl_control_send(self->control, GL_TO_COORDINATOR(TIMES, times, &times), err);
    free(times.steps);
    return status;
}

/* Measures the device's peak rates. Having no memory to measure with is no reason to stop serving,
 * so that gives zeros. */
static gl_status measure(worker *self, gl_error *err) {
    gl_device_peaks measured = {0};
    gl_status status = self->ctx.device->measure(self->ctx.device, &measured, err);
    if (status != GL_OK && status != GL_RESOURCE_EXHAUSTED)
        return status;
    Gramline__Control__Peaks peaks = GRAMLINE__CONTROL__PEAKS__INIT;
    peaks.bytes_per_second = measured.bytes_per_second;
    peaks.flops = measured.flops;
    peaks.fp8_flops = measured.fp8_flops;
    return gl_control_send(self->control, GL_TO_COORDINATOR(PEAKS, peaks, &peaks), err);
}

static gl_status handle_message(worker *self, const gl_to_worker *message, gl_error *err) {
    Gramline__Control__ToWorker__KindCase kind = message->kind_case;
    if (kind == GL_FOR_WORKER(STEP) && self->started)
        return run_step(self, message->step, err);
    if (kind == GL_FOR_WORKER(MASKS)) /* its step has read it already */
        return GL_OK;
    if (kind == GL_FOR_WORKER(SETUP) && !self->stage)
        return load(self, message->setup, err);
    if (kind == GL_FOR_WORKER(START) && self->stage && !self->started)
        return start(self, message->start, err);
    if (kind == GL_FOR_WORKER(MEASURE))
        return measure(self, err);
    if (kind == GL_FOR_WORKER(TIMES) && self->started)
        return report_times(self, message->times, err);
    return gl_fail(err, GL_INTERNAL, "control message %d came out of turn", (int)kind);
}

/* The worker's loop. It opens the device and says Hello, so that the coordinator can plan with the
 * free memory. Setup makes it load its share of the weights, and Start its caches; those are two
 * messages because the caches take what all workers have left after loading. From then on it runs
 * each Step to its end, in the order sent. That order lets the scheduler reuse a page while steps
 * are in flight, and makes the transfers between workers match. A worker decides nothing and
 * retries nothing: any failure ends the loop, and the coordinator replaces all the workers. */
static gl_status serve(worker *self, const gl_worker_options *options, gl_error *err) {
    GL_TRY(gl_inbox_open(self->control, options->job != NULL, &self->inbox, err));
    self->ctx.inbox = self->inbox;
    GL_TRY(open_device(self, options->device, err));
    for (;;) {
        const gl_to_worker *message = NULL;
        double wait = gl_expert_counter_wait(&self->experts);
        if (wait > 0)
            GL_TRY(gl_inbox_next(self->inbox, GL_READER_STAGE, wait, &message, err));
        if (!message || message->kind_case == GL_FOR_WORKER(STOP))
            GL_TRY(gl_expert_counter_report(&self->experts, self->control, err));
        if (!message)
            continue;
        if (message->kind_case == GL_FOR_WORKER(STOP))
            return self->started ? gl_stage_finish_sending(self->stage, err) : GL_OK;
        GL_TRY(handle_message(self, message, err));
    }
}

gl_status gl_worker_run(const gl_worker_options *options, gl_error *err) {
    worker self = {
        .control = options->control, .usage = options->usage, .ctx = {.job = options->job}};
    gl_status status = serve(&self, options, err);
    if (status != GL_OK) {
        gl_control_send_failure(self.control, err);
        gl_inbox_shut(self.inbox);
    }
    gl_table_server_join(self.table_server);
    gl_inbox_close(self.inbox);
    gl_followers_free(&self.followers);
    gl_stage_destroy(self.stage);
    gl_expert_counter_free(&self.experts);
    gl_step_timer_destroy(self.ctx.timer);
    if (self.ctx.device)
        self.ctx.device->close(self.ctx.device);
    gl_fingerprint_clear(&self.files);
    gl_model_close(self.model);
    gl_control_free(self.setup);
    return status;
}
