#include "launch/bench/simulator/simulator.h"

#include <stdlib.h>

#include "base/host/cores.h"
#include "base/memory.h"
#include "coordinator/api/deployment.h"
#include "launch/bench/simulator/cpu_rates.h"
#include "launch/bench/simulator/event_loop.h"
#include "model/cost/steady.h"

typedef struct {
    gl_bench_target base;
    gl_cluster_flags flags;
    uint32_t context;
    gl_machine machine;
    gl_model *model;
    gl_tokenizer *tokenizer;
    gl_chat *chat;
    gl_cluster *cluster; /* planned, with no links */
    gl_engine_info engine;
    gl_request_rules rules;
    gl_deployment deployment;
    gl_model_costs *share; /* of one worker of a lane */
    gl_rates rates[GL_PREDICTIONS];
} simulator;

/* Workers that compute at the same time share a host's bandwidth. A sequence keeps one stage busy.
 * Those beyond this host's cores are taken to have cores like them. */
static gl_status measure_cpu(simulator *self, const gl_workload *workload, gl_error *err) {
    const gl_device_flags *flags = &self->flags.device;
    uint64_t sequences = workload->arrivals ? workload->list.count : workload->concurrency;
    uint32_t at_once = GL_MIN(self->machine.per_host, GL_MAX(gl_host_cores() / flags->threads, 1));
    at_once = GL_MIN(at_once, sequences * gl_stage_workers(gl_layout_grid(&self->cluster->layout)));
    gl_device_options device = {
        .kind = GL_DEVICE_CPU, .dtype = (gl_dtype)flags->dtype, .threads = flags->threads};
    return gl_time_cpu_rates(&self->cluster->sizing, &device, at_once, self->rates, err);
}

static gl_timed_grid timed_grid(const simulator *self, const gl_rates *rates) {
    return (gl_timed_grid){.costs = self->share,
                           .rates = rates,
                           .grid = gl_layout_grid(&self->cluster->layout),
                           .per_host = self->machine.per_host,
                           .graphs = self->cluster->sizing.options.graphs};
}

static uint32_t most_at_speed(const gl_bench_target *target, gl_prediction prediction,
                              uint32_t context, uint32_t room) {
    const simulator *self = (const simulator *)target;
    gl_timed_grid grid = timed_grid(self, &self->rates[prediction]);
    uint32_t *split = gl_alloc(grid.grid.stages, sizeof *split);
    for (uint32_t stage = 0; stage < grid.grid.stages; stage++) {
        const gl_layout_share *held =
            &self->cluster->layout.shares[stage * gl_stage_workers(grid.grid)];
        split[stage] = held->end_layer - held->first_layer;
    }
    gl_steady_load load = gl_steady_load_of(&self->cluster->sizing, room);
    load.context = context;
    load.split = split;
    uint32_t most = gl_most_sequences_at(&grid, load, self->flags.sizes.user_speed);
    free(split);
    return most;
}

static gl_status run_at(simulator *self, const gl_rates *rates, const gl_workload *workload,
                        gl_recording *recording, gl_error *err) {
    const gl_layout *layout = &self->cluster->layout;
    *recording = gl_recording_create(workload->list.count, gl_layout_grid(layout));
    recording->context = workload->context;
    if (!self->machine.gpus)
        GL_TRY(measure_cpu(self, workload, err));
    gl_timed_grid grid = timed_grid(self, rates);
    gl_scheduler *scheduler =
        gl_engine_create_scheduler(self->cluster, NULL, !self->flags.no_prefix_cache);
    gl_pipeline *pipeline = gl_pipeline_create(self->cluster, &grid, workload->context);
    gl_status status = gl_simulate(scheduler, pipeline, &self->rules, workload,
                                   self->flags.sizes.acceptance / 100.0, recording, err);
    gl_pipeline_destroy(pipeline);
    gl_scheduler_destroy(scheduler);
    return status;
}

static gl_status run(gl_bench_target *target, const gl_workload *workload, gl_recording *recording,
                     gl_error *err) {
    simulator *self = (simulator *)target;
    return run_at(self, &self->rates[GL_FROM_MEASURED_RATES], workload, recording, err);
}

static gl_status run_design(gl_bench_target *target, const gl_workload *workload,
                            gl_recording *recording, gl_error *err) {
    simulator *self = (simulator *)target;
    return run_at(self, &self->rates[GL_FOR_THE_DESIGN], workload, recording, err);
}

static gl_status measure_peaks(gl_bench_target *target, gl_peaks *peaks, gl_error *err) {
    (void)err;
    simulator *self = (simulator *)target;
    gramline__v1__peaks__init(peaks);
    peaks->bytes_per_second = self->rates->peaks.bytes * self->cluster->worker_count;
    peaks->flops = self->rates->peaks.flops * self->cluster->worker_count;
    peaks->fp8_flops = self->rates->peaks.fp8_flops * self->cluster->worker_count;
    return GL_OK;
}

static gl_status step_limit(gl_bench_target *target, const gl_step_limit_request *request,
                            gl_step_limit *limit, gl_error *err) {
    (void)err;
    *limit = gl_count_step_limit(((simulator *)target)->cluster->sizing.costs, request);
    return GL_OK;
}

static void close_simulator(gl_bench_target *target) {
    simulator *self = (simulator *)target;
    gl_cluster_release(self->cluster);
    gl_request_defaults_clear(&self->rules.defaults);
    gl_chat_destroy(self->chat);
    gl_tokenizer_destroy(self->tokenizer);
    free(self->share);
    gl_model_close(self->model);
    free(self->machine.workers);
    free(self);
}

static gl_status plan(simulator *self, gl_error *err) {
    const gl_cluster_flags *flags = &self->flags;
    gl_deploy_options options = gl_deploy_options_of(flags);
    GL_TRY(gl_check_options(self->model, &options, err));
    if (options.draft >= GL_DRAFT_MTP && !options.acceptance)
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "a simulation cannot know which drafts are kept; give --draft mtp with "
                       "--draft-tokens and --acceptance, or --draft off");
    gl_cluster *cluster = self->cluster = gl_cluster_create(flags->workers, (gl_watch){0});
    cluster->sizing = gl_fit_sizing(self->model, self->machine.gpus, &options,
                                    self->machine.workers, flags->workers);
    if (self->context > 0 && !options.typical_context)
        cluster->sizing.typical_context =
            GL_MIN(self->context, gl_sizing_longest(&cluster->sizing));
    gl_planned_workers workers =
        gl_machine_workers(&self->machine, flags->workers, flags->device.threads);
    GL_TRY(gl_plan_layout(&cluster->sizing, workers, &cluster->layout, err));
    gl_cache_size caches = gl_sizing_caches(&cluster->sizing, &cluster->layout);
    cluster->pages = caches.kv_tokens / GL_PAGE_TOKENS;
    cluster->state_slots = caches.state_slots;
    if (!options.acceptance) /* what --draft auto would guess depends on the text */
        cluster->sizing.max_drafts = 0;
    for (uint32_t rank = 0; rank < flags->workers; rank++) {
        cluster->workers[rank].bytes = cluster->layout.shares[rank].bytes;
        cluster->workers[rank].threads = flags->device.threads;
    }
    return GL_OK;
}

static gl_status describe_machine(simulator *self, const gl_machine_flags *machine, gl_error *err) {
    gl_cluster_flags *flags = &self->flags;
    flags->workers = gl_workers_or_stages(flags);
    if (flags->workers > GL_MOST_SIMULATED_WORKERS)
        return gl_fail(err, GL_INVALID_ARGUMENT, "a simulation has at most %d workers, not %u",
                       GL_MOST_SIMULATED_WORKERS, flags->workers);
    GL_TRY(gl_check_workers(flags, err));
    if (!machine->gpu && (flags->device.device == GL_DEVICE_CUDA ||
                          (machine->memory && flags->device.device == GL_DEVICE_AUTO)))
        return gl_fail(err, GL_INVALID_ARGUMENT, "a simulated GPU needs its speed; give --gpu");
    GL_TRY(gl_describe_machine(machine, flags->device.device, flags->workers, &self->machine, err));
    if (flags->device.threads == 0)
        flags->device.threads = GL_MAX(gl_host_cores() / self->machine.per_host, 1);
    return GL_OK;
}

static gl_status open_simulator(simulator *self, const gl_machine_flags *machine, gl_error *err) {
    const gl_cluster_flags *flags = &self->flags;
    GL_TRY(describe_machine(self, machine, err));
    GL_TRY(gl_open_model_to_plan(flags, &self->model, err));
    const gl_model_info *info = gl_model_describe(self->model);
    if (gl_is_speech_model(info))
        return gl_fail(err, GL_INVALID_ARGUMENT, "only text models can be simulated");
    GL_TRY(gl_tokenizer_load(info->folder, &self->tokenizer, err));
    self->chat = gl_chat_load(info->folder, self->tokenizer);
    GL_TRY(gl_request_defaults_load(info->folder, &self->rules.defaults, err));
    GL_TRY(plan(self, err));
    gl_device_traits device = {(gl_dtype)flags->device.dtype, self->machine.gpus,
                               self->cluster->sizing.options.deterministic};
    self->share = gl_model_count_share(self->model, device, self->cluster->layout.tp_size);
    self->deployment = gl_describe_deployment(self->cluster);
    self->deployment.device = self->rates->name;
    self->engine = (gl_engine_info){.model = info,
                                    .tokenizer = self->tokenizer,
                                    .chat = self->chat,
                                    .max_context = self->cluster->sizing.max_context,
                                    .kv_tokens = self->deployment.kv_tokens};
    self->rules.engine = &self->engine;
    self->base = (gl_bench_target){
        .deployment = &self->deployment,
        .model = info->path,
        .vocab = info->vocab,
        .max_context = GL_MIN(self->engine.max_context, self->engine.kv_tokens),
        .predicted = true,
        .stated_drafts = {flags->sizes.acceptance ? flags->sizes.draft_tokens : 0,
                          flags->sizes.acceptance},
        .run = run,
        .most_at_speed = self->machine.gpus && flags->sizes.user_speed ? most_at_speed : NULL,
        .run_design = self->machine.gpus ? run_design : NULL,
        .measure_peaks = measure_peaks,
        .step_limit = step_limit,
        .close = close_simulator};
    for (gl_prediction kind = 0; kind < GL_PREDICTIONS && self->machine.gpus; kind++) {
        self->rates[kind] = gl_gpu_rates(self->machine.gpu, device, kind);
        self->base.assumptions[kind] = gl_list_assumptions(self->machine.gpu, device, kind);
    }
    return GL_OK;
}

gl_status gl_simulator_open(const gl_cluster_flags *flags, const gl_machine_flags *machine,
                            uint32_t context, gl_bench_target **out, gl_error *err) {
    simulator *self = gl_alloc(1, sizeof *self);
    self->flags = *flags;
    self->context = context;
    gl_status status = open_simulator(self, machine, err);
    *out = status == GL_OK ? &self->base : NULL;
    if (status != GL_OK)
        close_simulator(&self->base);
    return status;
}
