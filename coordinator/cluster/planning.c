#include "coordinator/cluster/planning.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/memory.h"

static gl_timed_grid timed_grid(const gl_planning *planning, const gl_layout *layout) {
    return (gl_timed_grid){.costs = planning->shares[layout->tp_size],
                           .rates = &planning->rates,
                           .grid = gl_layout_grid(layout),
                           .per_host = planning->per_host,
                           .graphs = planning->sizing->options.graphs};
}

static const gl_layout_share *first_share(const gl_layout *layout, uint32_t stage) {
    return &layout->shares[gl_grid_rank(gl_layout_grid(layout), (gl_grid_place){.stage = stage})];
}

gl_steady_load gl_steady_load_of(const gl_sizing *sizing, uint32_t users) {
    const gl_deploy_options *options = &sizing->options;
    return (gl_steady_load){.sequences = users,
                            .context = sizing->typical_context,
                            .drafts = options->acceptance ? options->draft_tokens : 0,
                            .acceptance = options->acceptance / 100.0};
}

static double decode_speed(const void *model, const gl_layout *layout, uint32_t users) {
    const gl_planning *planning = model;
    uint32_t *split = gl_alloc(layout->stages, sizeof *split);
    for (uint32_t stage = 0; stage < layout->stages; stage++)
        split[stage] =
            first_share(layout, stage)->end_layer - first_share(layout, stage)->first_layer;
    gl_timed_grid grid = timed_grid(planning, layout);
    gl_steady_load load = gl_steady_load_of(planning->sizing, users);
    load.split = split;
    double speed = gl_estimate_steady(&grid, load).user_tokens_per_second;
    free(split);
    return speed;
}

static uint32_t most_users(const void *model, const gl_layout *layout) {
    const gl_sizing *sizing = ((const gl_planning *)model)->sizing;
    gl_cache_size caches = gl_sizing_caches(sizing, layout);
    uint32_t of_lane =
        GL_MIN(sizing->max_sequences * layout->stages,
               caches.kv_tokens / GL_ROUND_UP(sizing->typical_context, GL_PAGE_TOKENS));
    return layout->lanes * (caches.state_slots ? GL_MIN(of_lane, caches.state_slots) : of_lane);
}

/* Every lane's step is full of prompts of the typical length, and the slowest stage sets the pace.
 */
static double prefill_speed(const void *model, const gl_layout *layout) {
    const gl_planning *planning = model;
    uint32_t context = planning->sizing->typical_context, rows = planning->sizing->max_batch_tokens;
    uint32_t tokens = GL_MIN(context, rows);
    gl_span_shape span = {rows / tokens, tokens, (context - tokens) / 2, 1};
    rows = span.sequences * tokens;
    gl_timed_grid grid = timed_grid(planning, layout);
    gl_stage_step step = {.lanes = &(gl_lane_shape){.spans = &span, .span_count = 1},
                          .shapes = 1,
                          .copies = layout->lanes};
    double slowest = 0;
    for (; step.stage < layout->stages; step.stage++) {
        step.first_layer = step.end_layer;
        step.end_layer = first_share(layout, step.stage)->end_layer;
        gl_step_times times;
        gl_time_stage(&grid, &step, &times);
        if (step.stage > 0)
            times.seconds +=
                gl_cost_of_hand_over(&grid, (gl_grid_place){.stage = step.stage - 1}, rows).seconds;
        slowest = GL_MAX(slowest, times.seconds);
    }
    return rows * layout->lanes / slowest;
}

static void add_speeds(gl_planning *planning, gl_planned_workers workers) {
    const gl_sizing *sizing = planning->sizing;
    const gl_deploy_options *options = &sizing->options;
    for (uint32_t rank = 0; rank < workers.count; rank++)
        planning->per_host += workers.items[rank].host == workers.items[0].host;
    gl_device_traits device = {options->dtype, true, options->deterministic};
    planning->rates = sizing->gpus
                          ? gl_gpu_rates(workers.gpu, device, GL_FROM_MEASURED_RATES)
                          : gl_cpu_rates(options->dtype, workers.threads, planning->per_host);
    for (uint32_t tp_size = 1; tp_size <= GL_MAX_TP_SIZE; tp_size++)
        if (workers.count % tp_size == 0)
            planning->shares[tp_size] =
                gl_model_count_share(sizing->model, planning->rates.device, tp_size);
    gl_layout_speeds *speeds = &planning->request.speeds;
    *speeds = (gl_layout_speeds){planning, most_users, decode_speed, prefill_speed,
                                 .user_speed = options->user_speed};
    char drafts[64] = "";
    if (options->acceptance)
        snprintf(drafts, sizeof drafts, "if %u%% of %u draft%s a step are kept, ",
                 options->acceptance, options->draft_tokens, options->draft_tokens > 1 ? "s" : "");
    else if (sizing->costs->info->draft_layer)
        snprintf(drafts, sizeof drafts, "without drafts, ");
    snprintf(speeds->basis, sizeof speeds->basis, "at a context of %u tokens, %s%s%s",
             sizing->typical_context, drafts,
             workers.gpu    ? "on the "
             : sizing->gpus ? "taking the GPU to be an H100"
                            : "with nominal rates for a CPU",
             workers.gpu ? workers.gpu->title : "");
}

gl_planning *gl_planning_create(const gl_sizing *sizing, gl_planned_workers workers) {
    gl_planning *planning = gl_alloc(1, sizeof *planning);
    planning->sizing = sizing;
    planning->request = gl_sizing_request(sizing);
    planning->request.workers = workers.items;
    planning->request.worker_count = workers.count;
    if (!planning->request.model.speech && (workers.gpu || sizing->options.user_speed))
        add_speeds(planning, workers);
    return planning;
}

void gl_planning_destroy(gl_planning *planning) {
    for (size_t i = 0; i < GL_COUNT(planning->shares); i++)
        free(planning->shares[i]);
    free(planning);
}

gl_status gl_plan_layout(const gl_sizing *sizing, gl_planned_workers workers, gl_layout *out,
                         gl_error *err) {
    gl_planning *planning = gl_planning_create(sizing, workers);
    gl_status status = gl_layout_plan(&planning->request, out, err);
    gl_planning_destroy(planning);
    return status;
}
