/* conformer.c: a speech encoder's layer norm, gated convolution and sinusoids. */
#include "kernels/cpu/simd/rows.h"

/* Returns the sum of x - center, or of its squares. */
INLINE float sum_around(const float *x, size_t width, float center, bool squares) {
    enum { CHAINS = 4, STRIDE = CHAINS * LANES };
    vec sums[CHAINS] = {{0}};
    size_t i = 0;
    for (; i + STRIDE <= width; i += STRIDE) {
#pragma GCC unroll 4
        for (size_t chain = 0; chain < CHAINS; chain++) {
            vec value = vec_load(x + i + chain * LANES) - center;
            sums[chain] = squares ? vec_fma(value, value, sums[chain]) : sums[chain] + value;
        }
    }
    for (; i < width; i += LANES) {
        vec value = vec_read_or(x, GL_F32, i, width, center) - center;
        sums[0] += squares ? value * value : value;
    }
    return vec_sum_four(sums[0] + sums[1] + (sums[2] + sums[3]), sums[0], sums[0], sums[0])[0];
}

INLINE void normalize_layer(const gl_layer_norm_op *op, size_t row, gl_dtype dtype) {
    size_t width = op->width, i = 0;
    const float *x = op->x + row * width, *weight = op->weight, *bias = op->bias;
    void *out = element_at(op->out, dtype, row * width);
    float mean = sum_around(x, width, 0, false) / (float)width;
    float factor = inverse_rms(sum_around(x, width, mean, true), width, op->eps);
#pragma GCC unroll 2
    for (; i + LANES <= width; i += LANES)
        vec_write(
            out, dtype, i, i + LANES,
            vec_fma((vec_load(x + i) - mean) * factor, vec_load(weight + i), vec_load(bias + i)));
    if (i < width)
        vec_write(out, dtype, i, width,
                  vec_fma((vec_read(x, GL_F32, i, width) - mean) * factor,
                          vec_read(weight, GL_F32, i, width), vec_read(bias, GL_F32, i, width)));
}

static void layer_norm_row(const void *context, gl_dtype act, size_t row) {
    const gl_layer_norm_op *op = context;
    if (op->out_dtype == GL_BF16)
        normalize_layer(op, row, GL_BF16);
    else
        normalize_layer(op, row, GL_F32);
}

void GL_PATH(layer_norm)(gl_device *device, gl_stream stream, const gl_layer_norm_op *op) {
    GL_PATH(for_each_row)(device, op->rows, op->width, layer_norm_row, op);
}

/* A task gates a patch of times and channels into the L1 cache, and then convolves it. */
enum { PATCH_TIMES = 64, PATCH_CHANNELS = 64, TIMES_AT_ONCE = 8 };

typedef struct {
    const gl_glu_convolve_op *op;
    const gl_clip_span *clip;
    float *gated; /* starts taps / 2 times early */
    size_t first_time, times, first_col, cols;
} patch;

INLINE void gate_patch(const patch *p, gl_dtype act) {
    size_t width = p->op->width, taps = p->op->taps;
    for (size_t r = 0; r < GL_ROUND_UP(p->times, TIMES_AT_ONCE) + taps - 1; r++) {
        float *gated = p->gated + r * PATCH_CHANNELS;
        size_t time = p->first_time + r - taps / 2; /* one before the clip wraps round */
        if (time >= p->clip->rows) {
            memset(gated, 0, PATCH_CHANNELS * sizeof(float));
            continue;
        }
        const char *values =
            element_at(p->op->in, act, (p->clip->first_row + time) * 2 * width + p->first_col);
        const char *gates = element_at(values, act, width);
        size_t patch_bytes = PATCH_CHANNELS * gl_dtype_size(act);
        for (size_t next = patch_bytes; next < 2 * patch_bytes; next += GL_CACHE_LINE) {
            __builtin_prefetch((const void *)((uintptr_t)values + next), 0, 2);
            __builtin_prefetch((const void *)((uintptr_t)gates + next), 0, 2);
        }
        for (size_t i = 0; i < p->cols; i += LANES)
            vec_store(gated + i, vec_gated(vec_read(values, act, i, p->cols),
                                           vec_read(gates, act, i, p->cols)));
    }
}

INLINE void convolve_times(const patch *p, gl_dtype act, size_t first, size_t i) {
    const gl_glu_convolve_op *op = p->op;
    size_t width = op->width, col = p->first_col + i;
    vec sums[TIMES_AT_ONCE], bias = vec_read(op->bias, GL_F32, col, width);
#pragma GCC unroll 8
    for (size_t t = 0; t < TIMES_AT_ONCE; t++)
        sums[t] = bias;
    for (size_t tap = 0; tap < op->taps; tap++) {
        vec weight = vec_read(op->weights + tap * width, GL_F32, col, width);
        const float *gated = p->gated + (first + tap) * PATCH_CHANNELS + i;
#pragma GCC unroll 8
        for (size_t t = 0; t < TIMES_AT_ONCE; t++)
            sums[t] = vec_fma(weight, vec_load(gated + t * PATCH_CHANNELS), sums[t]);
    }
    void *out = element_at(op->out, act, (p->clip->first_row + p->first_time + first) * width);
    for (size_t t = 0; t < GL_MIN(TIMES_AT_ONCE, p->times - first); t++)
        vec_write(element_at(out, act, t * width), act, col, width, vec_silu(sums[t]));
}

INLINE void convolve_patches(patch p, gl_dtype act) {
    for (; p.first_col < p.op->width; p.first_col += PATCH_CHANNELS) {
        p.cols = GL_MIN(PATCH_CHANNELS, p.op->width - p.first_col);
        gate_patch(&p, act);
        for (size_t first = 0; first < p.times; first += TIMES_AT_ONCE)
            for (size_t i = 0; i < p.cols; i += LANES)
                convolve_times(&p, act, first, i);
    }
}

static void convolve_task(void *context, size_t task, uint32_t thread) {
    const gl_job *job = context;
    patch p = {.op = job->op, .gated = (float *)thread_arena(job, thread).base};
    p.clip = clip_of_part(p.op->clips, &task, PATCH_TIMES);
    p.first_time = task * PATCH_TIMES;
    p.times = GL_MIN(PATCH_TIMES, p.clip->rows - p.first_time);
    if (job->act == GL_BF16)
        convolve_patches(p, GL_BF16);
    else
        convolve_patches(p, GL_F32);
}

static size_t patch_bytes(size_t taps) {
    return taps ? (PATCH_TIMES + taps - 1) * PATCH_CHANNELS * sizeof(float) : 0;
}

size_t GL_PATH(glu_convolve_scratch)(const gl_cpu *cpu, const gl_work_limits *limits) {
    return gl_pool_threads(cpu->pool) * patch_bytes(limits->glu_taps);
}

void GL_PATH(glu_convolve)(gl_device *device, gl_stream stream, const gl_glu_convolve_op *op) {
    run_job(device, parts_of_clips(op->clips, op->clip_count, PATCH_TIMES), convolve_task, op,
            patch_bytes(op->taps));
}

static void sinusoids_row(const void *context, gl_dtype act, size_t row) {
    const gl_sinusoids_op *op = context;
    size_t pairs = op->width / 2;
    float offset = (float)((int64_t)op->zero_row - (int64_t)row);
    void *out = element_at(op->out, act, row * op->width);
    for (size_t m = 0; m < pairs; m += LANES) {
        vec sine, cosine;
        vec_sincos(offset * vec_read(op->frequencies, GL_F32, m, pairs), &sine, &cosine);
        float both[PANEL];
        for (size_t lane = 0; lane < LANES; lane++) {
            both[2 * lane] = sine[lane];
            both[2 * lane + 1] = cosine[lane];
        }
        for (size_t i = 0; i < PANEL && 2 * m + i < op->width; i += LANES)
            vec_write(out, act, 2 * m + i, op->width, vec_load(both + i));
    }
}

void GL_PATH(sinusoids)(gl_device *device, gl_stream stream, const gl_sinusoids_op *op) {
    GL_PATH(for_each_row)(device, op->rows, op->width, sinusoids_row, op);
}
