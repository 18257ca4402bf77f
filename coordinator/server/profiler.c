#include "coordinator/server/profiler.h"

#include "base/clock.h"
#include "coordinator/api/deployment.h"
#include "coordinator/api/request/clip_fields.h"

static gl_status get_deployment(gl_rpc_call *call, const gl_inference *service, gl_error *err) {
    GL_TRY(gl_rpc_skip_one(call, &gramline__v1__get_deployment_request__descriptor, err));
    gl_cluster *cluster = gl_engine_hold_cluster(service->engine);
    gl_deployment deployment = gl_describe_deployment(cluster);
    gl_status status = gl_rpc_write(call, &deployment.base, err);
    gl_cluster_release(cluster);
    return status;
}

typedef struct {
    gl_step_times_request request;
    double called;
    gl_rpc_call *call;
    gl_cluster *cluster; /* held if it has replied */
    gl_from_worker **replies;
} times_operation;

static gl_status ask_times(gl_cluster *cluster, void *context, gl_error *err) {
    times_operation *operation = context;
    if (gl_rpc_is_over(operation->call)) /* it ended while it waited for its turn */
        return GL_OK;
    double asked = gl_seconds();
    GL_TRY(gl_cluster_ask(cluster, GL_TO_WORKER(TIMES, times, &operation->request),
                          GL_FROM_WORKER(TIMES), &operation->replies, err));
    double answered = gl_seconds();
    operation->cluster = gl_cluster_hold(cluster);
    for (uint32_t rank = 0; rank < cluster->worker_count; rank++) {
        gl_worker_times *times = operation->replies[rank]->times;
        double offset = gl_clock_offset(times->clock, asked, answered);
        for (size_t i = 0; i < times->n_steps; i++)
            times->steps[i]->began += offset;
        times->clock = operation->called;
    }
    return GL_OK;
}

static gl_status get_step_times(gl_rpc_call *call, const gl_inference *service, gl_error *err) {
    void *request;
    GL_TRY(gl_rpc_read_one(call, &gramline__v1__get_step_times_request__descriptor, &request, err));
    /* Only the known fields are passed on, because a message that is too long for the control link
     * would end the workers. */
    times_operation operation = {GRAMLINE__V1__GET_STEP_TIMES_REQUEST__INIT, .called = gl_seconds(),
                                 .call = call};
    operation.request.first_step = ((gl_step_times_request *)request)->first_step;
    operation.request.most_steps = ((gl_step_times_request *)request)->most_steps;
    gl_message_free(request);
    GL_TRY(gl_engine_run_operation(service->engine, ask_times, &operation, err));
    gl_cluster *cluster = operation.cluster;
    if (!cluster)
        return gl_fail(err, GL_CANCELLED, "the call was cancelled");
    gl_share memory = {.quota = service->rules.memory};
    size_t steps = 0;
    for (uint32_t rank = 0; rank < cluster->worker_count; rank++)
        steps += operation.replies[rank]->times->n_steps;
    gl_status status = GL_OK;
    if (!gl_share_resize(&memory, steps * sizeof **operation.replies[0]->times->steps, 0))
        status = gl_fail(err, GL_RESOURCE_EXHAUSTED,
                         GL_BUSY ": it has no room in --queue-memory for %zu steps", steps);
    for (uint32_t rank = 0; rank < cluster->worker_count && status == GL_OK; rank++)
        status = gl_rpc_write(call, &operation.replies[rank]->times->base, err);
    gl_cluster_free_replies(cluster, operation.replies);
    gl_share_resize(&memory, 0, 0);
    gl_cluster_release(cluster);
    return status;
}

typedef struct {
    gl_rpc_call *call;
    gl_cluster_peaks peaks;
} peaks_operation;

static gl_status measure(gl_cluster *cluster, void *context, gl_error *err) {
    peaks_operation *operation = context;
    return gl_rpc_is_over(operation->call) ? GL_OK
                                           : gl_cluster_measure(cluster, &operation->peaks, err);
}

static gl_status measure_peaks(gl_rpc_call *call, const gl_inference *service, gl_error *err) {
    GL_TRY(gl_rpc_skip_one(call, &gramline__v1__measure_peaks_request__descriptor, err));
    gl_engine_status now = gl_engine_get_status(service->engine);
    if (now.waiting + now.running > 0)
        return gl_fail(err, GL_FAILED_PRECONDITION,
                       "other requests are open, and would be held up");
    peaks_operation operation = {.call = call};
    GL_TRY(gl_engine_run_operation(service->engine, measure, &operation, err));
    gl_cluster_peaks measured = operation.peaks;
    if (!(measured.bytes_per_second > 0))
        return gl_fail(err, GL_RESOURCE_EXHAUSTED, "a worker has no memory left to measure with");
    gl_peaks peaks = GRAMLINE__V1__PEAKS__INIT;
    peaks.bytes_per_second = measured.bytes_per_second;
    peaks.flops = measured.flops;
    peaks.fp8_flops = measured.fp8_flops;
    return gl_rpc_write(call, &peaks.base, err);
}

/* A speech encoder is bound by arithmetic, so its limit counts no bytes. */
static gl_status answer_for_clips(gl_rpc_call *call, const gl_model_costs *costs,
                                  const gl_step_limit_request *request, gl_error *err) {
    gl_step_limit limit = GRAMLINE__V1__STEP_LIMIT__INIT;
    for (size_t i = 0; i < request->n_spans; i++) {
        const Gramline__V1__SpanShape *span = request->spans[i];
        gl_key_mask mask = {.kind = GL_MASK_FULL};
        if (span->tokens > costs->info->max_context ||
            (*span->attention && !gl_parse_mask(span->attention, &mask)))
            return gl_fail(err, GL_INVALID_ARGUMENT,
                           "spans[%zu] is too long, or has no valid attention", i);
        if (span->tokens > 0)
            limit.flops += span->sequences * gl_clip_flops(costs, span->tokens, mask);
    }
    limit.seconds = limit.flops / request->peaks->flops;
    return gl_rpc_write(call, &limit.base, err);
}

static gl_status answer_step_limit(gl_rpc_call *call, const gl_model_costs *costs,
                                   const gl_step_limit_request *request, gl_error *err) {
    if (request->n_spans > GL_MOST_SPAN_SHAPES)
        return gl_fail(err, GL_INVALID_ARGUMENT, "a step has at most %d spans",
                       GL_MOST_SPAN_SHAPES);
    if (!request->peaks || !(request->peaks->bytes_per_second > 0 && request->peaks->flops > 0))
        return gl_fail(err, GL_INVALID_ARGUMENT, "both peaks must be above 0");
    if (gl_is_speech_model(costs->info))
        return answer_for_clips(call, costs, request, err);
    gl_step_limit limit = gl_count_step_limit(costs, request);
    return gl_rpc_write(call, &limit.base, err);
}

static gl_status get_step_limit(gl_rpc_call *call, const gl_inference *service, gl_error *err) {
    void *request;
    GL_TRY(gl_rpc_read_one(call, &gramline__v1__get_step_limit_request__descriptor, &request, err));
    gl_cluster *cluster = gl_engine_hold_cluster(service->engine);
    gl_status status = answer_step_limit(call, cluster->sizing.costs, request, err);
    gl_cluster_release(cluster);
    gl_message_free(request);
    return status;
}

static const gl_method methods[] = {
    {"GetDeployment", .handle = get_deployment},
    {"GetStepTimes", .handle = get_step_times},
    {"MeasurePeaks", .handle = measure_peaks},
    {"GetStepLimit", .handle = get_step_limit},
    {0},
};

const gl_service gl_profiler_service = {GL_PROFILER_SERVICE, methods};
