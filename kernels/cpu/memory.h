/* memory.h: the CPU device's memory, in huge pages where that pays. */
#ifndef GL_KERNELS_CPU_MEMORY_H
#define GL_KERNELS_CPU_MEMORY_H
#include "kernels/cpu/cpu.h"

/* Allocates memory that becomes resident when it is first touched. Release it with free. */
gl_status gl_cpu_allocate(size_t bytes, void **out, gl_error *err);
/* This is gl_device's `allocate`. The device owns the memory until gl_cpu_free_all. */
gl_status gl_cpu_allocate_owned(gl_device *device, size_t bytes, void **out, gl_error *err);
void gl_cpu_free_all(gl_cpu *cpu);

#endif
