#include "kernels/cpu/memory.h"

#include <stdlib.h>
#include <sys/mman.h>

#include "base/host/free_memory.h"

enum {
    ALIGNMENT = 256,
    HUGE_PAGE = 2 << 20,
    /* A small model's matrices would fill few huge pages of their own, so they share a slab's. */
    SLAB_BYTES = 64 << 20,
    LEAST_IN_SLAB = 256 << 10,
    MOST_IN_SLAB = SLAB_BYTES / 4,
};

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

gl_status gl_cpu_allocate_owned(gl_device *device, size_t bytes, void **out, gl_error *err) {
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

void gl_cpu_free_all(gl_cpu *cpu) {
    for (size_t i = 0; i < cpu->allocation_count; i++)
        free(cpu->allocations[i]);
    free(cpu->allocations);
}
