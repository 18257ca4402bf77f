/* path.c: one instruction set's table of kernels, and the loops that find its limits. */
#include "kernels/cpu/simd/ops.h"

static void install(gl_device *device) {
    device->matrix_bytes = GL_PATH(matrix_bytes);
    device->pack_rows = GL_PATH(pack_rows);
    device->write_rows = GL_PATH(write_rows);
    device->randomize = GL_PATH(randomize);
    device->randomize_matrix = GL_PATH(randomize_matrix);
#define INSTALL(name) device->name = GL_PATH(name);
    GL_OPERATIONS(INSTALL)
}

/* Operations run one at a time, so they share scratch memory. */
static size_t scratch_bytes(const gl_cpu *cpu, const gl_work_limits *limits) {
#define NEED(name) GL_PATH(name##_scratch)(cpu, limits),
    size_t needs[] = {GL_OPERATIONS_WITH_SCRATCH(NEED)};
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
