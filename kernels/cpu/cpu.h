/* cpu.h: what the CPU device shares with the kernels of each instruction set. */
#ifndef GL_KERNELS_CPU_CPU_H
#define GL_KERNELS_CPU_CPU_H
#include "base/memory.h"
#include "base/pool.h"
#include "kernels/device.h"

/* Work runs at once, so most of this back end has no use for the stream that device.h passes. */
#pragma GCC diagnostic ignored "-Wunused-parameter"

enum {
    GL_CACHE_LINE = 64,
    GL_STAGED_INPUT_BYTES = 9 << 20,
    GL_STREAM_METHODS = 8, /* 1, 2, 4 or 8 places at once, with or without prefetching */
};

/* Hands out consecutive pieces of `base`. With no base it only adds up their sizes. */
typedef struct {
    char *base;
    size_t used;
} gl_arena;

static inline void *gl_take(gl_arena *arena, size_t count, size_t size) {
    size_t start = arena->used;
    arena->used += GL_ROUND_UP(count * size, GL_CACHE_LINE);
    return arena->base ? arena->base + start : NULL;
}

typedef struct gl_cpu gl_cpu;

/* A path is the kernels as they were compiled for one instruction set. */
typedef struct {
    void (*install)(gl_device *); /* fills in the operations and all that knows the packing */
    size_t (*scratch_bytes)(const gl_cpu *, const gl_work_limits *);
    size_t workspace_bytes;
    void (*stream)(const char *from, size_t bytes, uint32_t method); /* reads, and nothing else */
} gl_cpu_path;

extern const gl_cpu_path gl_amx_path, gl_avx512_path, gl_avx512f_path, gl_avx2_path,
    gl_portable_path;

struct gl_cpu {
    gl_device device;
    const gl_cpu_path *path;
    bool shares_caches; /* two threads may run on one core */
    gl_pool *pool;
    void *staging;
    char *workspaces;    /* one for each thread's share of a matrix product */
    char *staged_inputs; /* of a large product, for all the threads */
    char *scratch;       /* belongs to whichever operation is running */
    size_t scratch_bytes;
    _Atomic bool holds_int8; /* `measure` then times integer products */
    gl_arena slab;
    void **allocations;
    size_t allocation_count;
};

#endif
