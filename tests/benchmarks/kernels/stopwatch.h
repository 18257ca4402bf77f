/* stopwatch.h: times one operation, which rotates over enough sets of data to defeat the caches. */
#ifndef GL_TESTS_BENCHMARKS_KERNELS_STOPWATCH_H
#define GL_TESTS_BENCHMARKS_KERNELS_STOPWATCH_H
#include "kernels/device.h"

enum { MAX_SETS = 96 };

typedef struct {
    gl_device_options options;
    gl_dtype weights;
    bool fp8_inputs; /* of the GL_FP8 matrices */
    bool small;      /* a rehearsal: two sets, timed once */
    gl_device *device;
    uint32_t sets;
    uint64_t draws;
} stopwatch;

typedef void queue_fn(gl_device *, void *context, uint32_t set);

/* Ends the process if a call failed. */
void stopwatch_must(gl_status, const gl_error *);
/* Opens a device for an operation whose rotating data is `set_bytes` a set. */
void stopwatch_open(stopwatch *, gl_work_limits, double set_bytes);

uint32_t stopwatch_below(stopwatch *, uint32_t limit);
/* These return device memory. */
void *stopwatch_random(stopwatch *, gl_dtype, size_t count);
void *stopwatch_upload(stopwatch *, const void *values, size_t bytes);
gl_matrix stopwatch_matrix(stopwatch *, gl_matrix shape);

/* Returns the median seconds of one operation, and closes the device. If the operation spoils its
 * inputs, `restore` renews them off the clock; otherwise it is NULL. */
double stopwatch_time(stopwatch *, queue_fn *queue, queue_fn *restore, void *context);

#endif
