/* device.c: opens the CPU device, with the kernels of the best instruction set that it has. */
#include <stdio.h>
#include <stdlib.h>

#include "base/host/free_memory.h"
#include "kernels/backends.h"
#include "kernels/cpu/measure.h"
#include "kernels/cpu/memory.h"
#include "kernels/host_streams.h"

typedef struct {
    const char *name, *instructions;
    const gl_cpu_path *path; /* NULL if this host cannot run it */
} candidate;

/* Takes the instruction set that the job has agreed on, or else the one in GRAMLINE_CPU, or else
 * the best. The sets give different bits, so all of a job's workers must use the same. */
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

static uint64_t free_bytes(gl_device *device) {
    return gl_host_free_bytes();
}

static gl_status reserve(gl_device *device, const gl_work_limits *limits, gl_error *err) {
    gl_cpu *cpu = (gl_cpu *)device;
    cpu->scratch_bytes = cpu->path->scratch_bytes(cpu, limits);
    return gl_cpu_allocate_owned(device, cpu->scratch_bytes, (void **)&cpu->scratch, err);
}

static void *staging(gl_device *device) {
    return ((gl_cpu *)device)->staging;
}

static void close_device(gl_device *device) {
    gl_cpu *cpu = (gl_cpu *)device;
    gl_pool_destroy(cpu->pool);
    gl_cpu_free_all(cpu);
    free(cpu);
}

static gl_status start(gl_cpu *cpu, const gl_device_options *options, gl_error *err) {
    GL_TRY(choose_path(cpu, options->cpu_path, err));
    cpu->path->install(&cpu->device);
    GL_TRY(gl_pool_create(options->threads, &cpu->pool, err));
    GL_TRY(gl_cpu_allocate_owned(&cpu->device, GL_STAGING_BYTES, &cpu->staging, err));
    return gl_cpu_allocate_owned(&cpu->device,
                                 gl_pool_threads(cpu->pool) * cpu->path->workspace_bytes,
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
        .allocate = gl_cpu_allocate_owned,
        .allocate_pinned = gl_cpu_allocate_owned,
        .reserve = reserve,
        .staging = staging,
    };
    gl_install_host_streams(&cpu->device);
    gl_status status = start(cpu, options, err);
    *out = status == GL_OK ? &cpu->device : NULL;
    if (status != GL_OK)
        close_device(&cpu->device);
    return status;
}
