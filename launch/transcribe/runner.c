/* Each recording is a call of its own, on a thread of its own, so that they decode in parallel. */
#include "launch/transcribe/runner.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "launch/batch/input/audio.h"
#include "launch/cli/exit_status.h"

enum { MOST_THREADS = 128, MOST_BYTES_OPEN = 256 << 20, MOST_AHEAD = 4096 };
static const double BUSY_PAUSE_SECONDS = 0.2;

typedef struct {
    gl_api_request request;
    size_t size; /* of the file */
    bool is_read, is_done;
    gl_api_result result;
} recording;

struct gl_transcription {
    gl_transcript_writer *writer;
    const gl_batch_target *target;
    recording *recordings;
    size_t count;

    pthread_mutex_t lock; /* guards the members below, and the writer */
    pthread_cond_t changed;
    size_t taken, written, open, bytes_open, succeeded;
    double seconds; /* of the audio that succeeded */
    gl_error stop;  /* once it is set, no more are taken */
    bool cannot_write;
};

static void read_recording(recording *r, const char *path) {
    gl_error err;
    if (gl_read_recording(path, &r->request.audio, &err) != GL_OK)
        gl_api_result_fail(&r->result, err.status, err.message);
    r->is_read = true;
}

gl_transcription *gl_transcription_create(gl_transcript_writer *writer, const char *attention) {
    gl_transcription *t = gl_alloc(1, sizeof *t);
    *t = (gl_transcription){.writer = writer,
                            .recordings = gl_alloc(writer->files.count, sizeof(recording)),
                            .count = writer->files.count,
                            .lock = PTHREAD_MUTEX_INITIALIZER,
                            .changed = PTHREAD_COND_INITIALIZER};
    for (size_t i = 0; i < t->count; i++) {
        recording *r = &t->recordings[i];
        const char *path = writer->files.items[i];
        gramline__v1__request__init(&r->request);
        r->request.audio_set_case = GRAMLINE__V1__REQUEST__AUDIO_SET_AUDIO;
        r->request.logprobs_set_case = GRAMLINE__V1__REQUEST__LOGPROBS_SET_LOGPROBS;
        r->request.attention = (char *)(attention ? attention : "");
        struct stat about;
        if (strcmp(path, "-") != 0 && stat(path, &about) == 0 && S_ISREG(about.st_mode))
            r->size = (size_t)about.st_size;
        else
            read_recording(r, path);
    }
    return t;
}

void gl_transcription_destroy(gl_transcription *t) {
    if (!t)
        return;
    for (size_t i = 0; i < t->count; i++) {
        free(t->recordings[i].request.audio.data);
        gl_api_result_clear(&t->recordings[i].result);
    }
    free(t->recordings);
    free(t);
}

/* Fails if the call did, and then leaves the result empty. */
static gl_status call_once(const gl_batch_target *target, recording *r, gl_error *err) {
    gl_api_batch batch = GRAMLINE__V1__GENERATE_REQUEST__INIT;
    batch.n_requests = 1;
    batch.requests = &(gl_api_request *){&r->request};
    void *stream = target->start(target, &batch);
    for (gl_api_response *response; (response = target->read(stream)); gl_message_free(response))
        for (size_t i = 0; i < response->n_updates && !r->result.whole; i++)
            gl_api_result_add(&r->result, response->updates[i]);
    gl_status status = target->finish(stream, err);
    if (r->result.whole && (status == GL_OK || !r->result.whole->error))
        return GL_OK;
    gl_api_result_clear(&r->result);
    return status != GL_OK ? status : gl_fail(err, GL_INTERNAL, "the call ended without a result");
}

static gl_status transcribe(gl_transcription *t, size_t index, gl_error *err) {
    recording *r = &t->recordings[index];
    if (!r->is_read)
        read_recording(r, t->writer->files.items[index]);
    gl_status status = GL_OK;
    while (!r->result.whole && (status = call_once(t->target, r, err)) != GL_OK) {
        if (gl_rpc_was_busy(err))
            gl_sleep(BUSY_PAUSE_SECONDS);
        else
            gl_api_result_fail(&r->result, status, err->message);
    }
    free(r->request.audio.data);
    r->request.audio = (ProtobufCBinaryData){0};
    return status;
}

static void write_ready(gl_transcription *t) {
    for (; t->written < t->taken && t->recordings[t->written].is_done; t->written++) {
        recording *r = &t->recordings[t->written];
        const gl_api_update *whole = r->result.whole;
        if (whole->error)
            gl_log("%s: %s", t->writer->files.items[t->written], whole->error->message);
        if (!t->cannot_write)
            t->cannot_write =
                gl_transcript_write(t->writer, t->written, &r->request, &r->result, &t->stop);
        if (!t->cannot_write && !whole->error) {
            t->succeeded++;
            t->seconds += whole->duration;
        }
        gl_api_result_clear(&r->result);
    }
}

/* Two recordings may be open whatever their size, so that one is decoded while the other is
 * computed. */
static bool must_wait(const gl_transcription *t) {
    return t->taken - t->written >= MOST_AHEAD ||
           (t->open >= 2 && t->bytes_open + t->recordings[t->taken].size > MOST_BYTES_OPEN);
}

static void *work(void *context) {
    gl_transcription *t = context;
    pthread_mutex_lock(&t->lock);
    while (t->taken < t->count && t->stop.status == GL_OK) {
        if (must_wait(t)) {
            pthread_cond_wait(&t->changed, &t->lock);
            continue;
        }
        size_t index = t->taken++;
        recording *r = &t->recordings[index];
        t->open++;
        t->bytes_open += r->size;
        pthread_mutex_unlock(&t->lock);
        gl_error err;
        bool is_gone = transcribe(t, index, &err) == GL_UNAVAILABLE;
        pthread_mutex_lock(&t->lock);
        if (is_gone && t->stop.status == GL_OK)
            t->stop = err;
        t->open--;
        t->bytes_open -= r->size;
        r->is_done = true;
        write_ready(t);
        pthread_cond_broadcast(&t->changed);
    }
    pthread_mutex_unlock(&t->lock);
    return NULL;
}

int gl_transcription_run(gl_transcription *t, const gl_batch_target *target) {
    t->target = target;
    double began = gl_seconds();
    pthread_t helpers[MOST_THREADS - 1];
    size_t started = 0;
    while (started < GL_MIN(t->count - 1, GL_COUNT(helpers)) &&
           pthread_create(&helpers[started], NULL, work, t) == 0)
        started++;
    work(t);
    for (size_t i = 0; i < started; i++)
        pthread_join(helpers[i], NULL);
    double elapsed = gl_seconds() - began;
    if (t->cannot_write || t->taken < t->count)
        gl_log("stopped early: %s", t->stop.message);
    gl_log("transcribed %zu of %zu recording%s: %.1f s of audio in %.2f s, %.1f times real time",
           t->succeeded, t->count, t->count == 1 ? "" : "s", t->seconds, elapsed,
           t->seconds / elapsed);
    return t->succeeded == t->count ? GL_EXIT_OK : GL_EXIT_FAILED;
}
