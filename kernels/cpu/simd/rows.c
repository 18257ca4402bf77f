/* rows.c: operations that take one row at a time. */
#include "kernels/cpu/simd/rows.h"

enum { TASK_ELEMENTS = 8192, ROWS_AHEAD = 8, FETCHED_BYTES = 512 };

typedef struct {
    gl_row_fn *run;
    const void *op;
    gl_dtype act;
    size_t rows, task_rows;
} row_job;

static void run_rows(void *context, size_t task, uint32_t thread) {
    const row_job *job = context;
    size_t end = GL_MIN((task + 1) * job->task_rows, job->rows);
    for (size_t row = task * job->task_rows; row < end; row++)
        job->run(job->op, job->act, row);
}

void GL_PATH(for_each_row)(gl_device *device, size_t rows, size_t width, gl_row_fn *run,
                           const void *op) {
    row_job job = {run, op, device->dtype, rows, 1 + TASK_ELEMENTS / (width + 1)};
    gl_pool_run(((gl_cpu *)device)->pool, GL_CEIL_DIV(rows, job.task_rows), run_rows, &job);
}

/* Does gl_fp8_to_f32 to the bytes from `at` on. */
INLINE vec read_fp8(const uint8_t *bytes, size_t at, size_t count) {
    uint8_t tail[LANES] = {0};
    const uint8_t *from = count - at < LANES ? memcpy(tail, bytes + at, count - at) : bytes + at;
    vec_i32 bits = vec_load_bytes(from), size = bits & 0x7F;
    vec value = vec_select(size < 8, __builtin_convertvector(size, vec) * 0x1p-9F,
                           (vec)((size + (120 << 3)) << 20));
    return (vec)((vec_u32)value | (vec_u32)(bits & 0x80) << 24 | (vec_u32)(size == 0x7F));
}

/* Prefetches the start of a row, because rows lie far apart in a large table. The processor follows
 * a long one by itself. */
INLINE void fetch_row(const gl_gather_op *op, size_t r) {
    if (r >= op->rows || op->index[r] < 0)
        return;
    size_t bytes = op->width * gl_dtype_size(op->table_dtype);
    uintptr_t row = (uintptr_t)op->table + (size_t)op->index[r] * bytes;
    for (uintptr_t line = row / GL_CACHE_LINE * GL_CACHE_LINE;
         line < row + GL_MIN(bytes, FETCHED_BYTES); line += GL_CACHE_LINE)
        __builtin_prefetch((const void *)line);
}

/* This runs on the calling thread, because the table thread calls it too and may not use the
 * pool. */
void GL_PATH(gather)(gl_device *device, gl_stream stream, const gl_gather_op *op) {
    size_t width = op->width;
    for (size_t r = 0; r < ROWS_AHEAD; r++)
        fetch_row(op, r);
    for (size_t r = 0; r < op->rows; r++) {
        fetch_row(op, r + ROWS_AHEAD);
        void *out = element_at(op->out, op->out_dtype, r * width);
        if (op->index[r] < 0) {
            memset(out, 0, width * gl_dtype_size(op->out_dtype));
            continue;
        }
        const void *row = element_at(op->table, op->table_dtype, (size_t)op->index[r] * width);
        if (op->out_dtype == GL_FP8) {
            memcpy(out, row, width);
            continue;
        }
        for (size_t i = 0; i < width; i += LANES)
            vec_write(out, op->out_dtype, i, width,
                      op->scale * (op->table_dtype == GL_FP8
                                       ? read_fp8(row, i, width)
                                       : vec_read(row, op->table_dtype, i, width)));
    }
}

INLINE void scale_row(void *out, gl_dtype dtype, const float *x, const float *weight, size_t width,
                      float factor) {
    size_t i = 0;
#pragma GCC unroll 2
    for (; i + LANES <= width; i += LANES)
        vec_write(out, dtype, i, i + LANES, vec_load(x + i) * factor * vec_load(weight + i));
    if (i < width)
        vec_write(out, dtype, i, width,
                  vec_read(x, GL_F32, i, width) * factor * vec_read(weight, GL_F32, i, width));
}

void GL_PATH(normalize)(void *out, gl_dtype dtype, const float *x, const float *weight,
                        size_t width, float eps) {
    float factor = inverse_rms(sum_of_squares(x, width), width, eps);
    if (dtype == GL_BF16)
        scale_row(out, GL_BF16, x, weight, width, factor);
    else
        scale_row(out, GL_F32, x, weight, width, factor);
}

static void norm_row(const void *context, gl_dtype act, size_t row) {
    const gl_norm_op *op = context;
    size_t width = op->width;
    float *x = op->x + row * width;
    for (size_t i = 0; op->addend && i < width; i += LANES)
        vec_write(x, GL_F32, i, width,
                  vec_read(x, GL_F32, i, width) +
                      vec_read(op->addend + row * width, GL_F32, i, width));
    if (op->out) {
        void *out = element_at(op->out, act, row * width);
        GL_PATH(normalize)(out, act, x, op->weight, width, op->eps);
    }
}

void GL_PATH(norm)(gl_device *device, gl_stream stream, const gl_norm_op *op) {
    GL_PATH(for_each_row)(device, op->rows, op->width, norm_row, op);
}

static void activate_row(const void *context, gl_dtype act, size_t row) {
    const gl_activate_op op = *(const gl_activate_op *)context;
    size_t width = op.width;
    const float *in = op.in + row * op.in_stride;
    void *out = element_at(op.out, act, row * gl_stride_or(op.out_stride, op.width));
    for (size_t i = 0; i < width; i += LANES) {
        vec value = op.scale * vec_read(in, GL_F32, i, width);
        if (op.activation != GL_IDENTITY)
            value = vec_silu(value);
        if (op.activation == GL_SILU_GATE)
            value *= op.scale * vec_read(in + width, GL_F32, i, width);
        if (op.row_owners) {
            vec_i32 owners = {0};
            memcpy(&owners, op.column_owners + i, GL_MIN(LANES, width - i) * sizeof(int32_t));
            value = vec_select(owners == op.row_owners[row], value, vec_of(0));
        }
        vec_write(out, act, i, width, value);
    }
}

void GL_PATH(activate)(gl_device *device, gl_stream stream, const gl_activate_op *op) {
    GL_PATH(for_each_row)(device, op->rows, op->width, activate_row, op);
}

void GL_PATH(rotate)(gl_rotary to, gl_rotary from, size_t count, const gl_mla_cache *cache,
                     int32_t position) {
    size_t width = cache->shape.rope_dim;
    for (size_t i = 0; i < width; i += LANES) {
        float cosines[LANES] = {0}, sines[LANES] = {0};
        for (size_t lane = 0; lane < LANES && i + lane < width; lane += 2) {
            float angle = (float)position * cache->frequencies[(i + lane) / 2];
            sincosf(angle, &sines[lane + 1], &cosines[lane]);
            cosines[lane + 1] = cosines[lane];
            sines[lane] = -sines[lane + 1];
        }
        for (size_t n = 0; n < count; n++) {
            vec x =
                vec_read(element_at(from.start, from.dtype, n * from.stride), from.dtype, i, width);
            vec swapped = (vec)((vec_u64)x << 32 | (vec_u64)x >> 32);
            vec_write(element_at(to.start, to.dtype, n * to.stride), to.dtype, i, width,
                      vec_fma(x, vec_load(cosines), swapped * vec_load(sines)));
        }
    }
}

static void store_latents(const void *context, gl_dtype act, size_t row) {
    const gl_mla_store_op *op = context;
    gl_mla_shape shape = op->cache.shape;
    const float *query = op->latents + row * (shape.q_rank + shape.kv_rank + shape.rope_dim);
    void *q_latent = element_at(op->q_latent, act, row * shape.q_rank);
    GL_PATH(normalize)(q_latent, act, query, op->q_norm, shape.q_rank, op->eps);
    int32_t position = op->batch.positions[row];
    if (position < 0)
        return;
    const float *latent = query + shape.q_rank;
    void *slot = cache_slot(&op->cache, &op->batch, act, row, (size_t)position);
    GL_PATH(normalize)(slot, act, latent, op->kv_norm, shape.kv_rank, op->eps);
    gl_rotary to = {element_at(slot, act, shape.kv_rank), act, 0};
    gl_rotary from = {latent + shape.kv_rank, GL_F32, 0};
    GL_PATH(rotate)(to, from, 1, &op->cache, position);
}

void GL_PATH(mla_store)(gl_device *device, gl_stream stream, const gl_mla_store_op *op) {
    size_t width = (size_t)op->cache.shape.q_rank + op->cache.shape.kv_rank;
    GL_PATH(for_each_row)(device, op->batch.rows, width, store_latents, op);
}
