/* attention_dispatch.c: chooses absorbed or expanded attention for each span, and runs their
 * products. */
#include "kernels/cuda/attention.h"

#include <assert.h>

#include "kernels/cuda/attention_parts.h"
#include "kernels/cuda/blas.h"
#include "kernels/cuda/ops.h"

enum {
    MOST_ABSORBED_ROWS = 2048, /* at a time; these three bound the scratch memory */
    MOST_EXPANDED_TOKENS = 1 << 17,
    MOST_EXPANDED_HEAD_TOKENS = 1 << 18,
    LEAST_EXPANDED_ROWS = 192, /* fewer do not repay rebuilding the keys */
    MOST_TILE_BLOCKS = 4,
};

static bool fits_tensor_cores(const gl_cuda *cuda, const gl_mla_shape *shape) {
    return cuda->device.dtype == GL_BF16 && shape->kv_rank == GL_MLA_KV_RANK &&
           shape->rope_dim == GL_MLA_ROPE_DIM && shape->nope_dim % 2 == 0;
}

static bool may_expand(const gl_cuda *cuda, const gl_mla_shape *shape) {
    return gl_blas_allowed(cuda) && fits_tensor_cores(cuda, shape) &&
           shape->nope_dim == GL_MLA_NOPE_DIM && shape->v_dim == GL_MLA_V_DIM;
}

void gl_cuda_reserve_attention(gl_cuda *cuda) {
    const gl_work_limits *limits = &cuda->limits;
    const gl_mla_shape *shape = &limits->mla;
    gl_attention_scratch *scratch = &cuda->attention;
    size_t row = (size_t)shape->heads * shape->kv_rank;
    size_t rows = GL_MIN(limits->rows, MOST_ABSORBED_ROWS);
    scratch->queries = gl_cuda_scratch(cuda, rows * row, gl_dtype_size(cuda->device.dtype));
    scratch->outputs = gl_cuda_scratch(cuda, rows * row, gl_dtype_size(cuda->device.dtype));
    if (fits_tensor_cores(cuda, shape)) {
        size_t round_rows = GL_MIN(rows, GL_MLA_ROUND_ROWS);
        size_t parts =
            cuda->device.deterministic
                ? GL_MIN(round_rows * gl_most_fixed_parts(limits->context), GL_ROUND_FIXED_PARTS) *
                      shape->heads
                : round_rows * shape->heads +
                      GL_MAX((size_t)cuda->multiprocessors * GL_MLA_BLOCK_QUERIES, shape->heads);
        scratch->parts = gl_cuda_scratch(cuda, parts, sizeof(gl_bf16[GL_MLA_KV_RANK]));
        scratch->part_weights = gl_cuda_scratch(cuda, parts, sizeof(float));
        scratch->row_parts = gl_cuda_scratch(cuda, round_rows, sizeof *scratch->row_parts);
    }
    if (may_expand(cuda, shape) && limits->rows >= LEAST_EXPANDED_ROWS) {
        uint32_t tokens = GL_MIN(limits->context, MOST_EXPANDED_TOKENS);
        uint32_t head_tokens = GL_MIN(tokens * shape->heads, MOST_EXPANDED_HEAD_TOKENS);
        scratch->expanded_tokens = tokens;
        scratch->expanded_head_tokens = head_tokens;
        scratch->latents =
            gl_cuda_scratch(cuda, tokens, sizeof(gl_bf16[GL_MLA_KV_RANK + GL_MLA_ROPE_DIM]));
        scratch->keys = gl_cuda_scratch(cuda, head_tokens, sizeof(gl_bf16[GL_MLA_NOPE_DIM]));
        scratch->values = gl_cuda_scratch(cuda, head_tokens, sizeof(gl_bf16[GL_MLA_V_DIM]));
    }
}

/* Multiplies each head's part of a row by that head's matrix. */
static void project_heads(gl_cuda *cuda, const gl_matrix *matrix, void *out, const void *in,
                          uint32_t in_head_width, uint32_t rows) {
    gl_gemm gemm = gl_gemm_of(cuda, matrix, out, in, rows);
    gemm.in_group_stride = in_head_width;
    gemm.in_stride = matrix->groups * in_head_width;
    gemm.out_group_stride = matrix->rows;
    gemm.out_stride = matrix->groups * matrix->rows;
    gl_gemm_run(cuda, GL_STREAM_MAIN, &gemm);
}

/* A tile takes the rows that fill a block. Where every span has more, or a decode step has drafts,
 * it takes several blocks, which then read the same pages at the same time. */
static uint32_t hopper_tile_rows(const gl_cuda *cuda, uint32_t heads, const gl_batch *step) {
    uint32_t blocks = GL_MIN(cuda->multiprocessors, MOST_TILE_BLOCKS);
    uint32_t rows = blocks * GL_MLA_BLOCK_QUERIES / heads;
    if (step->span_count == 0)
        rows = GL_MIN(rows, step->span_rows);
    for (uint32_t i = 0; i < step->span_count; i++)
        rows = GL_MIN(rows, step->spans[i].rows);
    rows = GL_MAX(rows, GL_MLA_BLOCK_QUERIES / heads);
    return GL_MAX(GL_MIN(rows, GL_MLA_BLOCK_QUERIES), 1);
}

void gl_attend_in_rounds(gl_cuda *cuda, gl_absorbed_attention whole, const gl_batch *step) {
    const gl_mla_shape *shape = &whole.cache.shape;
    whole.fixed_parts = cuda->device.deterministic;
    /* One kernel takes every row count, since wgmma and mma.sync need not round alike. */
    bool hopper = cuda->has_wgmma && shape->nope_dim % 8 == 0;
    whole.tile_rows = hopper ? hopper_tile_rows(cuda, shape->heads, step) : 1;
    whole.parts = cuda->attention.parts;
    whole.part_weights = cuda->attention.part_weights;
    whole.row_parts = cuda->attention.row_parts;
    uint32_t block_queries = hopper ? GL_MLA_BLOCK_QUERIES : GL_MLA_BLOCK_HEADS;
    uint32_t tile_blocks = GL_CEIL_DIV(whole.tile_rows * shape->heads, block_queries);
    uint32_t stretches = GL_MAX(cuda->multiprocessors / tile_blocks, 1);
    uint32_t most_parts =
        whole.fixed_parts ? gl_most_fixed_parts(gl_longest_context(cuda, step)) : 1;
    uint32_t most_rows = GL_MIN(GL_ROUND_FIXED_PARTS / most_parts, GL_MLA_ROUND_ROWS);
    for (uint32_t row = 0; row < whole.batch.rows; row += most_rows) {
        size_t skipped = (size_t)row * shape->heads;
        gl_absorbed_attention round = whole;
        round.out = (gl_bf16 *)whole.out + skipped * shape->kv_rank;
        round.latents = (const gl_bf16 *)whole.latents + skipped * shape->kv_rank;
        round.queries =
            (const gl_bf16 *)whole.queries + skipped * (shape->nope_dim + shape->rope_dim);
        round.batch.rows = GL_MIN(whole.batch.rows - row, most_rows);
        round.batch.positions += row;
        round.batch.page_starts += row;
        /* Later stretches have later tiles, so no two of their parts come to the same slot. */
        round.part_stride = whole.fixed_parts ? round.batch.rows : whole.tile_rows;
        (hopper ? gl_attend_absorbed_hopper : gl_attend_absorbed)(cuda, &round, stretches,
                                                                  tile_blocks);
        gl_attend_merge(cuda, &round);
    }
}

static void attend_absorbed(gl_cuda *cuda, const gl_mla_attend_op *op, uint32_t first_row,
                            uint32_t end_row) {
    const gl_mla_shape *shape = &op->cache.shape;
    uint32_t query_width = shape->nope_dim + shape->rope_dim;
    for (uint32_t row = first_row; row < end_row; row += MOST_ABSORBED_ROWS) {
        uint32_t rows = GL_MIN(end_row - row, MOST_ABSORBED_ROWS);
        size_t skipped = (size_t)row * shape->heads * gl_dtype_size(cuda->device.dtype);
        gl_absorbed_attention part = {
            .out = cuda->attention.outputs,
            .latents = cuda->attention.queries,
            .queries = (const char *)op->queries + skipped * query_width,
            .scale = op->scale,
            .act = cuda->device.dtype,
            .cache = op->cache,
            .batch = {.rows = rows,
                      .positions = op->batch.positions + row,
                      .page_starts = op->batch.page_starts + row,
                      .pages = op->batch.pages},
        };
        project_heads(cuda, op->key_up, cuda->attention.queries, part.queries, query_width, rows);
        if (fits_tensor_cores(cuda, shape))
            gl_attend_in_rounds(cuda, part, &op->batch);
        else
            gl_attend_any(cuda, &part);
        project_heads(cuda, op->value_up, (char *)op->out + skipped * shape->v_dim, part.out,
                      shape->kv_rank, rows);
    }
}

/* Rebuilds the keys and values of `heads` heads from the collected latents. */
static void expand(gl_cuda *cuda, const gl_mla_attend_op *op, uint32_t first_head, uint32_t heads,
                   uint32_t tokens) {
    const gl_attention_scratch *scratch = &cuda->attention;
    gl_gemm gemm = {
        .weights = (char *)op->key_up->data + gl_matrix_offset(cuda, op->key_up, first_head, 0),
        .in = scratch->latents,
        .out = scratch->keys,
        .act = GL_BF16,
        .outputs = GL_MLA_NOPE_DIM,
        .cols = GL_MLA_KV_RANK,
        .epilogue = GL_STORE_ACT,
        .in_stride = GL_MLA_KV_RANK + GL_MLA_ROPE_DIM,
        .out_stride = heads * GL_MLA_NOPE_DIM,
        .rows = tokens,
        .groups = heads,
        .out_group_stride = GL_MLA_NOPE_DIM,
    };
    gl_blas_gemm(cuda, &gemm, true);
    gemm.weights = (char *)op->value_up->data + gl_matrix_offset(cuda, op->value_up, first_head, 0);
    gemm.out = scratch->values;
    gemm.outputs = gemm.out_stride = heads * GL_MLA_V_DIM;
    gemm.groups = 1;
    gl_blas_gemm(cuda, &gemm, false);
}

static void attend_expanded(gl_cuda *cuda, const gl_mla_attend_op *op, const gl_span *span) {
    const gl_attention_scratch *scratch = &cuda->attention;
    uint32_t all_heads = op->cache.shape.heads;
    uint32_t tokens = span->first_position + span->rows;
    uint32_t most_heads = scratch->expanded_head_tokens / tokens;
    gl_attend_collect(cuda, op->cache.slots, op->batch.pages + span->page_start, tokens);
    for (uint32_t head = 0; head < all_heads; head += most_heads) {
        size_t skipped = (size_t)span->first_row * all_heads + head;
        gl_expanded_attention part = {
            .out = (gl_bf16 *)op->out + skipped * GL_MLA_V_DIM,
            .queries = (const gl_bf16 *)op->queries + skipped * (GL_MLA_NOPE_DIM + GL_MLA_ROPE_DIM),
            .keys = scratch->keys,
            .values = scratch->values,
            .slots = scratch->latents,
            .frequencies = op->cache.frequencies,
            .rows = span->rows,
            .first_position = span->first_position,
            .heads = GL_MIN(all_heads - head, most_heads),
            .all_heads = all_heads,
            .scale = op->scale,
        };
        expand(cuda, op, head, part.heads, tokens);
        (cuda->has_wgmma ? gl_attend_expanded_hopper : gl_attend_expanded)(cuda, &part);
    }
}

/* A long context takes its heads in several passes, and each needs rows enough to fill the GPU. */
static bool repays_expanding(const gl_cuda *cuda, const gl_span *span, uint32_t heads) {
    const gl_attention_scratch *scratch = &cuda->attention;
    uint32_t tokens = span->first_position + span->rows;
    if (span->rows < LEAST_EXPANDED_ROWS || tokens > scratch->expanded_tokens)
        return false;
    uint32_t passes = GL_CEIL_DIV(heads, scratch->expanded_head_tokens / tokens);
    return span->rows >= LEAST_EXPANDED_ROWS * passes;
}

void gl_cuda_mla_attend(gl_device *device, gl_stream stream, const gl_mla_attend_op *op) {
    assert(stream == GL_STREAM_MAIN);
    gl_cuda *cuda = gl_cuda_of(device);
    bool expandable = may_expand(cuda, &op->cache.shape) && op->key_up->dtype == GL_BF16 &&
                      op->value_up->dtype == GL_BF16;
    uint32_t done = 0;
    for (uint32_t i = 0; expandable && i < op->batch.span_count; i++) {
        const gl_span *span = &op->batch.spans[i];
        if (repays_expanding(cuda, span, op->cache.shape.heads)) {
            attend_absorbed(cuda, op, done, span->first_row);
            attend_expanded(cuda, op, span);
            done = span->first_row + span->rows;
        }
    }
    attend_absorbed(cuda, op, done, op->batch.rows);
}
