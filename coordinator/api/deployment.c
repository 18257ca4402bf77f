#include "coordinator/api/deployment.h"

#include <stdlib.h>

#include "base/memory.h"
#include "kernels/ops.h"

gl_deployment gl_describe_deployment(const gl_cluster *cluster) {
    const gl_sizing *sizing = &cluster->sizing;
    const gl_model_info *model = sizing->costs->info;
    gl_deployment deployment = GRAMLINE__V1__DEPLOYMENT__INIT;
    deployment.device = cluster->workers[0].device;
    deployment.gpus = sizing->gpus;
    deployment.dtype = sizing->options.dtype == GL_BF16 ? "bf16" : "f32";
    deployment.quantize = (char *)gl_quantize_name(model->options.quantize);
    deployment.fp8_activations = model->options.fp8_activations;
    deployment.tables = (char *)gl_table_place_name(cluster->layout.tables);
    deployment.deterministic = sizing->options.deterministic || !sizing->gpus;
    deployment.stages = cluster->layout.stages;
    deployment.lanes = cluster->layout.lanes;
    deployment.tensor_parallel = cluster->layout.tp_size;
    deployment.threads = cluster->workers[0].threads;
    deployment.max_batch_tokens = sizing->max_batch_tokens;
    deployment.max_sequences = sizing->max_sequences;
    deployment.kv_tokens = cluster->pages * GL_PAGE_TOKENS;
    for (uint32_t rank = 0; rank < cluster->worker_count; rank++)
        deployment.weight_bytes += cluster->workers[rank].bytes;
    if (cluster->layout.tables == GL_TABLES_HOST)
        deployment.host_table_bytes = model->table_rows * sizing->costs->table_row_bytes;
    deployment.state_slots = cluster->state_slots;
    return deployment;
}

gl_step_limit gl_count_step_limit(const gl_model_costs *costs,
                                  const gl_step_limit_request *request) {
    gl_span_shape *spans = gl_alloc(request->n_spans, sizeof *spans);
    for (size_t i = 0; i < request->n_spans; i++) {
        const Gramline__V1__SpanShape *span = request->spans[i];
        spans[i] = (gl_span_shape){span->sequences, span->tokens, span->cached, 1};
    }
    gl_step_cost cost = gl_share_cost(costs, &(gl_step_share){.end_layer = costs->info->layers,
                                                              .experts = costs->info->experts,
                                                              .spans = spans,
                                                              .span_count = request->n_spans});
    free(spans);
    gl_step_limit limit = GRAMLINE__V1__STEP_LIMIT__INIT;
    limit.bytes = cost.bytes;
    limit.flops = cost.flops;
    limit.fp8_flops = cost.fp8_flops;
    const gl_peaks *peaks = request->peaks;
    limit.seconds = gl_step_limit_seconds(
        &cost, (gl_effort){peaks->bytes_per_second, peaks->flops, peaks->fp8_flops});
    return limit;
}
