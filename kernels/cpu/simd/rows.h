/* rows.h: steps on one row that several operations share. */
#ifndef GL_KERNELS_CPU_SIMD_ROWS_H
#define GL_KERNELS_CPU_SIMD_ROWS_H
#include <assert.h>

#include "kernels/cpu/simd/curves.h"
#include "kernels/cpu/simd/ops.h"

/* A job is what an operation's tasks share, with scratch memory for each thread. */
typedef struct {
    const void *op;
    gl_dtype act;
    char *scratch;
    size_t thread_bytes;
} gl_job;

INLINE void run_job(gl_device *device, size_t tasks, gl_task_fn *run, const void *op,
                    size_t thread_bytes) {
    gl_cpu *cpu = (gl_cpu *)device;
    assert(thread_bytes * gl_pool_threads(cpu->pool) <= cpu->scratch_bytes);
    gl_job job = {op, device->dtype, cpu->scratch, thread_bytes};
    gl_pool_run(cpu->pool, tasks, run, &job);
}

/* Returns one of the equal parts of some scratch memory. */
INLINE gl_arena arena_at(char *parts, size_t index, size_t part_bytes) {
    assert(parts);
    return (gl_arena){parts + index * part_bytes, 0};
}

INLINE gl_arena thread_arena(const gl_job *job, uint32_t thread) {
    return arena_at(job->scratch, thread, job->thread_bytes);
}

typedef void gl_row_fn(const void *op, gl_dtype act, size_t row);

/* Runs a function on each row, in parallel. Short rows go several to a task, since handing one over
 * costs as much as doing it. */
void GL_PATH(for_each_row)(gl_device *, size_t rows, size_t width, gl_row_fn *, const void *op);

INLINE float sum_of_squares(const float *x, size_t width) {
    enum { CHAINS = 4, STRIDE = CHAINS * LANES };
    vec sums[CHAINS] = {{0}};
    size_t i = 0;
    for (; i + STRIDE <= width; i += STRIDE) {
#pragma GCC unroll 4
        for (size_t chain = 0; chain < CHAINS; chain++) {
            vec value = vec_load(x + i + chain * LANES);
            sums[chain] = vec_fma(value, value, sums[chain]);
        }
    }
    for (; i < width; i += LANES) {
        vec value = vec_read(x, GL_F32, i, width);
        sums[0] = vec_fma(value, value, sums[0]);
    }
    return vec_sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

INLINE float inverse_rms(float squares, size_t width, float eps) {
    return 1 / sqrtf(squares / (float)width + eps);
}

/* out = weight * x / sqrt(mean(x^2) + eps). In f32, `out` may be `x`. */
void GL_PATH(normalize)(void *out, gl_dtype, const float *x, const float *weight, size_t width,
                        float eps);

gl_best_token GL_PATH(find_best_token)(const float *logits, size_t count);

/* Returns how many tasks there are, if each takes up to `rows` rows of one clip. */
INLINE size_t parts_of_clips(const gl_clip_span *clips, size_t count, size_t rows) {
    size_t parts = 0;
    for (size_t i = 0; i < count; i++)
        parts += GL_CEIL_DIV(clips[i].rows, rows);
    return parts;
}

/* Finds such a task's clip, and leaves in `part` its place among that clip's. */
INLINE const gl_clip_span *clip_of_part(const gl_clip_span *clip, size_t *part, size_t rows) {
    for (; *part >= GL_CEIL_DIV(clip->rows, rows); clip++)
        *part -= GL_CEIL_DIV(clip->rows, rows);
    return clip;
}

INLINE size_t page_of(const gl_batch *batch, size_t row, size_t position) {
    return (size_t)batch->pages[batch->page_starts[row] + position / GL_PAGE_TOKENS];
}

/* Returns whether a row is the next token of the sequence in the row before. */
INLINE bool follows_last_row(const gl_batch *batch, size_t row) {
    return row > 0 && batch->positions[row] > 0 &&
           batch->positions[row] == batch->positions[row - 1] + 1 &&
           batch->page_starts[row] == batch->page_starts[row - 1];
}

INLINE void *cache_slot(const gl_mla_cache *cache, const gl_batch *batch, gl_dtype act, size_t row,
                        size_t position) {
    size_t slot = page_of(batch, row, position) * GL_PAGE_TOKENS + position % GL_PAGE_TOKENS;
    return element_at(cache->slots, act, slot * (cache->shape.kv_rank + cache->shape.rope_dim));
}

/* These are vectors of rope_dim elements for RoPE to turn. The stride is in elements. */
typedef struct {
    const void *start;
    gl_dtype dtype;
    size_t stride;
} gl_rotary;

/* Applies RoPE to `count` vectors of one position. */
void GL_PATH(rotate)(gl_rotary to, gl_rotary from, size_t count, const gl_mla_cache *cache,
                     int32_t position);

#endif
