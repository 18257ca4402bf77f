/* gqa_dispatch.c: shares a step's rows out among the kernels of grouped-query attention and its
 * indexer. */
#include "kernels/cuda/gqa.h"

#include <assert.h>

#include "kernels/cuda/ops.h"

enum {
    BLOCKS_PER_MULTIPROCESSOR = 4, /* keys are split until there are about this many */
    MOST_SPLITS = 64,
    LEAST_SPAN_QUERIES = 64, /* fewer leave most of a block's warps idle */
    MOST_SCORES = 1 << 24,   /* at a time; bounds the scratch memory */
};

static bool fits_tensor_cores(const gl_cuda *cuda, const gl_gqa_shape *shape) {
    return cuda->device.dtype == GL_BF16 &&
           (shape->head_dim == 64 || shape->head_dim == 128 || shape->head_dim == 256);
}

static uint32_t splits_for(const gl_cuda *cuda, const gl_gqa_shape *shape, uint32_t rows) {
    uint32_t tiles = GL_CEIL_DIV(shape->heads / shape->kv_heads, GL_GQA_TILE_QUERIES);
    uint32_t blocks = rows * shape->kv_heads * tiles;
    uint32_t splits = BLOCKS_PER_MULTIPROCESSOR * cuda->multiprocessors / blocks;
    return cuda->device.deterministic ? 1 : GL_MAX(GL_MIN(splits, MOST_SPLITS), 1);
}

void gl_cuda_reserve_gqa(gl_cuda *cuda) {
    const gl_work_limits *limits = &cuda->limits;
    const gl_index_shape *index = &limits->index;
    gl_gqa_scratch *scratch = &cuda->gqa;
    if (fits_tensor_cores(cuda, &limits->gqa) && !cuda->device.deterministic) {
        uint32_t group = limits->gqa.heads / limits->gqa.kv_heads;
        size_t parts = (size_t)BLOCKS_PER_MULTIPROCESSOR * cuda->multiprocessors *
                       GL_MIN(group, GL_GQA_TILE_QUERIES);
        scratch->parts = gl_cuda_scratch(cuda, parts * limits->gqa.head_dim, sizeof(float));
        scratch->part_weights = gl_cuda_scratch(cuda, parts, sizeof(float));
    }
    if (index->heads) {
        size_t blocks = limits->context / index->block_tokens;
        scratch->index_queries =
            gl_cuda_scratch(cuda, (size_t)limits->rows * index->heads * index->head_dim,
                            gl_dtype_size(cuda->device.dtype));
        scratch->score_capacity = GL_MAX(GL_MIN(limits->rows * blocks, MOST_SCORES), blocks);
        scratch->block_scores = gl_cuda_scratch(cuda, scratch->score_capacity, sizeof(float));
    }
}

void gl_cuda_gqa_select(gl_device *device, gl_stream stream, const gl_gqa_select_op *op) {
    assert(stream == GL_STREAM_MAIN);
    gl_cuda *cuda = gl_cuda_of(device);
    const gl_batch *batch = &op->batch;
    if (batch->rows == 0)
        return;
    uint32_t tokens = batch->span_count ? 0 : cuda->limits.context;
    for (uint32_t i = 0; i < batch->span_count; i++)
        tokens = GL_MAX(tokens, batch->spans[i].first_position + batch->spans[i].rows);
    assert(tokens <= cuda->limits.context);
    uint32_t blocks = tokens / op->shape.block_tokens;
    uint32_t most_rows = blocks > op->shape.most_blocks
                             ? (uint32_t)(cuda->gqa.score_capacity / blocks)
                             : batch->rows;
    gl_index_store(cuda, op);
    for (uint32_t row = 0; row < batch->rows; row += most_rows)
        gl_index_choose(cuda, op, row, GL_MIN(batch->rows - row, most_rows), blocks);
}

static void attend_rows(gl_cuda *cuda, const gl_gqa_attend_op *op, uint32_t first, uint32_t end) {
    if (first < end)
        gl_gqa_attend_rows(cuda, op, first, end - first,
                           splits_for(cuda, &op->cache.shape, end - first));
}

/* Returns the first rows of a span: those with so few blocks that they see all their keys. */
static gl_span dense_part(const gl_gqa_attend_op *op, gl_span span) {
    if (op->blocks) {
        uint32_t end = (op->most_blocks + 1) * op->block_tokens - 1;
        span.rows = end > span.first_position ? GL_MIN(span.rows, end - span.first_position) : 0;
    }
    return span;
}

void gl_cuda_gqa_attend(gl_device *device, gl_stream stream, const gl_gqa_attend_op *op) {
    assert(stream == GL_STREAM_MAIN);
    gl_cuda *cuda = gl_cuda_of(device);
    const gl_gqa_shape *shape = &op->cache.shape;
    if (!fits_tensor_cores(cuda, shape)) {
        gl_gqa_attend_any(cuda, op);
        return;
    }
    gl_span_list list = {0};
    uint32_t done = 0;
    for (uint32_t i = 0; !device->deterministic && i < op->batch.span_count; i++) {
        gl_span span = dense_part(op, op->batch.spans[i]);
        if (span.rows * (shape->heads / shape->kv_heads) < LEAST_SPAN_QUERIES)
            continue;
        attend_rows(cuda, op, done, span.first_row);
        done = span.first_row + span.rows;
        if (gl_span_list_add(&list, span)) {
            gl_gqa_attend_spans(cuda, op, &list);
            list = (gl_span_list){0};
        }
    }
    gl_gqa_attend_spans(cuda, op, &list);
    attend_rows(cuda, op, done, op->batch.rows);
}
