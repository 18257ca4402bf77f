/* device.c: opens the CPU device, with the kernels of the best instruction set that it has. */
#include <stdio.h>
#include <stdlib.h>

#include "base/host/free_memory.h"
#include "kernels/backends.h"
#include "kernels/cpu/features.h"
#include "kernels/cpu/measure.h"
#include "kernels/cpu/memory.h"
#include "kernels/cpu_paths.h"
#include "kernels/host_streams.h"

typedef struct {
    const char *instructions;
    const gl_cpu_path *path; /* NULL if this host cannot run it */
    bool is_slow;            /* a later one is faster on this host */
} candidate;

#ifdef __x86_64__
#define X86_PATH(name, condition) ((condition) ? &gl_##name##_path : NULL)
#else
#define X86_PATH(name, condition) NULL
#endif

/* Takes the instruction set that the job has agreed on, or else the one in GRAMLINE_CPU, or else
 * the best. The sets give different bits, so all of a job's workers must use the same, and the
 * choice never rests on a timing. */
static gl_status choose_path(gl_cpu *cpu, const char *agreed, gl_error *err) {
    static const char *const names[] = {GL_CPU_PATH_NAMES};
    gl_cpu_features has = gl_find_cpu_features();
    const candidate candidates[] = {
        {"AMX (or Linux's permission to use it)", X86_PATH(amx, has.amx), false},
        /* Intel's vdpbf16ps does half the products a cycle of its f32 FMA, and AMD's twice. */
        {"AVX-512 with BF16 and VNNI", X86_PATH(avx512, has.avx512_bf16), has.is_intel},
        {"AVX-512", X86_PATH(avx512f, has.avx512), false},
        {"AVX2 with FMA", X86_PATH(avx2, has.avx2), false},
        {"", &gl_portable_path, false}};
    static_assert(GL_COUNT(candidates) == GL_COUNT(names), "each name needs its candidate");
    const char *forced = agreed ? agreed : getenv("GRAMLINE_CPU");
    for (size_t i = 0; i < GL_COUNT(names); i++) {
        candidate next = candidates[i];
        if (forced && *forced ? strcmp(forced, names[i]) != 0 : !next.path || next.is_slow)
            continue;
        if (!next.path && agreed)
            return gl_fail(err, GL_FAILED_PRECONDITION,
                           "its CPU lacks %s, which the job has computed with so far; start a job "
                           "on unlike hosts with GRAMLINE_CPU set to what all of them have",
                           next.instructions);
        if (!next.path)
            return gl_fail(err, GL_FAILED_PRECONDITION,
                           "GRAMLINE_CPU is %s, but this CPU lacks %s; unset it to get the best "
                           "that the CPU has",
                           names[i], next.instructions);
        cpu->path = next.path;
        cpu->shares_caches = has.hyperthreads;
        snprintf(cpu->device.name, sizeof cpu->device.name, "%s", names[i]);
        return GL_OK;
    }
    return gl_fail(err, GL_INVALID_ARGUMENT,
                   "GRAMLINE_CPU is \"%s\", but must be amx, avx512, avx512f, avx2 or portable",
                   forced);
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
    GL_TRY(gl_cpu_allocate_owned(&cpu->device, GL_STAGED_INPUT_BYTES, (void **)&cpu->staged_inputs,
                                 err));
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
