/* path.c: one instruction set's table of kernels, and the loops that find its limits. */
#include "kernels/cpu/simd/ops.h"

static void install(gl_device *device) {
    device->matrix_bytes = GL_PATH(matrix_bytes);
    device->pack_rows = GL_PATH(pack_rows);
    device->write_rows = GL_PATH(write_rows);
    device->randomize = GL_PATH(randomize);
    device->randomize_matrix = GL_PATH(randomize_matrix);
    device->gather = GL_PATH(gather);
    device->norm = GL_PATH(norm);
    device->matmul = GL_PATH(matmul);
    device->mla_store = GL_PATH(mla_store);
    device->mla_attend = GL_PATH(mla_attend);
    device->activate = GL_PATH(activate);
    device->gqa_store = GL_PATH(gqa_store);
    device->gqa_select = GL_PATH(gqa_select);
    device->gqa_attend = GL_PATH(gqa_attend);
    device->convolve = GL_PATH(convolve);
    device->delta = GL_PATH(delta);
    device->residual_norm = GL_PATH(residual_norm);
    device->residual_mix = GL_PATH(residual_mix);
    device->residual_gate = GL_PATH(residual_gate);
    device->route = GL_PATH(route);
    device->experts = GL_PATH(experts);
    device->combine = GL_PATH(combine);
    device->sample = GL_PATH(sample);
    device->layer_norm = GL_PATH(layer_norm);
    device->glu_convolve = GL_PATH(glu_convolve);
    device->sinusoids = GL_PATH(sinusoids);
    device->relative_attend = GL_PATH(relative_attend);
    device->subsample_conv = GL_PATH(subsample_conv);
    device->flatten = GL_PATH(flatten);
    device->best_token = GL_PATH(best_token);
    device->lstm = GL_PATH(lstm);
    device->tdt_join = GL_PATH(tdt_join);
    device->tdt_advance = GL_PATH(tdt_advance);
}

static size_t scratch_bytes(const gl_cpu *cpu, const gl_work_limits *limits) {
    size_t needs[] = {
        GL_PATH(mla_attend_scratch)(cpu, limits),      GL_PATH(gqa_store_scratch)(cpu, limits),
        GL_PATH(gqa_select_scratch)(cpu, limits),      GL_PATH(gqa_attend_scratch)(cpu, limits),
        GL_PATH(delta_scratch)(cpu, limits),           GL_PATH(route_scratch)(cpu, limits),
        GL_PATH(experts_scratch)(cpu, limits),         GL_PATH(sample_scratch)(cpu, limits),
        GL_PATH(relative_attend_scratch)(cpu, limits), GL_PATH(glu_convolve_scratch)(cpu, limits)};
    size_t most = 0;
    for (size_t i = 0; i < GL_COUNT(needs); i++)
        most = GL_MAX(most, needs[i]);
    return most;
}

/* Keeps the compiler from dropping the work that led to `value`. */
INLINE void consume(vec value) {
    volatile vec sink = value;
    (void)sink;
}

INLINE void read_streams(const char *from, size_t bytes, size_t streams, bool prefetch) {
    enum { PREFETCH_DISTANCE = 1024 };
    size_t spacing = bytes / streams;
    vec_u32 seen = {0};
    for (const char *first = from; first < from + spacing; first += GL_CACHE_LINE) {
#pragma GCC unroll 8
        for (size_t i = 0; i < streams; i++) {
            const char *line = first + i * spacing;
            if (prefetch)
                __builtin_prefetch((const void *)((uintptr_t)line + PREFETCH_DISTANCE));
#pragma GCC unroll 4
            for (size_t at = 0; at < GL_CACHE_LINE; at += sizeof(vec))
                seen ^= (vec_u32)vec_load(line + at);
        }
    }
    consume((vec)seen);
}

static void stream(const char *from, size_t bytes, uint32_t method) {
#pragma GCC unroll 8
    for (uint32_t known = 0; known < GL_STREAM_METHODS; known++)
        if (method == known)
            read_streams(from, bytes, (size_t)1 << known / 2, known % 2);
}

INLINE double burn_with(gl_dtype operand) {
    enum { CHAINS = TILE_ROWS > 6 ? 24 : 12, TURNS = 100000 };
    volatile float unknown = 0.5F;
    volatile vec fresh = vec_of(unknown);
    vec factor = vec_of(unknown), sums[CHAINS];
#pragma GCC unroll 24
    for (int i = 0; i < CHAINS; i++)
        sums[i] = vec_of(unknown);
    for (int turn = 0; turn < TURNS; turn++) {
#pragma GCC unroll 24
        for (int i = 0; i < CHAINS; i++) {
            if (operand == GL_F32)
                sums[i] = vec_fma(sums[i], factor, factor);
            else if (operand == GL_BF16)
                sums[i] = vec_dot_pairs(factor, factor, sums[i]);
            else if (i % 2 == 0) /* a fresh input, so that no product is known beforehand */
                vec_dot_shorts(fresh, factor, factor, sums + i);
        }
    }
#pragma GCC unroll 24
    for (int i = 0; i < CHAINS; i++)
        consume(sums[i]);
    return (operand == GL_F32 ? 2.0 : 4.0) * LANES * CHAINS * TURNS;
}

static double burn(gl_dtype dtype) {
    if (dtype == GL_INT8)
        return burn_with(GL_INT8);
    return operand_dtype(dtype, dtype) == GL_BF16 ? burn_with(GL_BF16) : burn_with(GL_F32);
}

const gl_cpu_path GL_PATH(path) = {install, scratch_bytes, sizeof(gl_workspace), stream, burn};
