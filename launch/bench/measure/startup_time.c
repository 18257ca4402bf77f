#include "launch/bench/measure/startup_time.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "base/clock.h"
#include "base/memory.h"
#include "base/pool.h"

enum { CHUNK_BYTES = 2 << 20, SAMPLE_BYTES = 256 << 20 };

gl_status gl_time_first_token(gl_bench_target *target, double started, double *seconds,
                              gl_error *err) {
    gl_bench_case shape = {.prompt_tokens = 1, .output_tokens = 1, .requests = 1, .concurrency = 1};
    shape.audio_seconds = target->max_audio_seconds > 0;
    gl_workload workload = gl_workload_make(&(gl_request_source){.vocab = target->vocab}, &shape);
    gl_recording recording = {0};
    double asked = gl_seconds();
    gl_status status = target->run(target, &workload, &recording, err);
    if (status == GL_OK && recording.failed > 0) {
        *err = recording.first_failure;
        status = err->status;
    }
    if (status == GL_OK)
        *seconds = asked - started + recording.requests[0].first_token;
    gl_recording_free(&recording);
    gl_workload_free(&workload);
    return status;
}

typedef struct {
    char *from, *to;
} copy;

static void fill_chunk(void *context, size_t chunk, uint32_t thread) {
    (void)thread;
    memset(((copy *)context)->from + chunk * CHUNK_BYTES, 1, CHUNK_BYTES);
}

static void copy_chunk(void *context, size_t chunk, uint32_t thread) {
    (void)thread;
    const copy *self = context;
    memcpy(self->to + chunk * CHUNK_BYTES, self->from + chunk * CHUNK_BYTES, CHUNK_BYTES);
}

double gl_time_copy(uint64_t bytes, uint32_t threads) {
    size_t sample = GL_ROUND_UP(GL_MIN(bytes + 1, SAMPLE_BYTES), CHUNK_BYTES);
    char *memory = aligned_alloc(CHUNK_BYTES, 2 * sample);
    gl_pool *pool;
    gl_error unused;
    if (!memory || gl_pool_create(threads, &pool, &unused) != GL_OK) {
        free(memory);
        return 0;
    }
    madvise(memory, 2 * sample, MADV_HUGEPAGE); /* as weights are held */
    copy self = {memory, memory + sample};
    gl_pool_run(pool, sample / CHUNK_BYTES, fill_chunk, &self);
    double began = gl_seconds();
    gl_pool_run(pool, sample / CHUNK_BYTES, copy_chunk, &self);
    double seconds = gl_seconds() - began;
    gl_pool_destroy(pool);
    free(memory);
    return seconds * (double)bytes / (double)sample;
}
