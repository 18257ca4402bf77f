/* device.c: the CPU device: its choice of instruction set and its memory. Work runs as it is
 * queued, so streams need no state. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "base/host/free_memory.h"
#include "kernels/backends.h"
#include "kernels/cpu/cpu.h"

enum {
    ALIGNMENT = 256,
    HUGE_PAGE = 2 << 20,
    /* A small model's matrices would fill few huge pages of their own, so they share a slab's. */
    SLAB_BYTES = 64 << 20,
    LEAST_IN_SLAB = 256 << 10,
    MOST_IN_SLAB = SLAB_BYTES / 4,
};

typedef struct {
    const char *name, *instructions;
    const gl_cpu_path *path; /* NULL if this host cannot run it */
} candidate;

static gl_status choose_path(gl_cpu *cpu, const char *agreed, gl_error *err) {
    const gl_cpu_path *avx512 = NULL, *avx2 = NULL;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        avx2 = &gl_avx2_path;
    if (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
        __builtin_cpu_supports("avx512vnni"))
        avx512 = &gl_avx512_path;
#endif
    const candidate best_first[] = {{"avx512", "AVX-512 with BF16 and VNNI", avx512},
                                    {"avx2", "AVX2 with FMA", avx2},
                                    {"portable", "", &gl_portable_path}};
    const char *forced = agreed ? agreed : getenv("GRAMLINE_CPU");
    for (const candidate *next = best_first; next < best_first + GL_COUNT(best_first); next++) {
        if (forced && *forced ? strcmp(forced, next->name) != 0 : !next->path)
            continue;
        if (!next->path && agreed)
            return gl_fail(err, GL_FAILED_PRECONDITION,
                           "its CPU lacks %s, which the job has computed with so far; start a job "
                           "on unlike hosts with GRAMLINE_CPU set to what all of them have",
                           next->instructions);
        if (!next->path)
            return gl_fail(err, GL_FAILED_PRECONDITION,
                           "GRAMLINE_CPU is %s, but this CPU lacks %s; unset it to get the best "
                           "that the CPU has",
                           next->name, next->instructions);
        cpu->path = next->path;
        snprintf(cpu->device.name, sizeof cpu->device.name, "%s", next->name);
        return GL_OK;
    }
    return gl_fail(err, GL_INVALID_ARGUMENT,
                   "GRAMLINE_CPU is \"%s\", but must be avx512, avx2 or portable", forced);
}

gl_status gl_cpu_allocate(size_t bytes, void **out, gl_error *err) {
    *out = NULL;
    bool huge = bytes >= HUGE_PAGE;
    /* Linux would promise more than it has, and kill the process once that was touched. */
    if ((huge && bytes > gl_host_free_bytes()) ||
        posix_memalign(out, huge ? HUGE_PAGE : ALIGNMENT, GL_MAX(bytes, 1)) != 0)
        return gl_fail(err, GL_RESOURCE_EXHAUSTED,
                       "cannot allocate %zu bytes: the host has %.1f GB of memory free", bytes,
                       (double)gl_host_free_bytes() / 1e9);
    if (huge)
        madvise(*out, bytes / HUGE_PAGE * HUGE_PAGE, MADV_HUGEPAGE);
    return GL_OK;
}

static gl_status allocate_apart(gl_cpu *cpu, size_t bytes, void **out, gl_error *err) {
    GL_TRY(gl_cpu_allocate(bytes, out, err));
    cpu->allocations = gl_resize(cpu->allocations, cpu->allocation_count + 1, sizeof(void *));
    cpu->allocations[cpu->allocation_count++] = *out;
    return GL_OK;
}

static gl_status allocate(gl_device *device, size_t bytes, void **out, gl_error *err) {
    gl_cpu *cpu = (gl_cpu *)device;
    if (bytes < LEAST_IN_SLAB || bytes > MOST_IN_SLAB)
        return allocate_apart(cpu, bytes, out, err);
    bytes = GL_ROUND_UP(bytes, ALIGNMENT);
    if (!cpu->slab.base || cpu->slab.used + bytes > SLAB_BYTES) {
        GL_TRY(allocate_apart(cpu, SLAB_BYTES, out, err));
        cpu->slab = (gl_arena){*out, 0};
    }
    *out = gl_take(&cpu->slab, bytes, 1);
    return GL_OK;
}

static uint64_t free_bytes(gl_device *device) {
    return gl_host_free_bytes();
}

static gl_status reserve(gl_device *device, const gl_work_limits *limits, gl_error *err) {
    gl_cpu *cpu = (gl_cpu *)device;
    cpu->scratch_bytes = cpu->path->scratch_bytes(cpu, limits);
    return allocate(device, cpu->scratch_bytes, (void **)&cpu->scratch, err);
}

static void *staging(gl_device *device) {
    return ((gl_cpu *)device)->staging;
}

static void copy(gl_device *device, gl_stream stream, void *to, const void *from, size_t bytes) {
    if (bytes)
        memcpy(to, from, bytes);
}

static void write_bytes(gl_device *device, void *to, const void *staged, size_t bytes) {
    copy(device, GL_STREAM_MAIN, to, staged, bytes);
}

static void order(gl_device *device, gl_stream earlier, gl_stream later) {}

static gl_status poll_stream(gl_device *device, gl_stream stream, bool *idle, gl_error *err) {
    *idle = true;
    return GL_OK;
}

static gl_status finish(gl_device *device, gl_stream stream, gl_error *err) {
    return GL_OK;
}

static void close_device(gl_device *device) {
    gl_cpu *cpu = (gl_cpu *)device;
    gl_pool_destroy(cpu->pool);
    for (size_t i = 0; i < cpu->allocation_count; i++)
        free(cpu->allocations[i]);
    free(cpu->allocations);
    free(cpu);
}

static gl_status start(gl_cpu *cpu, const gl_device_options *options, gl_error *err) {
    GL_TRY(choose_path(cpu, options->cpu_path, err));
    cpu->path->install(&cpu->device);
    GL_TRY(gl_pool_create(options->threads, &cpu->pool, err));
    GL_TRY(allocate(&cpu->device, GL_STAGING_BYTES, &cpu->staging, err));
    return allocate(&cpu->device, gl_pool_threads(cpu->pool) * cpu->path->workspace_bytes,
                    (void **)&cpu->workspaces, err);
}

gl_status gl_cpu_open(const gl_device_options *options, gl_device **out, gl_error *err) {
    gl_cpu *cpu = gl_alloc(1, sizeof *cpu);
    cpu->device = (gl_device){
        .kind = GL_DEVICE_CPU,
        .dtype = options->dtype,
        .deterministic = true,
        .close = close_device,
        .measure = gl_cpu_measure,
        .free_bytes = free_bytes,
        .allocate = allocate,
        .allocate_pinned = allocate,
        .reserve = reserve,
        .staging = staging,
        .write = write_bytes,
        .upload = copy,
        .download = copy,
        .copy = copy,
        .order = order,
        .poll = poll_stream,
        .finish = finish,
    };
    gl_status status = start(cpu, options, err);
    *out = status == GL_OK ? &cpu->device : NULL;
    if (status != GL_OK)
        close_device(&cpu->device);
    return status;
}
