#include "worker/step/stage_io.h"

static size_t row_bytes(const gl_worker_context *ctx) {
    return ctx->model->info.stream_width * sizeof(float);
}

gl_stage_io gl_stage_io_load(gl_loader *loader, const gl_worker_context *ctx, gl_links *links) {
    gl_stage_io stage_io = {.ctx = ctx, .links = links};
    if (!ctx->plan.head && ctx->device->kind != GL_DEVICE_CUDA)
        stage_io.outgoing = gl_load_buffer(loader, ctx->plan.rows, row_bytes(ctx));
    return stage_io;
}

void gl_stage_io_receive(gl_stage_io *stage_io, float *x, uint32_t rows) {
    const gl_worker_context *ctx = stage_io->ctx;
    gl_links *links = stage_io->links;
    if (stage_io->sending_x)
        links->join(links, GL_TO_STAGE, GL_STREAM_MAIN);
    if (ctx->plan.embedding)
        return;
    gl_transfer transfer = {ctx->rank - gl_stage_workers(ctx->grid), false, x,
                            rows * row_bytes(ctx)};
    links->start(links, GL_FROM_STAGE, GL_STREAM_MAIN, &transfer, 1);
    links->join(links, GL_FROM_STAGE, GL_STREAM_MAIN);
}

void gl_stage_io_send(gl_stage_io *stage_io, float *x, uint32_t rows) {
    const gl_worker_context *ctx = stage_io->ctx;
    gl_links *links = stage_io->links;
    gl_transfer transfer = {ctx->rank + gl_stage_workers(ctx->grid), true, x,
                            rows * row_bytes(ctx)};
    if (stage_io->outgoing)
        links->join(links, GL_TO_STAGE, GL_STREAM_MAIN);
    stage_io->sending_x = !stage_io->outgoing || rows > ctx->plan.rows;
    if (!stage_io->sending_x) {
        ctx->device->copy(ctx->device, GL_STREAM_MAIN, stage_io->outgoing, x, transfer.bytes);
        transfer.data = stage_io->outgoing;
    }
    links->start(links, GL_TO_STAGE, GL_STREAM_MAIN, &transfer, 1);
}
