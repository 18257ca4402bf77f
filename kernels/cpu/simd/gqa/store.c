/* store.c: makes query and key heads, and fills the pages. */
#include "kernels/cpu/simd/gqa/gqa.h"

enum { TASK_ROWS = 8 };

gl_head_maker GL_PATH(head_maker)(gl_arena *arena, size_t dim, float eps, gl_rotation rotation) {
    gl_head_maker maker = {.dim = dim, .eps = eps, .rotation = rotation};
    maker.head = gl_take(arena, dim, sizeof(float));
    maker.sines = gl_take(arena, dim / 2, sizeof(float));
    maker.cosines = gl_take(arena, dim / 2, sizeof(float));
    return maker;
}

void GL_PATH(turn_to)(const gl_head_maker *maker, int32_t position) {
    size_t half = maker->rotation.dims / 2;
    for (size_t i = 0; i < half; i += LANES) {
        vec sine, cosine;
        vec_sincos((float)position * vec_read(maker->rotation.frequencies, GL_F32, i, half), &sine,
                   &cosine);
        vec_store(maker->sines + i, sine);
        vec_store(maker->cosines + i, cosine);
    }
}

void GL_PATH(make_head)(const gl_head_maker *maker, void *out, gl_dtype dtype, const float *in,
                        const float *norm) {
    size_t half = maker->rotation.dims / 2, dim = maker->dim;
    if (norm) {
        GL_PATH(normalize)(maker->head, GL_F32, in, norm, dim, maker->eps);
        in = maker->head;
    }
    void *upper = element_at(out, dtype, half);
    for (size_t i = 0; i < half; i += LANES) {
        vec low = vec_read(in, GL_F32, i, half), high = vec_read(in + half, GL_F32, i, half);
        vec sine = vec_load(maker->sines + i), cosine = vec_load(maker->cosines + i);
        vec_write(out, dtype, i, half, vec_fma(low, cosine, -high * sine));
        vec_write(upper, dtype, i, half, vec_fma(high, cosine, low * sine));
    }
    for (size_t i = 2 * half; i < dim; i += LANES)
        vec_write(out, dtype, i, dim, vec_read(in, GL_F32, i, dim));
}

static void place_key(char *quad, size_t token, const char *key, size_t bytes) {
    size_t whole = bytes / WORD * WORD;
#pragma GCC unroll 4
    for (size_t at = 0; at < whole; at += WORD)
        memcpy(quad + at * QUAD + token * WORD, key + at, WORD);
    if (whole < bytes)
        memcpy(quad + whole * QUAD + token * sizeof(gl_bf16), key + whole, sizeof(gl_bf16));
}

static void place_value(float *words, gl_dtype act, size_t token, const float *value, size_t dim) {
    if (token == 0)
        memset(words, 0, QUAD * dim * gl_dtype_size(act));
    if (act == GL_F32) {
        memcpy(words + token * dim, value, dim * sizeof *value);
        return;
    }
    words += token / 2 * dim;
    for (size_t i = 0; i < dim; i += LANES) {
        vec_u32 pairs = vec_round_to_bf16(vec_read(value, GL_F32, i, dim));
        if (token % 2)
            pairs = pairs << 16 | ((vec_u32)vec_read(words, GL_F32, i, dim) & 0xFFFFU);
        vec_write(words, GL_F32, i, dim, (vec)pairs);
    }
}

/* Doubling also finds what would round to an infinity in BF16. */
static bool is_finite(const float *value, size_t dim) {
    vec zeros = vec_of(0);
    for (size_t i = 0; i < dim; i += LANES)
        zeros += vec_read(value, GL_F32, i, dim) * 2 * 0;
    return vec_sum(zeros) == 0;
}

/* Earlier rows hide a later key, but multiply its value by zero. A NaN there would let a rejected
 * draft fail its request, so it goes into the key instead, where it fails only rows that see it. */
static void store_row(const gl_gqa_store_op *op, gl_dtype act, const gl_head_maker *maker,
                      void *key, size_t row) {
    gl_gqa_shape shape = op->cache.shape;
    size_t dim = shape.head_dim;
    int32_t position = op->batch.positions[row];
    const float *queries = op->projected + row * op->row_stride;
    const float *keys = queries + (size_t)shape.heads * op->query_stride;
    GL_PATH(turn_to)(maker, position);
    for (size_t head = 0; head < shape.heads; head++) {
        void *out = element_at(op->queries, act, (row * shape.heads + head) * dim);
        GL_PATH(make_head)(maker, out, act, queries + head * op->query_stride, op->q_norm);
    }
    for (size_t head = 0; position >= 0 && head < shape.kv_heads; head++) {
        char *quad = quad_at(&op->cache, act, &op->batch, row, head, (size_t)position);
        size_t token = (size_t)position % QUAD;
        GL_PATH(make_head)(maker, key, act, keys + head * dim, op->k_norm);
        const float *value = keys + (shape.kv_heads + head) * dim;
        if (!is_finite(value, dim)) {
            memset(key, 0xFF, dim * gl_dtype_size(act));
            value = memset(maker->head, 0, dim * sizeof *value);
        }
        place_key(quad, token, key, dim * gl_dtype_size(act));
        place_value((float *)(quad + half_quad_bytes(&op->cache, act)), act, token, value, dim);
    }
}

static void store_rows(void *context, size_t task, uint32_t thread) {
    const gl_job *job = context;
    const gl_gqa_store_op *op = job->op;
    gl_arena arena = thread_arena(job, thread);
    gl_head_maker maker =
        GL_PATH(head_maker)(&arena, op->cache.shape.head_dim, op->eps, op->rotation);
    void *key = gl_take(&arena, maker.dim, sizeof(float));
    size_t end = group_start(&op->batch, (task + 1) * TASK_ROWS, QUAD);
    for (size_t row = group_start(&op->batch, task * TASK_ROWS, QUAD); row < end; row++)
        store_row(op, job->act, &maker, key, row);
}

static size_t thread_bytes(size_t dim) {
    gl_arena arena = {0};
    GL_PATH(head_maker)(&arena, dim, 0, (gl_rotation){0});
    gl_take(&arena, dim, sizeof(float));
    return arena.used;
}

size_t GL_PATH(gqa_store_scratch)(const gl_cpu *cpu, const gl_work_limits *limits) {
    return gl_pool_threads(cpu->pool) * thread_bytes(limits->gqa.head_dim);
}

void GL_PATH(gqa_store)(gl_device *device, gl_stream stream, const gl_gqa_store_op *op) {
    run_job(device, GL_CEIL_DIV(op->batch.rows, TASK_ROWS), store_rows, op,
            thread_bytes(op->cache.shape.head_dim));
}
