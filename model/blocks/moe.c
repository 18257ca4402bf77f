/* Each worker of a stage holds some of each layer's experts, and routes a slice of its lane's rows.
 *
 * 1. Dispatch. A worker routes its rows, and sends each to the workers that hold its experts.
 * 2. Compute. It runs its experts on the rows that came, adds their weighted outputs into one
 *    partial sum a row, and sends those back.
 * 3. Collect. It adds up the partials that it got, the identity experts and the shared expert, and
 *    a lane's workers gather their slices. On a deterministic device the sums are exact (see
 *    GL_SUM_GRID), so the result does not depend on where the experts are or how rows reach them.
 *
 * All of this is queued on the experts' stream, and a transfer is waited for only by the next call.
 * So MAIN is free meanwhile for the shared expert, or for a family's dense branch. A worker with no
 * rows still takes part, because the others need its experts. A stage of one worker exchanges
 * nothing, so it offers the whole mixture to the device as a fusion. */
#include "model/blocks/moe.h"

#include <stdlib.h>

#include "base/memory.h"
#include "kernels/fusions.h"

/* A worker's rows take turns with at most this many copies of an expert. */
enum { MOST_SPREAD = 8 };

static uint32_t options_of(const gl_moe_config *config) {
    return config->experts + config->identity_experts;
}

static bool is_alone(const gl_moe_work *work) {
    return gl_plan_workers(&work->plan) == 1;
}

static uint32_t most_pass_rows(gl_loader *loader) {
    const char *text = getenv("GRAMLINE_EXCHANGE_ROWS");
    char *end = NULL;
    unsigned long rows = text ? strtoul(text, &end, 10) : 0;
    if (text && (*end || rows == 0 || rows > UINT32_MAX) && gl_loader_ok(loader))
        gl_fail(&loader->error, GL_INVALID_ARGUMENT,
                "GRAMLINE_EXCHANGE_ROWS must be a positive whole number, not \"%s\"", text);
    return (uint32_t)rows;
}

/* Without a device it counts a window too, since only the self-test can tell if one is needed. */
static gl_exchange_shape exchange_shape(gl_loader *loader, const gl_moe_work *work, uint32_t rows) {
    const gl_moe_config *config = &work->config;
    return (gl_exchange_shape){.workers = gl_plan_workers(&work->plan),
                               .hosts = work->plan.hosts,
                               .rows = rows,
                               .width = config->width,
                               .top_k = config->top_k,
                               .experts = config->experts,
                               .identity_experts = config->identity_experts,
                               .act = loader->act,
                               .deterministic = gl_loader_is_exact(loader),
                               .store_reach = loader->device ? work->plan.links->store_reach
                                                             : GL_STORES_IN_STAGE,
                               .most_pass_rows = most_pass_rows(loader)};
}

/* A wave of the experts needs room only for twice what even routing brings in a pass, or for all
 * that a padded step may bring, whose graph would otherwise launch empty waves. */
static void bound_waves(gl_loader *loader, const gl_moe_work *work) {
    const gl_moe_config *config = &work->config;
    uint64_t even = (uint64_t)work->paths[0].plan.pass_rows * config->top_k * config->experts /
                    options_of(config);
    uint64_t padded =
        (uint64_t)work->paths[1].plan.pass_rows * gl_plan_workers(&work->plan) * config->top_k;
    loader->limits.wave_choices =
        (uint32_t)GL_MIN(GL_MAX(2 * even, padded), gl_wave_choices(&loader->limits, loader->act));
}

gl_moe_work gl_load_moe_work(gl_loader *loader, const gl_moe_config *config,
                             const gl_stage_plan *plan) {
    uint32_t rows = GL_CEIL_DIV(plan->rows, plan->tp_size);
    size_t act = gl_dtype_size(loader->act);
    gl_moe_work work = {.config = *config, .plan = *plan};
    work.logits = gl_load_buffer(loader, rows, options_of(config) * sizeof(float));
    work.inputs = gl_load_buffer(loader, plan->rows, config->width * act);
    work.choices = gl_load_buffer(loader, rows, config->top_k * sizeof(gl_choice));
    work.out = gl_load_buffer(loader, plan->rows, config->width * sizeof(float));
    if (config->shared_width > 0) {
        work.shared_hidden = gl_load_buffer(loader, rows, config->shared_width * act);
        work.shared = gl_load_buffer(loader, rows, config->width * sizeof(float));
        work.shared_logits = gl_load_buffer(loader, rows, sizeof(float));
    }

    gl_work_limits *limits = &loader->limits;
    limits->top_k = config->top_k;
    limits->width = config->width;
    limits->expert_width = config->expert_width;
    limits->route_options = options_of(config);
    if (is_alone(&work)) {
        size_t size = gl_loader_is_exact(loader) ? sizeof(double) : sizeof(float);
        work.partials = gl_load_buffer(loader, rows, config->width * size);
        limits->expert_rows = rows;
    } else {
        gl_load_paths(loader, plan, exchange_shape(loader, &work, rows), work.paths);
        bound_waves(loader, &work);
    }
    return work;
}

static void load_router(gl_loader *loader, const char *name, const gl_moe_config *config,
                        gl_moe *moe) {
    uint32_t options = options_of(config);
    gl_tensor router = gl_linear_tensor(options, config->width, 1, "%s.%s.weight", name,
                                        config->biased ? "router.classifier" : "gate");
    router.unquantized = true;
    router.f32 = config->biased;
    moe->router = gl_load_matrix(loader, router);
    if (!config->biased)
        return;
    gl_tensor bias =
        gl_vector_tensor(options, 0, 0.01 / options, "%s.router.e_score_correction_bias", name);
    bias.f32 = true;
    moe->bias = gl_load_vector(loader, bias, 1);
}

/* A fused expert's gate and up projection are one tensor, the first of `gate_up`. */
static gl_ffn_tensors name_expert(const char *name, const gl_moe_config *config, uint32_t expert) {
    uint32_t width = config->width, hidden = config->expert_width;
    if (!config->fused)
        return gl_name_ffn(gl_name("%s.experts.%u", name, expert).text, width, hidden);
    gl_tensor gate_up = gl_linear_tensor(2ULL * hidden, width, 1, "%s.experts.gate_up_proj", name);
    gl_tensor down =
        gl_linear_tensor(width, hidden, GL_RANDOM_OUTPUT_GAIN, "%s.experts.down_proj", name);
    return (gl_ffn_tensors){
        .gate_up = {gl_slice(gate_up, config->experts + config->spare_experts, expert)},
        .down = gl_slice(down, config->experts, expert)};
}

/* Returns the expert that has an id, which is a worker * slots + a slot, or -1. */
static int32_t expert_with(const gl_moe *moe, const gl_moe_work *work, uint32_t id) {
    const gl_stage_plan *plan = &work->plan;
    uint32_t workers = gl_plan_workers(plan), worker = id / moe->slots;
    if (plan->experts && !is_alone(work) && moe->layer < plan->end_layer)
        return plan->experts[(size_t)(moe->layer - plan->first_layer) * workers * moe->slots + id];
    uint64_t expert = gl_part_start(work->config.experts, workers, worker) + id % moe->slots;
    return expert < gl_part_start(work->config.experts, workers, worker + 1) ? (int32_t)expert : -1;
}

/* These are the copies of an expert that are nearest to this worker. */
typedef struct {
    uint32_t distance, count;
    uint16_t workers[GL_MAX_STAGE_WORKERS];
    uint16_t slots[GL_MAX_STAGE_WORKERS];
} nearest_copies;

static void find_copies(const gl_moe *moe, const gl_moe_work *work, nearest_copies *all) {
    const gl_exchange_plan *plan = &work->paths[0].plan;
    uint32_t own = work->paths[0].worker;
    for (uint32_t id = 0; id < plan->shape.workers * moe->slots; id++) {
        int32_t expert = expert_with(moe, work, id);
        if (expert < 0)
            continue;
        nearest_copies *copies = &all[expert];
        uint32_t worker = id / moe->slots;
        uint32_t distance = (worker != own) + (plan->host_of[worker] != plan->host_of[own]);
        if (copies->count == 0 || distance < copies->distance) {
            copies->distance = distance;
            copies->count = 0;
        }
        if (distance == copies->distance && copies->count < GL_MAX_STAGE_WORKERS) {
            copies->workers[copies->count] = (uint16_t)worker;
            copies->slots[copies->count++] = (uint16_t)(id % moe->slots);
        }
    }
}

/* A choice goes to this worker's copy of an expert, or else to its host's, or else to any. Rows
 * take turns with those, and each worker starts at another. Identity experts get ids after all
 * others. */
static void load_destinations(gl_loader *loader, gl_moe *moe, const gl_moe_work *work) {
    uint32_t experts = work->config.experts, options = options_of(&work->config);
    nearest_copies *all = gl_alloc(experts, sizeof *all);
    find_copies(moe, work, all);
    for (uint32_t expert = 0; expert < experts; expert++) {
        moe->spread = GL_MAX(moe->spread, GL_MIN(all[expert].count, MOST_SPREAD));
        if (all[expert].count == 0 && gl_loader_ok(loader))
            gl_fail(&loader->error, GL_FAILED_PRECONDITION, "no worker holds expert %u of layer %u",
                    expert, moe->layer);
    }
    int32_t *ids = gl_alloc((size_t)options * moe->spread, sizeof *ids);
    for (uint32_t i = 0; i < options * moe->spread && gl_loader_ok(loader); i++) {
        ids[i] = (int32_t)(gl_plan_workers(&work->plan) * moe->slots);
        if (i / moe->spread >= experts)
            continue;
        const nearest_copies *copies = &all[i / moe->spread];
        uint32_t copy = (work->paths[0].worker + i % moe->spread) % copies->count;
        ids[i] = (int32_t)(copies->workers[copy] * moe->slots + copies->slots[copy]);
    }
    moe->destinations = gl_load_constants(loader, ids, options * moe->spread);
    free(ids);
    free(all);
}

gl_moe gl_load_moe(gl_loader *loader, const char *name, const gl_moe_work *work, uint32_t layer) {
    const gl_moe_config *config = &work->config;
    const gl_stage_plan *plan = &work->plan;
    gl_moe moe = {.layer = layer, .slots = plan->expert_slots};
    if (layer >= plan->end_layer)
        moe.slots = GL_MIN(moe.slots, GL_CEIL_DIV(config->experts, gl_plan_workers(plan)));
    load_router(loader, name, config, &moe);
    if (loader->device && !is_alone(work))
        load_destinations(loader, &moe, work);

    uint32_t first = gl_plan_worker(plan) * moe.slots, held = 0;
    while (held < moe.slots && expert_with(&moe, work, first + held) >= 0)
        held++;
    loader->limits.experts = GL_MAX(loader->limits.experts, held);
    size_t parts = config->fused ? 1 : 2;
    gl_ffn_tensors expert = name_expert(name, config, 0);
    moe.gate_up = gl_new_matrix(loader, held, expert.gate_up, parts, true);
    moe.down = gl_new_matrix(loader, held, &expert.down, 1, false);
    for (uint32_t i = 0; i < held && gl_loader_ok(loader); i++) {
        expert = name_expert(name, config, expert_with(&moe, work, first + i));
        gl_fill_group(loader, &moe.gate_up, i, expert.gate_up, parts);
        gl_fill_group(loader, &moe.down, i, &expert.down, 1);
    }
    for (uint32_t i = 0; i < config->spare_experts; i++) {
        expert = name_expert(name, config, config->experts + i);
        gl_declare(loader, expert.gate_up, parts);
    }
    if (config->shared_width > 0) {
        moe.shared = gl_load_ffn(loader, gl_name("%s.shared_expert", name).text, config->width,
                                 config->shared_width);
        gl_tensor gate =
            gl_linear_tensor(1, config->width, 1, "%s.shared_expert_gate.weight", name);
        gate.unquantized = true;
        moe.shared_gate = gl_load_linear(loader, &gate, 1, false);
    }
    return moe;
}

/* A slice is consecutive rows of the lane's. */
typedef struct {
    uint32_t first, rows;
} slice;

static slice slice_of(uint32_t rows, uint32_t parts, uint32_t index) {
    uint32_t first = (uint32_t)gl_part_start(rows, parts, index);
    return (slice){first, (uint32_t)gl_part_start(rows, parts, index + 1) - first};
}

static slice own_slice(const gl_moe_work *work, const gl_pass *pass) {
    return slice_of(pass->batch.rows, work->plan.tp_size, work->plan.tp_rank);
}

static void *input_at(const gl_moe_work *work, const gl_pass *pass, size_t row) {
    return (char *)work->inputs + row * work->config.width * gl_dtype_size(pass->device->dtype);
}

void *gl_moe_input(const gl_moe_work *work, const gl_pass *pass) {
    return input_at(work, pass, 0);
}

static void run_shared_expert(const gl_moe *moe, const gl_moe_work *work, const gl_pass *pass) {
    slice own = own_slice(work, pass);
    gl_pass sliced = {.device = pass->device,
                      .batch.rows = own.rows,
                      .loras = pass->loras ? pass->loras + own.first : NULL};
    const void *in = input_at(work, pass, own.first);
    gl_run_linear(&moe->shared_gate, &sliced, in, GL_STORE_F32, work->shared_logits);
    gl_run_linear(&moe->shared.gate_up, &sliced, in, GL_STORE_ACT, work->shared_hidden);
    gl_run_linear(&moe->shared.down, &sliced, work->shared_hidden, GL_STORE_F32, work->shared);
}

static gl_route_op route_op(const gl_moe *moe, const gl_moe_work *work, const gl_pass *pass) {
    slice own = own_slice(work, pass);
    size_t options = options_of(&work->config), index = moe->layer - work->plan.first_layer;
    bool counted = pass->expert_loads && moe->layer < work->plan.end_layer;
    return (gl_route_op){.choices = work->choices,
                         .logits = work->logits,
                         .bias = moe->bias,
                         .positions = pass->batch.positions + own.first,
                         .rows = own.rows,
                         .options = (uint32_t)options,
                         .top_k = work->config.top_k,
                         .scale = (float)work->config.scale,
                         .normalize = work->config.normalize,
                         .loads = counted ? pass->expert_loads + index * options : NULL,
                         .destinations = moe->destinations,
                         .spread = moe->spread};
}

/* Returns whether the device has taken the whole mixture. */
static bool fuse(const gl_moe *moe, const gl_moe_work *work, const gl_pass *pass,
                 gl_stream stream) {
    gl_mixture_fusion fusion = {.out = work->out,
                                .in = gl_moe_input(work, pass),
                                .logits = work->logits,
                                .route = route_op(moe, work, pass),
                                .router = &moe->router,
                                .gate_up = &moe->gate_up,
                                .down = &moe->down,
                                .shared_hidden = work->shared_hidden,
                                .shared_logits = work->shared_logits};
    if (work->config.shared_width > 0) {
        if (!gl_linear_is_plain(&moe->shared_gate, pass) ||
            !gl_linear_is_plain(&moe->shared.gate_up, pass) ||
            !gl_linear_is_plain(&moe->shared.down, pass))
            return false;
        fusion.shared_gate = &moe->shared_gate.matrix;
        fusion.shared_gate_up = &moe->shared.gate_up.matrix;
        fusion.shared_down = &moe->shared.down.matrix;
    }
    return is_alone(work) && GL_FUSE(pass->device, mixture, stream, &fusion);
}

static gl_exchange_pass first_pass(const gl_moe_call *call) {
    const gl_stage_plan *plan = &call->work->plan;
    const gl_pass *pass = call->pass;
    gl_exchange_pass first = {&call->work->paths[pass->padded], pass->device, pass->links,
                              .slots = call->moe->slots};
    for (uint32_t worker = 0; worker < gl_plan_workers(plan); worker++)
        first.step_rows[worker] =
            slice_of(pass->lane_rows[worker / plan->tp_size], plan->tp_size, worker % plan->tp_size)
                .rows;
    return first;
}

/* Returns the part of this worker's slice that a pass of the exchange takes. */
static slice part_in(const gl_exchange_pass *exchange) {
    uint32_t most = exchange->path->plan.pass_rows,
             all = exchange->step_rows[exchange->path->worker];
    uint32_t first = GL_MIN(exchange->number * most, all);
    return (slice){first, GL_MIN(all - first, most)};
}

/* Describes the sums of a part of this worker's slice, which are its own partials so far. */
static gl_combine_op combine_op(const gl_moe_call *call, slice part) {
    const gl_moe_work *work = call->work;
    const gl_moe_config *config = &work->config;
    size_t first = part.first, in_lane = own_slice(work, call->pass).first + first;
    return (gl_combine_op){.out = work->out + in_lane * config->width,
                           .partials = work->partials,
                           .in = input_at(work, call->pass, in_lane),
                           .choices = work->choices + first * config->top_k,
                           .rows = part.rows,
                           .width = config->width,
                           .top_k = config->top_k,
                           .first_identity = is_alone(work)
                                                 ? config->experts
                                                 : gl_plan_workers(&work->plan) * call->moe->slots,
                           .shared = work->shared ? work->shared + first * config->width : NULL,
                           .shared_logits = work->shared ? work->shared_logits + first : NULL};
}

static void send_part(const gl_moe_call *call, const gl_exchange_pass *exchange) {
    gl_combine_op part = combine_op(call, part_in(exchange));
    gl_send_rows(exchange, part.in, part.choices, part.rows);
}

static void run_experts(const gl_moe_call *call, gl_experts_op op) {
    op.gate_up = &call->moe->gate_up;
    op.down = &call->moe->down;
    call->pass->device->experts(call->pass->device, GL_STREAM_EXPERTS, &op);
}

/* A GPU's transfers start in the order of the host's calls. The sums would hold up MAIN's later
 * all-gathers until the experts have run, so they are started last, which delays nothing. */
static bool returns_sums_last(const gl_moe_call *call) {
    return call->pass->device->kind == GL_DEVICE_CUDA;
}

gl_moe_call gl_moe_dispatch(const gl_moe *moe, const gl_moe_work *work, const gl_pass *pass) {
    gl_device *device = pass->device;
    device->order(device, GL_STREAM_MAIN, GL_STREAM_EXPERTS);
    gl_moe_call call = {moe, work, pass, fuse(moe, work, pass, GL_STREAM_EXPERTS)};
    if (call.fused)
        return call;
    gl_route_op route = route_op(moe, work, pass);
    device->matmul(device, GL_STREAM_EXPERTS,
                   &(gl_matmul_op){.out = work->logits,
                                   .in = input_at(work, pass, own_slice(work, pass).first),
                                   .matrix = &moe->router,
                                   .rows = route.rows,
                                   .epilogue = GL_STORE_F32});
    device->route(device, GL_STREAM_EXPERTS, &route);
    if (!is_alone(work)) {
        gl_exchange_pass exchange = first_pass(&call);
        send_part(&call, &exchange);
    }
    if (work->config.shared_width > 0)
        run_shared_expert(moe, work, pass);
    return call;
}

void gl_moe_compute(const gl_moe_call *call) {
    const gl_moe_work *work = call->work;
    if (!is_alone(work)) {
        gl_exchange_pass exchange = first_pass(call);
        run_experts(call, gl_receive_rows(&exchange));
        if (!returns_sums_last(call))
            gl_return_sums(&exchange);
    } else if (!call->fused) {
        run_experts(call, (gl_experts_op){.partials = work->partials,
                                          .in = work->inputs,
                                          .choices = work->choices,
                                          .rows = call->pass->batch.rows,
                                          .top_k = work->config.top_k});
    }
}

/* The passes after the first are left until here, since the host may wait in each, and MAIN has all
 * of its work by now. */
static void finish_passes(const gl_moe_call *call) {
    gl_exchange_pass exchange = first_pass(call);
    uint32_t passes = gl_exchange_passes(&exchange.path->plan, exchange.step_rows);
    if (returns_sums_last(call))
        gl_return_sums(&exchange);
    while (true) {
        gl_combine_op op = combine_op(call, part_in(&exchange));
        gl_await_sums(&exchange, &op);
        exchange.device->combine(exchange.device, GL_STREAM_EXPERTS, &op);
        if (++exchange.number >= passes)
            return;
        send_part(call, &exchange);
        run_experts(call, gl_receive_rows(&exchange));
        gl_return_sums(&exchange);
    }
}

/* The slices are the columns of one long row. */
static void gather_slices(const gl_moe_work *work, const gl_pass *pass) {
    uint32_t parts = work->plan.tp_size;
    gl_all_gather gather = {.whole = work->out, .rows = 1};
    for (uint32_t i = 0; i <= parts; i++)
        gather.starts[i] =
            gl_part_start(pass->batch.rows, parts, i) * work->config.width * sizeof(float);
    gather.own = (char *)work->out + gather.starts[work->plan.tp_rank];
    gather.own_stride = gather.starts[parts];
    pass->links->all_gather(pass->links, GL_STREAM_EXPERTS, &gather);
}

const float *gl_moe_collect(const gl_moe_call *call) {
    const gl_moe_work *work = call->work;
    gl_device *device = call->pass->device;
    if (!call->fused && work->config.shared_width > 0)
        device->order(device, GL_STREAM_MAIN, GL_STREAM_EXPERTS);
    if (!is_alone(work)) {
        finish_passes(call);
    } else if (!call->fused) {
        gl_combine_op op = combine_op(call, own_slice(work, call->pass));
        device->combine(device, GL_STREAM_EXPERTS, &op);
    }
    if (work->plan.tp_size > 1 && call->pass->batch.rows > 0)
        gather_slices(work, call->pass);
    device->order(device, GL_STREAM_EXPERTS, GL_STREAM_MAIN);
    return work->out;
}

/* A fusion stays on MAIN, where each kernel may start while the one before it runs. */
const float *gl_run_moe(const gl_moe *moe, const gl_moe_work *work, const gl_pass *pass) {
    if (fuse(moe, work, pass, GL_STREAM_MAIN))
        return work->out;
    gl_moe_call call = gl_moe_dispatch(moe, work, pass);
    gl_moe_compute(&call);
    return gl_moe_collect(&call);
}
