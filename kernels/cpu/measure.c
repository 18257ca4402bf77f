/* Each limit is measured with the device's threads and instruction set. It is the best of several
 * rounds, so that a disturbance cannot make it easier to reach. */
#include "kernels/cpu/measure.h"

#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/clock.h"
#include "kernels/cpu/memory.h"

enum {
    ROUNDS = 3,
    CHUNK_BYTES = (4 << 20) + 8 * 576, /* so that the streams fall into different cache sets */
    /* The buffer is several times the caches that the threads can reach. */
    LEAST_CHUNKS = 64,
    CHUNKS_PER_THREAD = 8,
};
static const double round_seconds = 0.1, probe_seconds = 0.01;

typedef struct {
    const gl_cpu *cpu;
    char *buffer;
    size_t chunks;
    uint32_t method;
    double deadline;
    atomic_size_t next_chunk;
    atomic_uint_fast64_t work; /* bytes or flops */
} trial;

/* Pages that were never written would all be one cached page of zeros. */
static void fill_chunk(void *context, size_t chunk, uint32_t thread) {
    memset(((trial *)context)->buffer + chunk * CHUNK_BYTES, 1, CHUNK_BYTES);
}

static void keep_reading(void *context, size_t task, uint32_t thread) {
    trial *self = context;
    while (gl_seconds() < self->deadline) {
        const char *chunk = self->buffer + self->next_chunk++ % self->chunks * CHUNK_BYTES;
        self->cpu->path->stream(chunk, CHUNK_BYTES, self->method);
        self->work += CHUNK_BYTES;
    }
}

static void keep_multiplying(void *context, size_t task, uint32_t thread) {
    trial *self = context;
    gl_dtype dtype = self->cpu->holds_int8 ? GL_INT8 : self->cpu->device.dtype;
    while (gl_seconds() < self->deadline)
        self->work += (uint64_t)self->cpu->path->burn(dtype);
}

static double rate(trial *self, gl_task_fn *keep_working, double seconds) {
    double start = gl_seconds();
    self->deadline = start + seconds;
    self->work = 0;
    gl_pool_run(self->cpu->pool, gl_pool_threads(self->cpu->pool), keep_working, self);
    return (double)self->work / (gl_seconds() - start);
}

static double best_rate(trial *self, gl_task_fn *keep_working) {
    double best = 0;
    for (int round = 0; round < ROUNDS || best == 0; round++)
        best = fmax(best, rate(self, keep_working, round_seconds));
    return best;
}

/* Tries each way of reading briefly, because CPUs differ in which is fastest. */
static uint32_t best_method(trial *self) {
    uint32_t chosen = 0;
    double best = 0;
    for (uint32_t turn = 0; turn < 2 * GL_STREAM_METHODS; turn++) {
        self->method = turn % GL_STREAM_METHODS;
        double reached = rate(self, keep_reading, probe_seconds);
        if (reached > best) {
            best = reached;
            chosen = self->method;
        }
    }
    return chosen;
}

gl_status gl_cpu_measure(gl_device *device, gl_device_peaks *peaks, gl_error *err) {
    const gl_cpu *cpu = (const gl_cpu *)device;
    size_t chunks = GL_MAX(LEAST_CHUNKS, CHUNKS_PER_THREAD * gl_pool_threads(cpu->pool));
    trial self = {.cpu = cpu, .chunks = chunks};
    GL_TRY(gl_cpu_allocate(chunks * CHUNK_BYTES, (void **)&self.buffer, err));
    gl_pool_run(cpu->pool, chunks, fill_chunk, &self);
    self.method = best_method(&self);
    peaks->bytes_per_second = best_rate(&self, keep_reading);
    free(self.buffer);
    peaks->flops = best_rate(&self, keep_multiplying);
    return GL_OK;
}
