/* hardware.h: real GPUs by name, for planning and simulating without them.
 * Rates are the makers' peaks, not measurements. */
#ifndef GL_PARALLEL_PLANNER_HARDWARE_H
#define GL_PARALLEL_PLANNER_HARDWARE_H
#include <stdbool.h>
#include <stdint.h>

#include "base/status.h"

typedef struct {
    const char *name;      /* as the user gives it: "h100" */
    const char *title;     /* "H100 SXM" */
    uint64_t memory_bytes; /* all that the driver shows */
    double bytes_per_second;
    double bf16_flops; /* dense, on tensor cores, with f32 sums */
    double fp8_flops;  /* likewise, or 0 if its tensor cores have no FP8 */
    double f32_flops;  /* without tensor cores */
    uint32_t per_host; /* GPUs in a usual server */
    bool wgmma;
    /* These are bytes a second in one direction, for one GPU. */
    double peer_rate;    /* to GPUs of the same host: NVLink, or else PCIe */
    double network_rate; /* to GPUs of other hosts, with a usual server's adapters */
    const char *driver_name;
} gl_gpu;

/* Returns what a worker finds free on an idle GPU with so much memory in all. The CUDA context
 * takes some, and the back end keeps some for graphs and NCCL. */
uint64_t gl_usable_gpu_bytes(uint64_t memory_bytes);
/* Returns the H100, on which kernels were timed. */
const gl_gpu *gl_measured_gpu(void);
/* Returns the GPU that the driver calls so, or NULL. */
const gl_gpu *gl_recognize_gpu(const char *driver_name);
/* Ignores case. A failure lists the known names. */
gl_status gl_find_gpu(const char *name, const gl_gpu **out, gl_error *err);

#endif
