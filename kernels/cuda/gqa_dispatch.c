/* gqa_dispatch.c: shares a step's rows out among the kernels of grouped-query attention and its
 * indexer. */
#include "kernels/cuda/gqa.h"

#include <assert.h>

#include "kernels/cuda/attention_parts.h"
#include "kernels/cuda/ops.h"

enum {
    BLOCKS_PER_MULTIPROCESSOR = 4, /* keys are split until there are about this many */
    MOST_SPLITS = 64,
    LEAST_SPAN_QUERIES = 64, /* fewer leave most of a block's warps idle */
    MOST_SCORES = 1 << 24,   /* at a time; bounds the scratch memory */
    /* A sparse row gathers its keys for itself, at the speed of the L2 cache. Until its context is
     * this many times its budget, it costs less to score all the keys with wgmma and hide most. */
    MOST_MASKED_BUDGETS = 8,
};

static bool fits_tensor_cores(const gl_cuda *cuda, const gl_gqa_shape *shape) {
    return cuda->device.dtype == GL_BF16 &&
           (shape->head_dim == 64 || shape->head_dim == 128 || shape->head_dim == 256);
}

static uint32_t splits_for(const gl_cuda *cuda, const gl_gqa_shape *shape, uint32_t rows) {
    uint32_t tiles = GL_CEIL_DIV(shape->heads / shape->kv_heads, GL_GQA_TILE_QUERIES);
    uint32_t blocks = rows * shape->kv_heads * tiles;
    uint32_t splits = BLOCKS_PER_MULTIPROCESSOR * cuda->multiprocessors / blocks;
    return GL_MAX(GL_MIN(splits, MOST_SPLITS), 1);
}

/* Returns the most keys that a row with `context` tokens sees. Dense attention has no blocks. */
static uint32_t keys_seen(uint32_t context, uint32_t most_blocks, uint32_t block_tokens) {
    return most_blocks ? GL_MIN(context, (most_blocks + 1) * block_tokens - 1) : context;
}

/* Counts the parts of single heads that scratch memory must hold. */
static size_t most_head_parts(const gl_cuda *cuda) {
    const gl_work_limits *limits = &cuda->limits;
    if (!cuda->device.deterministic)
        return (size_t)BLOCKS_PER_MULTIPROCESSOR * cuda->multiprocessors *
               GL_MIN(limits->gqa.heads / limits->gqa.kv_heads, GL_GQA_TILE_QUERIES);
    size_t parts = (size_t)limits->rows * gl_most_fixed_parts(limits->context);
    return GL_MIN(parts, GL_ROUND_FIXED_PARTS) * limits->gqa.heads;
}

void gl_cuda_reserve_gqa(gl_cuda *cuda) {
    const gl_work_limits *limits = &cuda->limits;
    const gl_index_shape *index = &limits->index;
    gl_gqa_scratch *scratch = &cuda->gqa;
    if (fits_tensor_cores(cuda, &limits->gqa)) {
        size_t parts = most_head_parts(cuda);
        scratch->parts = gl_cuda_scratch(cuda, parts * limits->gqa.head_dim, sizeof(float));
        scratch->part_weights = gl_cuda_scratch(cuda, parts, sizeof(float));
    }
    if (cuda->has_wgmma && cuda->device.dtype == GL_BF16 && !cuda->device.deterministic &&
        index->most_blocks) {
        uint32_t keys = MOST_MASKED_BUDGETS * index->most_blocks * index->block_tokens;
        scratch->masked_keys = GL_ROUND_UP(GL_MIN(keys, limits->context), GL_GQA_MASK_KEYS);
        scratch->masks = gl_cuda_scratch(cuda, limits->rows, scratch->masked_keys / 8);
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

void gl_gqa_choose_blocks(gl_cuda *cuda, const gl_gqa_select_op *op) {
    const gl_batch *batch = &op->batch;
    if (batch->rows == 0)
        return;
    uint32_t tokens = gl_longest_context(cuda, batch);
    assert(tokens <= cuda->limits.context);
    uint32_t blocks = op->blocks ? tokens / op->shape.block_tokens : 0;
    uint32_t most_rows = blocks > op->shape.most_blocks
                             ? (uint32_t)(cuda->gqa.score_capacity / blocks)
                             : batch->rows;
    for (uint32_t row = 0; row < batch->rows; row += most_rows)
        gl_index_choose(cuda, op, row, GL_MIN(batch->rows - row, most_rows), blocks);
}

void gl_cuda_gqa_select(gl_device *device, gl_stream stream, const gl_gqa_select_op *op) {
    assert(stream == GL_STREAM_MAIN);
    if (op->batch.rows == 0)
        return;
    gl_index_store(gl_cuda_of(device), op);
    gl_gqa_choose_blocks(gl_cuda_of(device), op);
}

static void attend_rows(gl_cuda *cuda, const gl_gqa_attend_op *op, uint32_t first, uint32_t end) {
    bool fixed = cuda->device.deterministic;
    uint32_t parts = gl_most_fixed_parts(keys_seen(
        gl_longest_context(cuda, &op->batch), op->blocks ? op->most_blocks : 0, op->block_tokens));
    uint32_t most_rows = fixed && parts > 1 ? GL_ROUND_FIXED_PARTS / parts : end - first;
    for (; first < end; first += most_rows) {
        uint32_t rows = GL_MIN(end - first, most_rows);
        uint32_t splits = splits_for(cuda, &op->cache.shape, rows);
        uint32_t most_parts = fixed ? parts : splits;
        gl_gqa_attend_rows(cuda, op, first, rows, most_parts, GL_MIN(splits, most_parts));
    }
}

/* One block walks all of a masked row's keys, while gathering can use the whole GPU for a few rows.
 * So masks need more rows, the smaller the share of the keys that a row sees. */
static bool repays_masks(const gl_cuda *cuda, const gl_gqa_attend_op *op, gl_span span) {
    uint64_t keys = GL_MIN(span.first_position + span.rows, cuda->gqa.masked_keys);
    if (!cuda->has_wgmma || keys <= span.first_position)
        return false;
    uint64_t gathered = (keys - span.first_position) * op->cache.shape.kv_heads * op->most_blocks *
                        op->block_tokens;
    return 2 * gathered >= keys * cuda->multiprocessors;
}

/* Returns the first rows of a span: those that see all their keys, or whose keys fit a mask. */
static gl_span dense_part(const gl_cuda *cuda, const gl_gqa_attend_op *op, gl_span span) {
    if (op->blocks) {
        uint32_t end = (op->most_blocks + 1) * op->block_tokens - 1;
        if (repays_masks(cuda, op, span))
            end = GL_MAX(end, cuda->gqa.masked_keys);
        span.rows = end > span.first_position ? GL_MIN(span.rows, end - span.first_position) : 0;
    }
    return span;
}

static void attend_spans(gl_cuda *cuda, const gl_gqa_attend_op *op, const gl_span_list *spans) {
    (cuda->has_wgmma ? gl_gqa_attend_spans_hopper : gl_gqa_attend_spans)(cuda, op, spans);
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
        gl_span span = dense_part(cuda, op, op->batch.spans[i]);
        if (span.rows * (shape->heads / shape->kv_heads) < LEAST_SPAN_QUERIES)
            continue;
        attend_rows(cuda, op, done, span.first_row);
        done = span.first_row + span.rows;
        if (gl_span_list_add(&list, span)) {
            attend_spans(cuda, op, &list);
            list = (gl_span_list){0};
        }
    }
    attend_spans(cuda, op, &list);
    attend_rows(cuda, op, done, op->batch.rows);
}
