/* speeds.h: how fast the simulator takes devices and links to be. */
#ifndef GL_LAUNCH_BENCH_SIMULATOR_SPEEDS_H
#define GL_LAUNCH_BENCH_SIMULATOR_SPEEDS_H
#include "coordinator/cluster/sizing.h"
#include "kernels/device.h"
#include "parallel/planner/hardware.h"

enum { GL_CURVE_POINTS = 16 };

/* The seconds that an operation takes for each byte that it reads, by its flops for each byte.
 * Beyond the last point, time grows as the flops do. With no points it takes no time. */
typedef struct {
    uint32_t count;
    double intensity[GL_CURVE_POINTS], seconds_per_byte[GL_CURVE_POINTS];
} gl_speed_curve;

typedef struct {
    char name[96];
    gl_effort peaks; /* of one GPU, a second; zeros for a CPU */
    gl_speed_curve curves[GL_COST_KINDS];
    double layer_seconds;    /* launching a layer's kernels */
    double row_seconds;      /* a token's norms, rotations and routing in one layer */
    double sequence_seconds; /* what a sequence adds to one layer */
    double sample_seconds;   /* sampling one token */
    uint32_t per_host;
    gl_link_rate peer, network, host_link;
} gl_speeds;

double gl_curve_seconds(const gl_speed_curve *curve, gl_effort effort);

/* The maker's peaks, less what real kernels lose. */
gl_speeds gl_speeds_of_gpu(const gl_gpu *gpu, const gl_model_info *model, gl_dtype dtype);
/* Times samples of the model on this host, on `at_once` devices at a time, for a few seconds. */
gl_status gl_speeds_of_cpu(const gl_sizing *sizing, const gl_device_options *device,
                           uint32_t at_once, gl_speeds *speeds, gl_error *err);

#endif
