/* select.c: the indexer of sparse attention. */
#include <assert.h>

#include "kernels/cpu/simd/gqa/gqa.h"

enum { WAVE_ROWS = 16, TASK_BLOCKS = 512, TILE_HEADS = 4, TILE_KEYS = 2, PAGES_AHEAD = 2 };

typedef struct {
    const gl_gqa_select_op *op;
    gl_dtype act;
    size_t dim, page_blocks, query_stride, query_floats, score_stride;
    char *makers;
    size_t maker_bytes;
    /* A wave is some of the rows that have more blocks than they may keep. */
    uint32_t rows[WAVE_ROWS];
    size_t row_count;
    float *queries, *scores;
} indexer;

static size_t lay_out(indexer *job, gl_arena arena, const gl_cpu *cpu, gl_index_shape shape,
                      size_t context) {
    job->act = cpu->device.dtype;
    job->dim = shape.head_dim;
    job->page_blocks = GL_PAGE_TOKENS / shape.block_tokens;
    job->query_stride = GL_ROUND_UP(job->dim, LANES);
    job->query_floats = GL_ROUND_UP((size_t)shape.heads, TILE_HEADS) * job->query_stride;
    job->score_stride = GL_ROUND_UP(context / shape.block_tokens, TASK_BLOCKS);
    gl_arena one_maker = {0};
    GL_PATH(head_maker)(&one_maker, job->dim, 0, (gl_rotation){0});
    job->maker_bytes = one_maker.used;
    job->makers = gl_take(&arena, gl_pool_threads(cpu->pool), job->maker_bytes);
    job->queries = gl_take(&arena, WAVE_ROWS * job->query_floats, sizeof(float));
    job->scores = gl_take(&arena, WAVE_ROWS * job->score_stride, sizeof(float));
    return arena.used;
}

size_t GL_PATH(gqa_select_scratch)(const gl_cpu *cpu, const gl_work_limits *limits) {
    if (!limits->index.head_dim)
        return 0;
    return lay_out(&(indexer){0}, (gl_arena){0}, cpu, limits->index, limits->context);
}

static gl_head_maker maker_of(const indexer *job, uint32_t thread) {
    gl_arena arena = arena_at(job->makers, thread, job->maker_bytes);
    return GL_PATH(head_maker)(&arena, job->dim, job->op->eps, job->op->rotation);
}

static char *page_at(const indexer *job, size_t row, size_t page) {
    size_t id = page_of(&job->op->batch, row, page * GL_PAGE_TOKENS);
    return element_at(job->op->pages, job->act, id * job->page_blocks * job->dim);
}

static size_t complete_blocks(const gl_gqa_select_op *op, size_t row) {
    return (uint32_t)(op->batch.positions[row] + 1) / op->shape.block_tokens;
}

static const float *raw_key_in_step(const gl_gqa_select_op *op, size_t row) {
    return op->projected + row * op->row_stride + (size_t)op->shape.heads * op->shape.head_dim;
}

static float *raw_key_in_ring(const gl_gqa_select_op *op, size_t row, size_t position) {
    return op->raw_keys.values + (size_t)op->batch.state_slots[row] * op->raw_keys.slot_stride +
           position % gl_raw_key_rows(op->shape) * op->shape.head_dim;
}

/* Makes the key of the block that ends with this row. */
static void complete_block(const indexer *job, const gl_head_maker *maker, uint32_t row) {
    const gl_gqa_select_op *op = job->op;
    size_t dim = job->dim, position = (size_t)op->batch.positions[row];
    size_t tokens = op->shape.block_tokens;
    for (size_t place = 0; place < tokens; place++) {
        size_t back = tokens - 1 - place;
        const float *raw = back == 0 || gl_batch_has(&op->batch, row, -(int32_t)back)
                               ? raw_key_in_step(op, row - back)
                               : raw_key_in_ring(op, row, position - back);
        for (size_t i = 0; i < dim; i += LANES) {
            vec total = vec_read(raw, GL_F32, i, dim);
            if (place)
                total += vec_read(maker->head, GL_F32, i, dim);
            vec_write(maker->head, GL_F32, i, dim, back ? total : total / (float)tokens);
        }
    }
    void *key = element_at(page_at(job, row, position / GL_PAGE_TOKENS), job->act,
                           position % GL_PAGE_TOKENS / tokens * dim);
    GL_PATH(turn_to)(maker, (int32_t)(position + 1 - tokens));
    GL_PATH(make_head)(maker, key, job->act, maker->head, op->k_norm);
}

/* A long span's last rows replace what its first rows read, so this comes after all tasks. */
static void remember_raw_keys(const gl_gqa_select_op *op) {
    for (uint32_t row = 0; row < op->batch.rows; row++)
        if (op->batch.positions[row] >= 0 &&
            !gl_batch_has(&op->batch, row, (int32_t)gl_raw_key_rows(op->shape)))
            memcpy(raw_key_in_ring(op, row, (size_t)op->batch.positions[row]),
                   raw_key_in_step(op, row), op->shape.head_dim * sizeof(float));
}

/* Caches the blocks' keys. A row with few enough blocks to keep them all gets its list here too. */
static void cache_keys(void *context, size_t task, uint32_t thread) {
    const indexer *job = context;
    const gl_gqa_select_op *op = job->op;
    gl_head_maker maker = maker_of(job, thread);
    size_t end = GL_MIN((task + 1) * GL_PAGE_TOKENS, op->batch.rows);
    for (size_t row = task * GL_PAGE_TOKENS; row < end; row++) {
        uint32_t keys = (uint32_t)(op->batch.positions[row] + 1);
        if (keys > 0 && keys % op->shape.block_tokens == 0)
            complete_block(job, &maker, (uint32_t)row);
        size_t blocks = complete_blocks(op, row);
        for (size_t block = 0; op->blocks && blocks <= op->shape.most_blocks && block < blocks;
             block++)
            op->blocks[row * op->shape.most_blocks + block] = (int32_t)block;
    }
}

/* Heads and columns are filled up with zeros, which add nothing to a score. */
static void make_queries(void *context, size_t member, uint32_t thread) {
    const indexer *job = context;
    const gl_gqa_select_op *op = job->op;
    gl_head_maker maker = maker_of(job, thread);
    size_t row = job->rows[member];
    float *queries = job->queries + member * job->query_floats;
    const float *raw = op->projected + row * op->row_stride;
    memset(queries, 0, job->query_floats * sizeof *queries);
    GL_PATH(turn_to)(&maker, op->batch.positions[row]);
    for (size_t head = 0; head < op->shape.heads; head++, raw += job->dim)
        GL_PATH(make_head)(&maker, queries + head * job->query_stride, GL_F32, raw, op->q_norm);
    for (size_t i = 0; job->act == GL_BF16 && i < job->query_floats; i += LANES)
        vec_store(queries + i, first_of_pairs((vec)vec_round_to_bf16(vec_load(queries + i))));
}

INLINE void add_products(vec dots[TILE_KEYS][TILE_HEADS], const float *queries, size_t stride,
                         vec first_key, vec second_key) {
#pragma GCC unroll 4
    for (size_t head = 0; head < TILE_HEADS; head++) {
        vec query = vec_load(queries + head * stride);
        dots[0][head] = vec_accumulate(query, first_key, dots[0][head]);
        dots[1][head] = vec_accumulate(query, second_key, dots[1][head]);
    }
}

INLINE void score_pair(const indexer *job, float *scores, const float *queries, const void *first,
                       const void *second, gl_dtype act) {
    size_t dim = job->dim, stride = job->query_stride, whole = dim / LANES * LANES;
    vec_quad totals[TILE_KEYS] = {{0}};
    for (const float *end = queries + job->query_floats; queries < end;
         queries += TILE_HEADS * stride) {
        vec dots[TILE_KEYS][TILE_HEADS] = {{{0}}};
        for (size_t i = 0; i < whole; i += LANES)
            add_products(dots, queries + i, stride, vec_read(first, act, i, i + LANES),
                         vec_read(second, act, i, i + LANES));
        if (whole < dim)
            add_products(dots, queries + whole, stride, vec_read(first, act, whole, dim),
                         vec_read(second, act, whole, dim));
#pragma GCC unroll 2
        for (size_t key = 0; key < TILE_KEYS; key++) {
            vec_quad sums = vec_sum_four(dots[key][0], dots[key][1], dots[key][2], dots[key][3]);
            totals[key] += (vec_quad)((sums > 0) & (__typeof__(sums > 0))sums);
        }
    }
#pragma GCC unroll 2
    for (size_t key = 0; key < TILE_KEYS; key++)
        scores[key] = (totals[key][0] + totals[key][2]) + (totals[key][1] + totals[key][3]);
}

INLINE void score_pages(const indexer *job, size_t member, size_t first, size_t end, gl_dtype act) {
    size_t row = job->rows[member], key_bytes = job->dim * gl_dtype_size(act);
    const float *queries = job->queries + member * job->query_floats;
    float *scores = job->scores + member * job->score_stride;
    size_t last_page = (end - 1) / job->page_blocks;
    for (size_t page = first / job->page_blocks; page <= last_page; page++) {
        const char *keys = page_at(job, row, page);
        const char *later = page_at(job, row, GL_MIN(page + PAGES_AHEAD, last_page));
        size_t start = page * job->page_blocks, count = GL_MIN(job->page_blocks, end - start);
        for (size_t i = 0; i < count; i += TILE_KEYS) {
            for (size_t at = 0; at < TILE_KEYS * key_bytes; at += GL_CACHE_LINE)
                __builtin_prefetch((const void *)((uintptr_t)later + i * key_bytes + at));
            float pair[TILE_KEYS];
            size_t second = GL_MIN(i + 1, count - 1);
            score_pair(job, pair, queries, keys + i * key_bytes, keys + second * key_bytes, act);
            scores[start + i] = pair[0];
            scores[start + second] = pair[1];
        }
    }
}

static void score_blocks(void *context, size_t task, uint32_t thread) {
    const indexer *job = context;
    size_t member = task % job->row_count, first = task / job->row_count * TASK_BLOCKS;
    size_t end = GL_MIN(first + TASK_BLOCKS, complete_blocks(job->op, job->rows[member]));
    if (first < end && job->act == GL_BF16)
        score_pages(job, member, first, end, GL_BF16);
    else if (first < end)
        score_pages(job, member, first, end, GL_F32);
}

static size_t count_above(const float *scores, size_t count, int32_t bits) {
    vec_i32 above = {0};
#pragma GCC unroll 4
    for (size_t i = 0; i < count; i += LANES)
        above -= (vec_i32)vec_load(scores + i) > bits;
    size_t total = 0;
    for (size_t lane = 0; lane < LANES; lane++)
        total += (size_t)above[lane];
    return total;
}

/* Scores are never negative or NaN, so they are in the order of their bits. Bisection finds the
 * least that is kept, without a sort. */
static void keep_best(void *context, size_t member, uint32_t thread) {
    const indexer *job = context;
    size_t row = job->rows[member], most = job->op->shape.most_blocks;
    size_t count = complete_blocks(job->op, row);
    float *scores = job->scores + member * job->score_stride;
    for (size_t i = count; i % LANES; i++)
        scores[i] = 0;
    int32_t least = 0;
    for (int32_t bit = 1 << 30; bit; bit >>= 1) {
        size_t above = count_above(scores, count, least + bit - 1);
        least += above >= most ? bit : 0;
        if (above == most)
            break;
    }
    size_t ties = most - count_above(scores, count, least), kept = 0;
    int32_t *blocks = job->op->blocks + row * most;
    for (int32_t block = 0; kept < most; block++) {
        int32_t bits;
        memcpy(&bits, scores + block, sizeof bits);
        bool tied = (bits == least) & (ties > 0);
        blocks[kept] = block;
        kept += (bits > least) | tied;
        ties -= tied;
    }
}

void GL_PATH(gqa_select)(gl_device *device, gl_stream stream, const gl_gqa_select_op *op) {
    gl_cpu *cpu = (gl_cpu *)device;
    size_t rows = op->batch.rows, context = 0;
    for (size_t row = 0; row < rows; row++)
        context = GL_MAX(context, (uint32_t)(op->batch.positions[row] + 1));
    indexer job = {.op = op};
    size_t used = lay_out(&job, (gl_arena){cpu->scratch, 0}, cpu, op->shape, context);
    assert(used <= cpu->scratch_bytes);
    gl_pool_run(cpu->pool, GL_CEIL_DIV(rows, GL_PAGE_TOKENS), cache_keys, &job);
    remember_raw_keys(op);
    for (uint32_t row = 0; op->blocks && row < rows; job.row_count = 0) {
        size_t blocks = 0;
        for (; row < rows && job.row_count < WAVE_ROWS; row++)
            if (complete_blocks(op, row) > op->shape.most_blocks) {
                job.rows[job.row_count++] = row;
                blocks = GL_MAX(blocks, complete_blocks(op, row));
            }
        if (!job.row_count)
            break;
        gl_pool_run(cpu->pool, job.row_count, make_queries, &job);
        gl_pool_run(cpu->pool, job.row_count * GL_CEIL_DIV(blocks, TASK_BLOCKS), score_blocks,
                    &job);
        gl_pool_run(cpu->pool, job.row_count, keep_best, &job);
    }
}
