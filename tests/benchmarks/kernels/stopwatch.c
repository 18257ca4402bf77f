#include "tests/benchmarks/kernels/stopwatch.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/memory.h"
#include "base/random.h"

enum { REPEATS = 7, MAX_OPS = 256 };
static const double rotation_bytes = 400e6; /* eight times an H100's L2 */
static const double lap_seconds = 2e-3;     /* so that starting a lap costs under 1% of it */
static const double patience_seconds = 1;

void stopwatch_must(gl_status status, const gl_error *err) {
    if (status == GL_OK)
        return;
    fprintf(stderr, "kernel_bench: %s\n", err->message);
    _Exit(1);
}

void stopwatch_open(stopwatch *w, gl_work_limits limits, double set_bytes) {
    gl_error err;
    stopwatch_must(gl_device_open(&w->options, &w->device, &err), &err);
    limits.fp8_cols = w->fp8_inputs ? limits.cols : 0;
    limits.fp8_experts = w->fp8_inputs;
    stopwatch_must(w->device->reserve(w->device, &limits, &err), &err);
    w->sets = (uint32_t)fmin(ceil(rotation_bytes / set_bytes), w->small ? 2 : MAX_SETS);
    w->draws = 0;
}

uint32_t stopwatch_below(stopwatch *w, uint32_t limit) {
    return (uint32_t)(gl_random(0, w->draws++) % limit);
}

static void *allocate(stopwatch *w, size_t bytes) {
    void *memory = NULL;
    gl_error err;
    stopwatch_must(w->device->allocate(w->device, bytes, &memory, &err), &err);
    return memory;
}

void *stopwatch_random(stopwatch *w, gl_dtype dtype, size_t count) {
    void *memory = allocate(w, count * gl_dtype_size(dtype));
    w->device->randomize(w->device, memory, dtype, count, w->draws++, 0, 1);
    return memory;
}

void *stopwatch_upload(stopwatch *w, const void *values, size_t bytes) {
    char *memory = allocate(w, bytes);
    for (size_t done = 0; done < bytes; done += GL_STAGING_BYTES) {
        size_t part = GL_MIN(bytes - done, GL_STAGING_BYTES);
        void *staged = memcpy(w->device->staging(w->device), (const char *)values + done, part);
        w->device->write(w->device, memory + done, staged, part);
    }
    return memory;
}

gl_matrix stopwatch_matrix(stopwatch *w, gl_matrix shape) {
    shape.fp8_inputs = w->fp8_inputs && shape.dtype == GL_FP8;
    shape.data = allocate(w, w->device->matrix_bytes(w->device, &shape));
    for (uint32_t group = 0; group < shape.groups; group++)
        w->device->randomize_matrix(w->device, &shape, group, w->draws++,
                                    sqrtf(3.0F / (float)shape.cols));
    return shape;
}

typedef struct {
    queue_fn *queue, *restore;
    void *context;
    uint32_t ops;
    gl_graph *graph;
} lap;

static void finish(gl_device *device) {
    gl_error err;
    stopwatch_must(device->finish(device, GL_STREAM_MAIN, &err), &err);
}

static void queue_lap(stopwatch *w, const lap *l, queue_fn *queue) {
    for (uint32_t i = 0; i < l->ops; i++)
        queue(w->device, l->context, i % w->sets);
}

static double time_lap(stopwatch *w, const lap *l) {
    if (l->restore)
        queue_lap(w, l, l->restore);
    finish(w->device);
    double start = gl_seconds();
    if (l->graph)
        w->device->replay(w->device, l->graph);
    else
        queue_lap(w, l, l->queue);
    finish(w->device);
    return gl_seconds() - start;
}

static int compare_seconds(const void *left, const void *right) {
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

double stopwatch_time(stopwatch *w, queue_fn *queue, queue_fn *restore, void *context) {
    gl_device *device = w->device;
    lap l = {queue, restore, context, 1, NULL};
    time_lap(w, &l); /* loads the kernels */
    l.ops = w->sets;
    if (!restore && !w->small)
        l.ops *= (uint32_t)fmin(ceil(lap_seconds / time_lap(w, &l)), floor(1.0 * MAX_OPS / l.ops));
    if (device->begin_graph) {
        device->begin_graph(device);
        queue_lap(w, &l, queue);
        l.graph = device->end_graph(device);
    }
    double seconds[REPEATS], deadline = gl_seconds() + (w->small ? 0 : patience_seconds);
    size_t count = 0;
    do
        seconds[count++] = time_lap(w, &l) / l.ops;
    while (count < REPEATS && gl_seconds() < deadline);
    device->close(device);
    qsort(seconds, count, sizeof *seconds, compare_seconds);
    return seconds[count / 2];
}
