/* described_machine.h: machines that the user describes, for planning without them. */
#ifndef GL_LAUNCH_JOB_DESCRIBED_MACHINE_H
#define GL_LAUNCH_JOB_DESCRIBED_MACHINE_H
#include "coordinator/cluster/planning.h"

/* Zero is the default of each. */
typedef struct {
    const char *gpu;
    uint64_t memory, host_memory;
    uint32_t per_host;
} gl_machine_flags;

/* The rows of an option table that fill `flags`. */
// clang-format off
#define GL_MACHINE_OPTIONS(flags)                                                                  \
    {"--gpu", "NAME", "each worker's GPU, such as h100; an unknown name lists them all",           \
     .text = &(flags).gpu},                                                                        \
    {"--memory", "SIZE", "of each GPU, such as 48G; with --device cpu, of each host",              \
     .size = &(flags).memory},                                                                     \
    {"--host-memory", "SIZE", "free on each host (default: enough beside GPUs, else this host's)", \
     .size = &(flags).host_memory},                                                                \
    {"--per-host", "N", "workers on a host (default: 8 GPUs, or all CPU workers)", .least = 1,     \
     .number = &(flags).per_host}
// clang-format on

typedef struct {
    bool gpus;
    const gl_gpu *gpu;     /* NULL unless one was named */
    uint64_t device_bytes; /* of a GPU, in all */
    uint64_t host_bytes;   /* 0 if taken to be enough */
    uint32_t per_host;
    gl_layout_worker *workers; /* the caller frees them */
} gl_machine;

/* Opens no device. `device` is a gl_device_kind; AUTO with no GPU and no memory in `flags` is this
 * host's CPU. */
gl_status gl_describe_machine(const gl_machine_flags *flags, int device, uint32_t workers,
                              gl_machine *out, gl_error *err);
/* Returns the machine's `count` workers. With 0 threads, those of a host share this host's cores.
 */
gl_planned_workers gl_machine_workers(const gl_machine *machine, uint32_t count, uint32_t threads);

#endif
