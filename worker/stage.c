#include "worker/stage.h"

#include <stdlib.h>

#include "base/memory.h"
#include "parallel/transport/mpi_links.h"
#include "worker/own_gpu.h"
#include "worker/step/clip_step.h"
#include "worker/step/token_step.h"

struct gl_stage {
    const gl_cell *cell;
    gl_links *links;
    void *weights; /* the family's stage */
    uint64_t weight_bytes;
    gl_table_shard shard;
    gl_relay relay;
    gl_token_step tokens; /* a model uses one of these two */
    gl_clip_step clips;
};

static gl_status load_weights(gl_stage *stage, gl_error *err) {
    const gl_cell *cell = stage->cell;
    const gl_model *model = cell->model;
    gl_device *device = cell->device;
    gl_loader loader = gl_model_loader(model, device->dtype);
    loader.device = device;
    loader.limits.rows = cell->plan.rows;
    GL_TRY(gl_pool_create(cell->threads, &loader.pool, err));
    stage->weights = model->family->load_stage(model->config, &cell->plan, &loader);
    stage->relay = gl_load_relay(&loader, cell, stage->links);
    gl_table_shard_load(&stage->shard, cell, &loader);
    gl_pool_destroy(loader.pool);
    if (!gl_loader_ok(&loader)) {
        *err = loader.error;
        return err->status;
    }
    stage->weight_bytes = loader.weight_bytes;
    loader.limits.context = cell->setup->max_context;
    GL_TRY(device->finish(device, GL_STREAM_MAIN, err));
    return device->reserve(device, &loader.limits, err);
}

gl_status gl_stage_load(const gl_cell *cell, gl_stage **out, gl_error *err) {
    gl_stage *stage = *out = gl_alloc(1, sizeof *stage);
    stage->cell = cell;
    GL_TRY(gl_check_own_gpu(cell, err));
    GL_TRY(gl_links_open(cell->job, cell->device, cell->plan.lanes, GL_PEER_TIMEOUT_SECONDS,
                         &stage->links, err));
    stage->links = gl_step_timer_watch(cell->timer, stage->links);
    GL_TRY(load_weights(stage, err));
    if (!cell->model->family->speech)
        return gl_token_step_init(&stage->tokens, cell, stage->weights, &stage->shard,
                                  &stage->relay, err);
    gl_clip_step_init(&stage->clips, cell, stage->weights, &stage->relay);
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
    return stage->cell->model->family->speech ? gl_clip_step_allocate(&stage->clips, sizes, err)
                                              : gl_token_step_allocate(&stage->tokens, sizes, err);
}

gl_status gl_stage_run(gl_stage *stage, const gl_step_message *step,
                       Gramline__Control__StepResult **result, gl_error *err) {
    *result = NULL;
    return stage->cell->model->family->speech
               ? gl_clip_step_run(&stage->clips, step, result, err)
               : gl_token_step_run(&stage->tokens, step, result, err);
}

gl_status gl_stage_finish_sending(gl_stage *stage, gl_error *err) {
    stage->links->join(stage->links, GL_TO_STAGE, GL_STREAM_MAIN);
    return stage->links->finish(stage->links, GL_STREAM_MAIN, err);
}
