#include "coordinator/cluster/sizing.h"

#include <stdlib.h>

#include "base/memory.h"
#include "kernels/ops.h"
#include "model/clip.h"
#include "model/tables.h"

enum {
    LEAST_KV_TOKENS = 4096, /* a layout with room for less must be asked for */
    TYPICAL_CONTEXT = 2048,
    AMPLE_KV_TOKENS = 1 << 16,
    MOST_KV_TOKENS = 1 << 24,
    LEAST_STATE_SLOTS = 4,
    LEAST_SNAPSHOTS = 16,
    MOST_STATE_SLOTS = 1 << 20,
    TABLE_CACHE_BYTES = 256 << 20,
    MOST_BATCH_TOKENS = 1 << 16,
};

typedef struct {
    uint32_t batch_tokens, sequences, kv_tokens;
} device_defaults;

/* A host's memory has other uses, so a CPU's cache is bounded. A GPU's takes what is left. */
static const device_defaults CPU_DEFAULTS = {512, 64, 1 << 16};
static const device_defaults GPU_DEFAULTS = {8192, 256, MOST_KV_TOKENS};

/* Stages are balanced for this step of one lane: 32 sequences decode, and a prompt brings four
 * tokens for each token that they make. */
static const gl_span_shape TYPICAL_SPANS[] = {{32, 1, 512, 1}, {1, 128, 256, 0}};
enum { TYPICAL_ROWS = 32 + 128 };
/* For speech, stages are balanced by the arithmetic of a clip of ten seconds. */
enum { TYPICAL_FRAMES = 125 };
/* Only the ratio of arithmetic to bandwidth matters. */
static const gl_effort CPU_RATES = {1, .flops = 10}, GPU_RATES = {1, .flops = 300};

static uint32_t chosen_or(uint32_t chosen, uint32_t otherwise) {
    return chosen ? chosen : otherwise;
}

static gl_status check_speech(const gl_deploy_options *options, gl_error *err) {
    const char *flag = options->tables != GL_TABLES_AUTO ? "--tables"
                       : options->table_cache_bytes      ? "--table-cache"
                       : options->state_slots            ? "--state-slots"
                       : options->draft >= GL_DRAFT_MTP  ? "--draft"
                       : options->draft_tokens           ? "--draft-tokens"
                       : options->user_speed             ? "--user-speed"
                       : options->typical_context        ? "--typical-context"
                                                         : NULL;
    if (flag)
        return gl_fail(err, GL_INVALID_ARGUMENT, "%s does not apply to a speech model", flag);
    return GL_OK;
}

static gl_status check_drafts(const gl_model_info *info, const gl_deploy_options *options,
                              gl_error *err) {
    if (options->draft_tokens > GL_MAX_DRAFTS)
        return gl_fail(err, GL_INVALID_ARGUMENT, "--draft-tokens is %u, but the most is %d",
                       options->draft_tokens, GL_MAX_DRAFTS);
    if (options->draft_tokens && options->draft == GL_DRAFT_OFF)
        return gl_fail(err, GL_INVALID_ARGUMENT, "--draft-tokens does not go with --draft off");
    if (options->acceptance > 100)
        return gl_fail(err, GL_INVALID_ARGUMENT, "--acceptance is a percentage, so at most 100");
    if (options->acceptance && (options->draft != GL_DRAFT_MTP || !options->draft_tokens))
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "--acceptance is a share of the draft layer's guesses; add --draft mtp and "
                       "--draft-tokens");
    if (options->draft == GL_DRAFT_MTP && !info->draft_layer)
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "--draft mtp needs a draft layer, but %s; --draft lookup needs none",
                       info->no_draft_layer);
    return GL_OK;
}

gl_status gl_check_options(const gl_model *model, const gl_deploy_options *options, gl_error *err) {
    const gl_model_info *info = gl_model_describe(model);
    if (gl_is_speech_model(info))
        GL_TRY(check_speech(options, err));
    GL_TRY(check_drafts(info, options, err));
    if (options->redundant_experts && info->experts == 0)
        return gl_fail(err, GL_INVALID_ARGUMENT, "--redundant-experts: the model has no experts");
    if (options->max_context > info->max_context)
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "--max-context is %u, but the model has only %u positions",
                       options->max_context, info->max_context);
    if (options->max_batch_tokens > MOST_BATCH_TOKENS)
        return gl_fail(err, GL_INVALID_ARGUMENT, "--max-batch-tokens is %u, but the most is %d",
                       options->max_batch_tokens, MOST_BATCH_TOKENS);
    if (options->kv_tokens > MOST_KV_TOKENS)
        return gl_fail(err, GL_INVALID_ARGUMENT, "--kv-tokens is %u, but the most is %d",
                       options->kv_tokens, MOST_KV_TOKENS);
    if (options->state_slots > MOST_STATE_SLOTS)
        return gl_fail(err, GL_INVALID_ARGUMENT, "--state-slots is %u, but the most is %d",
                       options->state_slots, MOST_STATE_SLOTS);
    if (options->tables == GL_TABLES_DISK && options->no_checkpoint && info->table_rows)
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "--tables disk reads a checkpoint, and --random-weights has none; write "
                       "one with 'gramline synth'");
    if (options->typical_context > chosen_or(options->max_context, info->max_context))
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "--typical-context is %u, but a sequence has at most %u tokens",
                       options->typical_context,
                       chosen_or(options->max_context, info->max_context));
    return GL_OK;
}

gl_status gl_check_grid(const gl_model *model, uint32_t workers, const gl_deploy_options *options,
                        gl_error *err) {
    const gl_model_info *info = gl_model_describe(model);
    gl_layout_request request = {
        .model = {.layers = info->layers, .speech = gl_is_speech_model(info)},
        .worker_count = workers,
        .stages = options->stages,
        .tp_size = options->tp_size,
        .split = options->split,
        .split_count = options->split_count};
    return gl_layout_check_grid(&request, err);
}

static gl_cache_cost whole_cache(const gl_sizing *sizing) {
    return gl_model_cache_cost(sizing->model, sizing->options.dtype, 0,
                               sizing->costs->info->layers);
}

gl_sizing gl_choose_sizing(const gl_model *model, bool gpus, const gl_deploy_options *options) {
    device_defaults defaults = gpus ? GPU_DEFAULTS : CPU_DEFAULTS;
    gl_sizing sizing = {
        .model = model,
        .options = *options,
        .gpus = gpus,
        .costs = gl_model_count_costs(model, options->dtype),
        .max_batch_tokens = chosen_or(options->max_batch_tokens, defaults.batch_tokens),
        .max_context = chosen_or(options->max_context, gl_model_describe(model)->max_context),
    };
    sizing.max_sequences = GL_MIN(sizing.max_batch_tokens, defaults.sequences);
    uint32_t least =
        chosen_or(options->max_context,
                  GL_MIN(sizing.max_context, GL_MAX(options->typical_context, LEAST_KV_TOKENS)));
    if (gl_is_speech_model(sizing.costs->info)) { /* a longer clip goes in pieces, by default */
        least = GL_MIN(sizing.max_context, GL_MOST_FULL_FRAMES);
        defaults.kv_tokens =
            GL_MIN(defaults.kv_tokens, GL_ROUND_UP(sizing.max_context, GL_PAGE_TOKENS));
        sizing.max_sequences = GL_MIN(sizing.max_sequences, GL_MAX_CLIPS);
    }
    sizing.least_kv_tokens = GL_ROUND_UP(chosen_or(options->kv_tokens, least), GL_PAGE_TOKENS);
    sizing.most_kv_tokens =
        GL_MAX(sizing.least_kv_tokens, options->kv_tokens ? 0 : defaults.kv_tokens);
    sizing.typical_context = GL_MIN(chosen_or(options->typical_context, TYPICAL_CONTEXT),
                                    GL_MIN(sizing.max_context, sizing.least_kv_tokens));
    if (whole_cache(&sizing).state_bytes)
        sizing.least_state_slots = chosen_or(options->state_slots, LEAST_STATE_SLOTS);
    sizing.table_cache_bytes =
        options->table_cache_bytes ? options->table_cache_bytes : TABLE_CACHE_BYTES;
    if (options->draft != GL_DRAFT_OFF && !gl_is_speech_model(sizing.costs->info)) {
        sizing.max_drafts = chosen_or(options->draft_tokens, GL_MAX_DRAFTS);
        sizing.no_draft_layer = sizing.costs->info->no_draft_layer;
    }
    return sizing;
}

/* What a layout allows that drafts must not take away. */
typedef struct {
    bool fits;
    uint32_t table_order, longest_request;
} allowance;

static allowance find_allowance(const gl_sizing *sizing, const gl_layout_worker *workers,
                                uint32_t worker_count) {
    gl_layout_request request = gl_sizing_request(sizing);
    request.workers = workers;
    request.worker_count = worker_count;
    gl_layout layout;
    if (!gl_layout_find_fit(&request, &layout))
        return (allowance){0};
    layout = gl_place_on_grid(&request, gl_layout_grid(&layout));
    uint32_t kv_tokens = gl_sizing_caches(sizing, &layout).kv_tokens;
    free(layout.shares);
    return (allowance){true, gl_table_place_order(layout.tables),
                       GL_MIN(kv_tokens, sizing->max_context)};
}

gl_sizing gl_fit_sizing(const gl_model *model, bool gpus, const gl_deploy_options *options,
                        const gl_layout_worker *workers, uint32_t worker_count) {
    gl_sizing with = gl_choose_sizing(model, gpus, options);
    if (options->draft != GL_DRAFT_AUTO || !with.costs->info->draft_layer)
        return with;
    gl_sizing without = gl_choose_sizing(gl_model_without_draft_layer(model), gpus, options);
    allowance left = find_allowance(&with, workers, worker_count);
    allowance whole = find_allowance(&without, workers, worker_count);
    const char *loss = without.no_draft_layer =
        !left.fits                             ? "it does not fit"
        : left.table_order > whole.table_order ? "it would move the tables to a slower place"
        : left.longest_request < whole.longest_request
            ? "it would shorten the longest request; lower --max-context, or pass --draft mtp"
            : NULL;
    gl_sizing_free(loss ? &with : &without);
    return loss ? without : with;
}

void gl_sizing_free(gl_sizing *sizing) {
    free(sizing->costs);
    *sizing = (gl_sizing){0};
}

uint32_t gl_sizing_longest(const gl_sizing *sizing) {
    if (gl_is_speech_model(sizing->costs->info))
        return sizing->max_context;
    return GL_MIN(sizing->max_context, sizing->most_kv_tokens);
}

static gl_device_traits device_of(const gl_sizing *sizing) {
    return (gl_device_traits){sizing->options.dtype, sizing->gpus, sizing->options.deterministic};
}

static gl_stage_memory count_stage(const void *context, gl_stage_part part) {
    const gl_sizing *sizing = context;
    gl_device_traits device = device_of(sizing);
    gl_stage_plan plan = {.embedding = part.first_layer == 0,
                          .head = part.end_layer == sizing->costs->info->layers,
                          .first_layer = part.first_layer,
                          .end_layer = part.end_layer,
                          .lanes = part.grid.lanes,
                          .tp_rank = part.tp_rank,
                          .tp_size = part.grid.tp_size,
                          .hosts = part.hosts,
                          .rows = sizing->max_batch_tokens};
    plan.draft_layer = plan.head && sizing->costs->info->draft_layer;
    gl_step_limits limits = {sizing->max_sequences, gl_sizing_longest(sizing)};
    gl_stage_cost cost = gl_model_stage_cost(sizing->model, device, limits, &plan);
    return (gl_stage_memory){cost.weight_bytes, cost.working_bytes, cost.host_bytes,
                             cost.cache.kv_bytes + cost.frame_bytes, cost.cache.state_bytes};
}

static double clip_time(const gl_model_costs *costs, uint32_t layer) {
    double ends = (layer == 0 ? costs->embedding.flops : 0) +
                  (layer + 1 == costs->info->layers ? costs->head.flops : 0);
    return TYPICAL_FRAMES * ends + gl_clip_layer_flops(&costs->layers[layer], TYPICAL_FRAMES,
                                                       gl_default_mask(TYPICAL_FRAMES));
}

static double text_time(const gl_model_costs *costs, bool gpus, gl_grid grid, uint32_t layer) {
    gl_step_share share = {.first_layer = layer,
                           .end_layer = layer + 1,
                           .experts = GL_CEIL_DIV(costs->info->experts, gl_stage_workers(grid)),
                           .spans = TYPICAL_SPANS,
                           .span_count = GL_COUNT(TYPICAL_SPANS),
                           .other_rows = TYPICAL_ROWS * (grid.lanes - 1)};
    gl_step_cost step = gl_share_cost(costs, &share);
    return gl_step_limit_seconds(&step, gpus ? GPU_RATES : CPU_RATES);
}

static void describe_layers(const void *context, gl_grid grid, gl_layout_layer *layers) {
    const gl_sizing *sizing = context;
    gl_model_costs *share =
        grid.tp_size > 1 ? gl_model_count_share(sizing->model, device_of(sizing), grid.tp_size)
                         : NULL;
    const gl_model_costs *costs = share ? share : sizing->costs;
    for (uint32_t i = 0; i < costs->info->layers; i++) {
        const gl_layer_cost *layer = &costs->layers[i];
        double time = gl_is_speech_model(costs->info) ? clip_time(costs, i)
                                                      : text_time(costs, sizing->gpus, grid, i);
        layers[i] = (gl_layout_layer){layer->dense.bytes, layer->expert.bytes,
                                      layer->context.kv_bytes, layer->context.state_bytes, time};
    }
    layers[0].bytes += costs->embedding.bytes;
    gl_layout_layer *last = &layers[costs->info->layers - 1];
    last->bytes += costs->head.bytes + costs->draft.dense.bytes + costs->head_copy_bytes;
    if (costs->info->draft_layer && grid.stages > 1)
        last->bytes += costs->lookup_bytes;
    last->expert_bytes += costs->draft.expert.bytes;
    last->kv_bytes += costs->draft.context.kv_bytes;
    last->state_bytes += costs->draft.context.state_bytes;
    free(share);
}

gl_layout_request gl_sizing_request(const gl_sizing *sizing) {
    const gl_model_info *info = sizing->costs->info;
    const gl_deploy_options *options = &sizing->options;
    uint64_t row_bytes = sizing->costs->table_row_bytes;
    gl_cache_cost cache = whole_cache(sizing);
    return (gl_layout_request){
        .model = {.layers = info->layers,
                  .experts = info->experts,
                  .redundant_experts = options->redundant_experts,
                  .table_rows = info->table_rows,
                  .table_row_bytes = row_bytes,
                  .step_row_bytes = row_bytes * info->tables * sizing->max_batch_tokens,
                  .disk_bytes = sizing->table_cache_bytes + GL_TABLE_READ_BYTES,
                  .tokens_per_slot =
                      cache.kv_bytes ? GL_CEIL_DIV(cache.state_bytes, cache.kv_bytes) : 0,
                  .speech = gl_is_speech_model(info),
                  .describe_layers = describe_layers,
                  .count_stage = count_stage,
                  .context = sizing},
        .gpus = sizing->gpus,
        .stages = options->stages,
        .tp_size = options->tp_size,
        .split = options->split,
        .split_count = options->split_count,
        .tables = options->tables,
        .no_disk = options->no_checkpoint,
        .kv_tokens = sizing->least_kv_tokens,
        .state_slots = sizing->least_state_slots,
        .ample_kv_tokens = GL_MIN(sizing->most_kv_tokens, AMPLE_KV_TOKENS),
        .longest_tokens = gl_sizing_longest(sizing),
    };
}

/* Wants one state slot for each sequence that can run, and half as many again for snapshots. They
 * may take half of the room, or more if the KV cache has no use for it. */
static uint64_t count_slots(const gl_sizing *sizing, const gl_layout *layout, double part,
                            uint64_t wanted_tokens) {
    if (sizing->least_state_slots == 0 || sizing->options.state_slots)
        return sizing->least_state_slots;
    uint64_t running = (uint64_t)sizing->max_sequences * layout->stages;
    uint64_t wanted = running + GL_MAX(running / 2, LEAST_SNAPSHOTS);
    uint64_t half = gl_layout_state_slots(layout, part / 2, 0);
    uint64_t unwanted = gl_layout_state_slots(layout, part, wanted_tokens);
    uint64_t possible = gl_layout_state_slots(layout, 1, sizing->least_kv_tokens);
    uint64_t slots = GL_MIN(GL_MIN(wanted, possible), GL_MAX(half, unwanted));
    return GL_MAX(slots, sizing->least_state_slots);
}

gl_cache_size gl_sizing_caches(const gl_sizing *sizing, const gl_layout *layout) {
    double part = sizing->gpus ? 1 : 0.5; /* a host's memory has other uses */
    uint64_t most_in_use = (uint64_t)sizing->max_sequences * layout->stages * sizing->max_context;
    uint64_t wanted = GL_MIN(sizing->most_kv_tokens, sizing->gpus ? most_in_use : GL_ANY_NUMBER);
    uint64_t slots = count_slots(sizing, layout, part, wanted);
    uint64_t room = gl_layout_kv_tokens(layout, part, slots);
    uint64_t tokens = GL_MAX(sizing->least_kv_tokens, GL_MIN(wanted, room));
    return (gl_cache_size){(uint32_t)(tokens / GL_PAGE_TOKENS * GL_PAGE_TOKENS), (uint32_t)slots};
}
