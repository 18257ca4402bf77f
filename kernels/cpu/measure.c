/* Each limit is measured with the device's threads, in the fastest of several ways. It is the best
 * of several rounds, so that a disturbance cannot make it easier to reach. */
#include "kernels/cpu/measure.h"

#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/clock.h"
#include "kernels/cpu/memory.h"
#include "kernels/cpu/peak.h"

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
    gl_peak_loop *loops[GL_MOST_PEAK_LOOPS];
    size_t method; /* of reading, or among the loops */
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
    while (gl_seconds() < self->deadline)
        self->work += (uint64_t)self->loops[self->method]();
}

static double rate(trial *self, gl_task_fn *keep_working, double seconds) {
    double start = gl_seconds();
    self->deadline = start + seconds;
    self->work = 0;
    gl_pool_run(self->cpu->pool, gl_pool_threads(self->cpu->pool), keep_working, self);
    return (double)self->work / (gl_seconds() - start);
}

/* Tries each method briefly first, because CPUs differ in which is fastest. */
static double best_rate(trial *self, gl_task_fn *keep_working, size_t methods) {
    size_t chosen = 0;
    double best = 0;
    for (size_t turn = 0; turn < 2 * methods; turn++) {
        self->method = turn % methods;
        double reached = rate(self, keep_working, probe_seconds);
        if (reached > best) {
            best = reached;
            chosen = self->method;
        }
    }
    self->method = chosen;
    best = 0;
    for (int round = 0; round < ROUNDS || best == 0; round++)
        best = fmax(best, rate(self, keep_working, round_seconds));
    return best;
}

gl_status gl_cpu_measure(gl_device *device, gl_device_peaks *peaks, gl_error *err) {
    const gl_cpu *cpu = (const gl_cpu *)device;
    size_t chunks = GL_MAX(LEAST_CHUNKS, CHUNKS_PER_THREAD * gl_pool_threads(cpu->pool));
    trial self = {.cpu = cpu, .chunks = chunks};
    GL_TRY(gl_cpu_allocate(chunks * CHUNK_BYTES, (void **)&self.buffer, err));
    gl_pool_run(cpu->pool, chunks, fill_chunk, &self);
    peaks->bytes_per_second = best_rate(&self, keep_reading, GL_STREAM_METHODS);
    free(self.buffer);
    size_t loops = gl_list_peak_loops(cpu->holds_int8 ? GL_INT8 : device->dtype, self.loops);
    peaks->flops = best_rate(&self, keep_multiplying, loops);
    return GL_OK;
}
