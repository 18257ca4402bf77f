/* path.c: one instruction set's table of kernels, and the loop that finds its bandwidth. */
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

const gl_cpu_path GL_PATH(path) = {install, scratch_bytes, sizeof(gl_workspace), stream};
