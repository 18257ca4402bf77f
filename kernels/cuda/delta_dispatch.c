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

static uint32_t least_chunked_rows(const gl_cuda *cuda, const gl_delta_op *op) {
    return cuda->delta.chunks && gl_delta_fits_registers(&op->shape) ? LEAST_CHUNKED_ROWS
                                                                     : UINT32_MAX;
}

/* A step's decoding sequences come first. They are bound by memory, so they take the kernel of a
 * decode step, which fits two blocks on a multiprocessor. Returns how many spans it has taken. */
static uint32_t run_decoding_spans(gl_cuda *cuda, const gl_delta_op *op) {
    gl_delta_op part = *op;
    part.batch.rows = part.batch.span_count = 0;
    part.batch.span_rows = 1 + GL_MAX_DRAFTS;
    uint32_t taken = 0;
    while (taken < op->batch.span_count && op->batch.spans[taken].rows <= 1 + GL_MAX_DRAFTS)
        part.batch.rows += op->batch.spans[taken++].rows;
    gl_delta_by_tokens(cuda, &part, NULL, UINT32_MAX);
    return taken;
}

static void run_by_tokens(gl_cuda *cuda, const gl_delta_op *op) {
    gl_span_list list = {0};
    for (uint32_t i = run_decoding_spans(cuda, op); i < op->batch.span_count; i++)
        if (gl_span_list_add(&list, op->batch.spans[i]) || i + 1 == op->batch.span_count) {
            gl_delta_by_tokens(cuda, op, &list, least_chunked_rows(cuda, op));
            list = (gl_span_list){0};
        }
}

/* A span is cut only where the scratch memory is full, so no launch has two pieces of one. */
static void run_by_chunks(gl_cuda *cuda, const gl_delta_op *op) {
    gl_span_list list = {0};
    uint32_t room = cuda->delta.chunks;
    for (uint32_t i = 0; i < op->batch.span_count; i++) {
        gl_span rest = op->batch.spans[i];
        if (rest.rows < least_chunked_rows(cuda, op))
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
        gl_delta_by_tokens(cuda, op, NULL, UINT32_MAX);
        return;
    }
    run_by_tokens(cuda, op);
    run_by_chunks(cuda, op);
}
