#include "worker/stage.h"

#include <stdlib.h>

#include "base/memory.h"
#include "parallel/transport/mpi_links.h"
#include "worker/own_gpu.h"
#include "worker/step/clip_step.h"
#include "worker/step/token_step.h"

struct gl_stage {
    const gl_worker_context *ctx;
    gl_links *links;
    void *weights; /* the family's stage */
    uint64_t weight_bytes;
    gl_table_shard shard;
    gl_stage_io stage_io;
    gl_token_step tokens; /* a model uses one of these two */
    gl_clip_step clips;
};

static gl_status load_weights(gl_stage *stage, gl_error *err) {
    const gl_worker_context *ctx = stage->ctx;
    const gl_model *model = ctx->model;
    gl_device *device = ctx->device;
    gl_loader loader = gl_model_loader(model, device->dtype);
    loader.device = device;
    loader.limits.rows = ctx->plan.rows;
    GL_TRY(gl_pool_create(ctx->threads, &loader.pool, err));
    gl_stage_plan plan = ctx->plan;
    plan.links = stage->links;
    stage->weights = gl_load_stage(model, &plan, &loader);
    stage->stage_io = gl_stage_io_load(&loader, ctx, stage->links);
    gl_table_shard_load(&stage->shard, ctx, &loader);
    gl_pool_destroy(loader.pool);
    if (!gl_loader_ok(&loader)) {
        *err = loader.error;
        return err->status;
    }
    stage->weight_bytes = loader.weight_bytes;
    loader.limits.context = ctx->setup->max_context;
    GL_TRY(device->finish(device, GL_STREAM_MAIN, err));
    return device->reserve(device, &loader.limits, err);
}

gl_status gl_stage_load(const gl_worker_context *ctx, gl_stage **out, gl_error *err) {
    gl_stage *stage = *out = gl_alloc(1, sizeof *stage);
    stage->ctx = ctx;
    GL_TRY(gl_check_own_gpu(ctx, err));
    GL_TRY(gl_links_open(ctx->job, ctx->device, ctx->grid, ctx->model->info.experts > 0,
                         GL_PEER_TIMEOUT_SECONDS, &stage->links, err));
    stage->links = gl_step_timer_watch(ctx->timer, stage->links);
    GL_TRY(load_weights(stage, err));
    if (!ctx->model->family->speech)
        return gl_token_step_init(&stage->tokens, ctx, stage->weights, &stage->shard,
                                  &stage->stage_io, err);
    gl_clip_step_init(&stage->clips, ctx, stage->weights, &stage->stage_io);
    return GL_OK;
}

void gl_stage_destroy(gl_stage *stage) {
    if (!stage)
        return;
    if (stage->links)
        stage->links->close(stage->links);
    gl_token_step_free(&stage->tokens);
    gl_clip_step_free(&stage->clips);
    gl_table_shard_free(&stage->shard);
    free(stage->weights);
    free(stage);
}

uint64_t gl_stage_weight_bytes(const gl_stage *stage) {
    return stage->weight_bytes;
}

const gl_table_shard *gl_stage_shard(const gl_stage *stage) {
    return &stage->shard;
}

gl_status gl_stage_allocate_cache(gl_stage *stage, const gl_start_message *sizes, gl_error *err) {
    return stage->ctx->model->family->speech ? gl_clip_step_allocate(&stage->clips, sizes, err)
                                             : gl_token_step_allocate(&stage->tokens, sizes, err);
}

gl_status gl_stage_run(gl_stage *stage, const gl_step_message *step, gl_step_result **result,
                       gl_error *err) {
    *result = NULL;
    return stage->ctx->model->family->speech ? gl_clip_step_run(&stage->clips, step, result, err)
                                             : gl_token_step_run(&stage->tokens, step, result, err);
}

gl_status gl_stage_finish_sending(gl_stage *stage, gl_error *err) {
    stage->links->join(stage->links, GL_TO_STAGE, GL_STREAM_MAIN);
    return stage->links->finish(stage->links, GL_STREAM_MAIN, err);
}
