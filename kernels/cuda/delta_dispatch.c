/* delta_dispatch.c: sends each span through the gated delta rule a token or a chunk at a time. */
#include "kernels/cuda/delta.h"

#include <assert.h>

#include "kernels/cuda/ops.h"

enum {
    MOST_CHUNKS = 128, /* at a time; bounds the scratch memory */
    LEAST_CHUNKED_ROWS = GL_DELTA_CHUNK,
};

void gl_cuda_reserve_delta(gl_cuda *cuda) {
    const gl_delta_shape *shape = &cuda->limits.delta;
    if (cuda->device.deterministic || cuda->device.dtype != GL_BF16 ||
        !gl_delta_fits_registers(shape))
        return;
    size_t chunks = GL_MIN(2 * cuda->limits.rows / GL_DELTA_CHUNK, MOST_CHUNKS);
    cuda->delta = (gl_delta_scratch){
        .keys = gl_cuda_scratch(cuda, chunks * shape->key_heads, sizeof(gl_chunk_keys)),
        .mixing = gl_cuda_scratch(cuda, chunks * shape->value_heads, sizeof(gl_chunk_mixing)),
        .chunks = (uint32_t)chunks,
    };
}

static bool repays_chunking(const gl_cuda *cuda, const gl_delta_op *op, const gl_span *span) {
    return cuda->delta.chunks && gl_delta_fits_registers(&op->shape) &&
           span->rows >= LEAST_CHUNKED_ROWS;
}

static void run_by_tokens(gl_cuda *cuda, const gl_delta_op *op) {
    gl_span_list list = {0};
    for (const gl_span *span = op->batch.spans; span < op->batch.spans + op->batch.span_count;
         span++)
        if (!repays_chunking(cuda, op, span) && gl_span_list_add(&list, *span)) {
            gl_delta_by_tokens(cuda, op, &list);
            list = (gl_span_list){0};
        }
    gl_delta_by_tokens(cuda, op, &list);
}

/* A span is cut only where the scratch memory is full, so no launch has two pieces of one. */
static void run_by_chunks(gl_cuda *cuda, const gl_delta_op *op) {
    gl_span_list list = {0};
    uint32_t room = cuda->delta.chunks;
    for (uint32_t i = 0; i < op->batch.span_count; i++) {
        gl_span rest = op->batch.spans[i];
        if (!repays_chunking(cuda, op, &rest))
            continue;
        while (rest.rows > 0) {
            gl_span piece = rest;
            piece.rows = GL_MIN(rest.rows, room * GL_DELTA_CHUNK);
            rest.first_row += piece.rows;
            rest.first_position += piece.rows;
            rest.rows -= piece.rows;
            room -= GL_CEIL_DIV(piece.rows, GL_DELTA_CHUNK);
            if (gl_span_list_add(&list, piece) || room == 0) {
                gl_delta_by_chunks(cuda, op, &list);
                list = (gl_span_list){0};
                room = cuda->delta.chunks;
            }
        }
    }
    gl_delta_by_chunks(cuda, op, &list);
}

void gl_cuda_delta(gl_device *device, gl_stream stream, const gl_delta_op *op) {
    assert(stream == GL_STREAM_MAIN);
    gl_cuda *cuda = gl_cuda_of(device);
    if (op->batch.span_count == 0) {
        gl_delta_by_tokens(cuda, op, NULL);
        return;
    }
    run_by_tokens(cuda, op);
    run_by_chunks(cuda, op);
}
