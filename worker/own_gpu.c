/* Counting GPUs would not do: under srun --gpus-per-task=1 each worker sees one GPU, and all call
 * theirs number 0. So the workers compare UUIDs. */
#include "worker/own_gpu.h"

#include <stdlib.h>

#include "base/memory.h"
#include "parallel/transport/mpi_exchange.h"

/* Fills the entries of the workers before this one. */
static gl_status exchange_uuids(const gl_worker_context *ctx, gl_gpu_identity *gpus,
                                gl_error *err) {
    gl_exchange *exchange = gl_exchange_create(ctx->job, GL_TRAFFIC_START_UP);
    gl_status status = GL_OK;
    for (uint32_t peer = 0; peer < gl_job_place(ctx->job).workers && status == GL_OK; peer++) {
        bool send = peer > ctx->rank;
        gl_gpu_identity *gpu = send ? &ctx->device->gpu : &gpus[peer];
        if (peer != ctx->rank)
            status = gl_exchange_add(exchange,
                                     (gl_transfer){peer, send, gpu->uuid, sizeof gpu->uuid}, err);
    }
    if (status == GL_OK)
        status = gl_exchange_wait(exchange, GL_PEER_TIMEOUT_SECONDS, err);
    gl_exchange_destroy(exchange);
    return status;
}

gl_status gl_check_own_gpu(const gl_worker_context *ctx, gl_error *err) {
    if (ctx->device->kind != GL_DEVICE_CUDA)
        return GL_OK;
    const gl_gpu_identity *own = &ctx->device->gpu;
    gl_gpu_identity *earlier = gl_alloc(ctx->rank + 1, sizeof *earlier);
    gl_status status = exchange_uuids(ctx, earlier, err);
    for (uint32_t peer = 0; peer < ctx->rank && status == GL_OK && !own->shared; peer++)
        if (memcmp(earlier[peer].uuid, own->uuid, sizeof own->uuid) == 0)
            status = gl_fail(err, GL_FAILED_PRECONDITION,
                             "it has the same GPU as worker %u: %u workers on this host need a GPU "
                             "each, but it shows %u to this one; give each task its own, or use "
                             "--workers %u",
                             peer, gl_job_place(ctx->job).host_workers, own->visible, own->visible);
    free(earlier);
    return status;
}
