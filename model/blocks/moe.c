/* Each lane of a stage has its own rows and holds some of each layer's experts, so rows travel to
 * the experts and results travel back.
 *
 * 1. Dispatch. A lane routes its rows, and sends all of them with their choices to every other
 *    lane. Sizes then depend on the row counts alone and not on the routing, so the host never
 *    waits for the device, and a decode step can be replayed as a graph.
 * 2. Compute. Once all rows are there, a lane runs the experts that it holds, and adds their
 *    weighted outputs into one partial sum a row. It sends each lane the partials of that lane's
 *    rows.
 * 3. Collect. A lane adds up the partials that it got, the identity experts and the shared expert.
 *    On a deterministic device these sums are exact (see GL_SUM_GRID), so the result does not
 *    depend on which lane held which expert.
 *
 * All of this is queued on the experts' stream, and a transfer is waited for only by the next call.
 * So MAIN is free meanwhile for the shared expert, or for a family's dense branch. A lane with no
 * rows still takes part, because the others need its experts. A stage of one lane exchanges
 * nothing, so it offers the whole mixture to the device as a fusion. */
#include "model/blocks/moe.h"

#include "kernels/fusions.h"

gl_moe_work gl_load_moe_work(gl_loader *loader, const gl_moe_config *config,
                             const gl_stage_plan *plan) {
    uint32_t all_rows = plan->rows * plan->lanes;
    uint32_t options = config->experts + config->identity_experts;
    size_t partial_bytes =
        config->width * (loader->device ? gl_partial_size(loader->device) : sizeof(double));
    gl_moe_work work = {.config = *config, .plan = *plan};
    work.logits = gl_load_buffer(loader, plan->rows, options * sizeof(float));
    work.inputs = gl_load_buffer(loader, all_rows, config->width * gl_dtype_size(loader->act));
    work.choices = gl_load_buffer(loader, all_rows, config->top_k * sizeof(gl_choice));
    work.partials = gl_load_buffer(loader, all_rows, partial_bytes);
    work.returned =
        plan->lanes > 1 ? gl_load_buffer(loader, all_rows, partial_bytes) : work.partials;
    work.out = gl_load_buffer(loader, plan->rows, config->width * sizeof(float));
    if (config->shared_width > 0) {
        work.shared_hidden =
            gl_load_buffer(loader, plan->rows, config->shared_width * gl_dtype_size(loader->act));
        work.shared = gl_load_buffer(loader, plan->rows, config->width * sizeof(float));
        work.shared_logits = gl_load_buffer(loader, plan->rows, sizeof(float));
    }

    gl_work_limits *limits = &loader->limits;
    limits->expert_rows = all_rows;
    limits->experts = plan->end_expert - plan->first_expert;
    limits->top_k = config->top_k;
    limits->width = config->width;
    limits->expert_width = config->expert_width;
    limits->route_options = options;
    return work;
}

static void load_router(gl_loader *loader, const char *name, const gl_moe_config *config,
                        gl_moe *moe) {
    uint32_t options = config->experts + config->identity_experts;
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

gl_moe gl_load_moe(gl_loader *loader, const char *name, const gl_moe_work *work) {
    const gl_moe_config *config = &work->config;
    gl_moe moe = {0};
    load_router(loader, name, config, &moe);

    uint32_t first = work->plan.first_expert, held = work->plan.end_expert - first;
    size_t parts = config->fused ? 1 : 2;
    gl_ffn_tensors expert = name_expert(name, config, 0);
    moe.gate_up = gl_new_matrix(loader, held, expert.gate_up, parts, true);
    moe.down = gl_new_matrix(loader, held, &expert.down, 1, false);
    for (uint32_t i = 0; i < held && gl_loader_ok(loader); i++) {
        expert = name_expert(name, config, first + i);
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

static uint32_t rows_before(const gl_pass *pass, uint32_t lane) {
    uint32_t rows = 0;
    for (uint32_t i = 0; i < lane; i++)
        rows += pass->lane_rows[i];
    return rows;
}

static void *row_at(void *rows, size_t row, size_t row_bytes) {
    return (char *)rows + row * row_bytes;
}

void *gl_moe_input(const gl_moe_work *work, const gl_pass *pass) {
    return row_at(work->inputs, rows_before(pass, work->plan.lane),
                  work->config.width * gl_dtype_size(pass->device->dtype));
}

static gl_choice *own_choices(const gl_moe_work *work, const gl_pass *pass) {
    return row_at(work->choices, rows_before(pass, work->plan.lane),
                  work->config.top_k * sizeof(gl_choice));
}

/* Adds the transfers that give every lane each lane's part of `rows`. */
static gl_transfer *share_rows(gl_transfer *next, const gl_stage_plan *plan, const gl_pass *pass,
                               void *rows, size_t row_bytes) {
    void *own = row_at(rows, rows_before(pass, plan->lane), row_bytes);
    for (uint32_t lane = 0, first = 0; lane < plan->lanes; first += pass->lane_rows[lane++]) {
        if (lane == plan->lane)
            continue;
        uint32_t peer = plan->first_rank + lane;
        *next++ = (gl_transfer){peer, true, own, pass->batch.rows * row_bytes};
        *next++ = (gl_transfer){peer, false, row_at(rows, first, row_bytes),
                                pass->lane_rows[lane] * row_bytes};
    }
    return next;
}

static void send_rows(const gl_moe_work *work, const gl_pass *pass) {
    const gl_moe_config *config = &work->config;
    gl_transfer transfers[4 * GL_MAX_LANES], *end = transfers;
    end = share_rows(end, &work->plan, pass, work->inputs,
                     config->width * gl_dtype_size(pass->device->dtype));
    end = share_rows(end, &work->plan, pass, work->choices, config->top_k * sizeof(gl_choice));
    pass->links->start(pass->links, GL_AMONG_LANES, GL_STREAM_EXPERTS, transfers,
                       (size_t)(end - transfers));
}

static void run_shared_expert(const gl_moe *moe, const gl_moe_work *work, const gl_pass *pass) {
    const void *in = gl_moe_input(work, pass);
    gl_run_linear(&moe->shared_gate, pass, in, GL_STORE_F32, work->shared_logits);
    gl_run_linear(&moe->shared.gate_up, pass, in, GL_STORE_ACT, work->shared_hidden);
    gl_run_linear(&moe->shared.down, pass, work->shared_hidden, GL_STORE_F32, work->shared);
}

static gl_route_op route_op(const gl_moe *moe, const gl_moe_work *work, const gl_pass *pass) {
    return (gl_route_op){.choices = own_choices(work, pass),
                         .logits = work->logits,
                         .bias = moe->bias,
                         .positions = pass->batch.positions,
                         .rows = pass->batch.rows,
                         .options = moe->router.rows,
                         .top_k = work->config.top_k,
                         .scale = (float)work->config.scale,
                         .normalize = work->config.normalize};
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
    return work->plan.lanes == 1 && GL_FUSE(pass->device, mixture, stream, &fusion);
}

gl_moe_call gl_moe_dispatch(const gl_moe *moe, const gl_moe_work *work, const gl_pass *pass) {
    gl_device *device = pass->device;
    device->order(device, GL_STREAM_MAIN, GL_STREAM_EXPERTS);
    gl_moe_call call = {moe, work, pass, fuse(moe, work, pass, GL_STREAM_EXPERTS)};
    if (call.fused)
        return call;
    device->matmul(device, GL_STREAM_EXPERTS,
                   &(gl_matmul_op){.out = work->logits,
                                   .in = gl_moe_input(work, pass),
                                   .matrix = &moe->router,
                                   .rows = pass->batch.rows,
                                   .epilogue = GL_STORE_F32});
    gl_route_op route = route_op(moe, work, pass);
    device->route(device, GL_STREAM_EXPERTS, &route);
    if (work->plan.lanes > 1)
        send_rows(work, pass);
    if (work->config.shared_width > 0)
        run_shared_expert(moe, work, pass);
    return call;
}

/* Sends every other lane the partials of its rows, and receives theirs for this lane's rows. */
static void return_partials(const gl_moe_work *work, const gl_pass *pass) {
    const gl_stage_plan *plan = &work->plan;
    size_t row_bytes = work->config.width * gl_partial_size(pass->device);
    size_t own_bytes = pass->batch.rows * row_bytes;
    gl_transfer transfers[2 * GL_MAX_LANES];
    size_t count = 0;
    for (uint32_t lane = 0, first = 0; lane < plan->lanes; first += pass->lane_rows[lane++]) {
        if (lane == plan->lane)
            continue;
        uint32_t peer = plan->first_rank + lane;
        transfers[count++] = (gl_transfer){peer, true, row_at(work->partials, first, row_bytes),
                                           pass->lane_rows[lane] * row_bytes};
        transfers[count++] =
            (gl_transfer){peer, false, row_at(work->returned, lane, own_bytes), own_bytes};
    }
    pass->links->start(pass->links, GL_AMONG_LANES, GL_STREAM_EXPERTS, transfers, count);
    if (own_bytes > 0)
        pass->device->copy(
            pass->device, GL_STREAM_EXPERTS, row_at(work->returned, plan->lane, own_bytes),
            row_at(work->partials, rows_before(pass, plan->lane), row_bytes), own_bytes);
}

void gl_moe_compute(const gl_moe_call *call) {
    const gl_moe_work *work = call->work;
    const gl_pass *pass = call->pass;
    if (call->fused)
        return;
    pass->links->join(pass->links, GL_AMONG_LANES, GL_STREAM_EXPERTS);
    pass->device->experts(pass->device, GL_STREAM_EXPERTS,
                          &(gl_experts_op){.partials = work->partials,
                                           .in = work->inputs,
                                           .choices = work->choices,
                                           .gate_up = &call->moe->gate_up,
                                           .down = &call->moe->down,
                                           .rows = rows_before(pass, work->plan.lanes),
                                           .top_k = work->config.top_k,
                                           .first_expert = work->plan.first_expert});
    if (work->plan.lanes > 1)
        return_partials(work, pass);
}

static void combine(const gl_moe_work *work, const gl_pass *pass) {
    pass->links->join(pass->links, GL_AMONG_LANES, GL_STREAM_EXPERTS);
    if (work->config.shared_width > 0)
        pass->device->order(pass->device, GL_STREAM_MAIN, GL_STREAM_EXPERTS);
    pass->device->combine(pass->device, GL_STREAM_EXPERTS,
                          &(gl_combine_op){.out = work->out,
                                           .partials = work->returned,
                                           .in = gl_moe_input(work, pass),
                                           .choices = own_choices(work, pass),
                                           .rows = pass->batch.rows,
                                           .width = work->config.width,
                                           .lanes = work->plan.lanes,
                                           .top_k = work->config.top_k,
                                           .first_identity = work->config.experts,
                                           .shared = work->shared,
                                           .shared_logits = work->shared_logits});
}

const float *gl_moe_collect(const gl_moe_call *call) {
    if (!call->fused)
        combine(call->work, call->pass);
    call->pass->device->order(call->pass->device, GL_STREAM_EXPERTS, GL_STREAM_MAIN);
    return call->work->out;
}

/* A fusion stays on MAIN, where each kernel may start while the one before it runs. */
const float *gl_run_moe(const gl_moe *moe, const gl_moe_work *work, const gl_pass *pass) {
    if (fuse(moe, work, pass, GL_STREAM_MAIN))
        return work->out;
    gl_moe_call call = gl_moe_dispatch(moe, work, pass);
    gl_moe_compute(&call);
    return gl_moe_collect(&call);
}
