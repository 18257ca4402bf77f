/* A recording takes a decoder from the pool, starts its process if none runs, and then answers that
 * process's messages on the caller's thread. A decoder whose recording fails on this side is
 * killed, since it may be in the middle of a message. */
#include "coordinator/audio/audio.h"

#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/host/cores.h"
#include "base/host/free_memory.h"
#include "base/host/installed.h"
#include "base/memory.h"
#include "coordinator/audio/decoder_protocol.h"
#include "coordinator/audio/memory_budget.h"

#define PROGRAM "gramline-decode"

enum { LEAST_DECODERS = 2, MOST_DECODERS = 32, WAIT_MILLISECONDS = 50, TIMEOUT_SECONDS = 120 };

typedef struct {
    pid_t pid; /* 0 while no process runs */
    int socket;
    bool is_taken;
} decoder;

static struct {
    pthread_mutex_t lock;
    pthread_cond_t released;
    size_t size;
    decoder decoders[MOST_DECODERS];
} pool = {.lock = PTHREAD_MUTEX_INITIALIZER, .released = PTHREAD_COND_INITIALIZER};

typedef struct {
    gl_sample_sink *sink;
    void *context;
    decoder *decoder;
} job;

/* Kills the process, and returns its wait status. If it was ending already, that tells why. */
static int stop(decoder *d) {
    int ending = 0;
    if (!d->pid)
        return ending;
    kill(d->pid, SIGKILL);
    while (waitpid(d->pid, &ending, 0) < 0 && errno == EINTR)
        continue;
    close(d->socket);
    d->pid = 0;
    return ending;
}

static gl_status explain_end(decoder *d, gl_error *err) {
    int ending = stop(d);
    if (WIFEXITED(ending))
        return gl_fail(
            err, GL_FAILED_PRECONDITION,
            PROGRAM " exited with status %d; it needs FFmpeg's libraries, libsndfile and libsoxr",
            WEXITSTATUS(ending));
    if (WTERMSIG(ending) == SIGPROF)
        return gl_fail(err, GL_INVALID_ARGUMENT, "the file takes too long to decode");
    return gl_fail(err, WTERMSIG(ending) == SIGKILL ? GL_INTERNAL : GL_INVALID_ARGUMENT,
                   PROGRAM " ended while it read the file: %s", strsignal(WTERMSIG(ending)));
}

/* Sends for POLLOUT, and receives for POLLIN. It counts its waits and reads no clock, so that it
 * does not blame the decoder after this process has been suspended. */
static gl_status transfer(const job *j, short way, const void *bytes, size_t size, gl_error *err) {
    int socket = j->decoder->socket, waits_left = TIMEOUT_SECONDS * 1000 / WAIT_MILLISECONDS;
    for (char *at = (char *)bytes, *end = at + size; at < end;) {
        ssize_t moved = way == POLLIN ? recv(socket, at, end - at, MSG_DONTWAIT)
                                      : send(socket, at, end - at, MSG_DONTWAIT | MSG_NOSIGNAL);
        if (moved > 0)
            at += moved;
        else if (moved == 0 || errno != EAGAIN)
            return explain_end(j->decoder, err);
        else if (poll(&(struct pollfd){socket, way, 0}, 1, WAIT_MILLISECONDS) != 0)
            continue;
        else if (--waits_left > 0)
            GL_TRY(j->sink(j->context, NULL, 0, err));
        else
            return gl_fail(err, GL_INTERNAL, PROGRAM " did not answer for %d s", TIMEOUT_SECONDS);
    }
    return GL_OK;
}

/* Returns an errno. Signals are blocked, so that decoding goes on while the server drains. */
static int spawn(char *path, decoder *d) {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0)
        return errno;
    posix_spawn_file_actions_t files;
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_adddup2(&files, ends[1], STDIN_FILENO);
    sigset_t all;
    sigfillset(&all);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &all);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);
    int cause = posix_spawn(&d->pid, path, &files, &attributes, (char *[]){path, NULL}, environ);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&files);
    close(ends[1]);
    d->socket = ends[0];
    if (cause) {
        close(ends[0]);
        d->pid = 0;
    }
    return cause;
}

static gl_status start(const job *j, gl_error *err) {
    decoder *d = j->decoder;
    if (d->pid && poll(&(struct pollfd){d->socket, POLLIN, 0}, 1, 0) == 0)
        return GL_OK;
    stop(d); /* an idle one that is readable has been killed */
    char *path = gl_find_from_program(PROGRAM);
    if (!path)
        path = gl_find_from_program(GL_INSTALLED_MODULES PROGRAM);
    if (!path)
        return gl_fail(err, GL_FAILED_PRECONDITION,
                       "speech needs " PROGRAM ", which is neither beside this program nor in "
                       "its " GL_INSTALLED_MODULES);
    int cause = spawn(path, d);
    free(path);
    if (cause)
        return gl_fail(err, GL_INTERNAL, "cannot start " PROGRAM ": %s", strerror(cause));
    return transfer(j, POLLIN, &(gl_decoder_message){0}, sizeof(gl_decoder_message), err);
}

static void stop_idle(void) {
    pthread_mutex_lock(&pool.lock);
    for (decoder *d = pool.decoders; d < pool.decoders + pool.size; d++)
        if (!d->is_taken)
            stop(d);
    pthread_mutex_unlock(&pool.lock);
}

/* Returns NULL, after a short wait, if all are busy. There are more decoders than cores, so that a
 * few long recordings do not hold up the short ones. */
static decoder *try_to_take(void) {
    pthread_mutex_lock(&pool.lock);
    if (!pool.size) {
        size_t fit = gl_host_free_bytes() / 8 / GL_DECODER_MEMORY, useful = gl_host_cores() + 2;
        pool.size = GL_MAX(GL_MIN(GL_MIN(fit, useful), MOST_DECODERS), LEAST_DECODERS);
        atexit(stop_idle);
    }
    decoder *found = NULL;
    for (decoder *d = pool.decoders; d < pool.decoders + pool.size; d++)
        if (!d->is_taken && (!found || (d->pid && !found->pid)))
            found = d;
    if (found)
        found->is_taken = true;
    else
        gl_wait_briefly(&pool.released, &pool.lock);
    pthread_mutex_unlock(&pool.lock);
    return found;
}

static void release(decoder *d) {
    pthread_mutex_lock(&pool.lock);
    d->is_taken = false;
    pthread_cond_signal(&pool.released);
    pthread_mutex_unlock(&pool.lock);
}

/* Serves the decoder until it is done. It reads what clients send, so nothing it says is trusted.
 */
static gl_status serve_decoder(const job *j, gl_text file, double most_seconds, float *samples,
                               gl_decoder_result *result, gl_error *err) {
    gl_decoder_request request = {file.size, most_seconds};
    GL_TRY(transfer(j, POLLOUT, &request, sizeof request, err));
    for (uint64_t room = (uint64_t)(most_seconds * GL_SAMPLE_RATE + 0.5);;) {
        gl_decoder_message message;
        GL_TRY(transfer(j, POLLIN, &message, sizeof message, err));
        size_t count = 0;
        if (message.kind == GL_DECODER_DONE)
            return transfer(j, POLLIN, result, sizeof *result, err);
        if (message.kind == GL_DECODER_WANTS_BYTES && message.offset <= file.size &&
            message.count <= file.size - message.offset) {
            GL_TRY(transfer(j, POLLOUT, file.bytes + message.offset, message.count, err));
        } else if (message.kind == GL_DECODER_HAS_SAMPLES && message.count <= GL_DECODER_SAMPLES) {
            GL_TRY(transfer(j, POLLIN, samples, message.count * sizeof *samples, err));
            count = GL_MIN(message.count, room); /* resampling may round up past the limit */
            room -= count;
        } else {
            return gl_fail(err, GL_INTERNAL, PROGRAM " is not that of this build");
        }
        GL_TRY(j->sink(j->context, samples, count, err));
    }
}

/* Keeps only printable ASCII, because FFmpeg's messages may quote any bytes of the file. */
static gl_status report_fault(gl_error *fault, gl_error *err) {
    fault->message[sizeof fault->message - 1] = '\0';
    for (char *c = fault->message; *c; c++)
        *c = *c >= ' ' && *c <= '~' ? *c : '?';
    return gl_fail(err, GL_INVALID_ARGUMENT, "%s", fault->message);
}

gl_status gl_audio_decode(gl_text file, double most_seconds, gl_sample_sink *sink, void *context,
                          gl_audio_times *times, gl_error *err) {
    job j = {sink, context, NULL};
    do
        GL_TRY(sink(context, NULL, 0, err));
    while (!(j.decoder = try_to_take()));
    float *samples = gl_alloc(GL_DECODER_SAMPLES, sizeof *samples);
    gl_decoder_result result = {0};
    gl_status status = start(&j, err);
    if (status == GL_OK)
        status = serve_decoder(&j, file, most_seconds, samples, &result, err);
    if (status != GL_OK)
        stop(j.decoder);
    release(j.decoder);
    free(samples);
    *times = result.times;
    GL_TRY(status);
    return result.error.status == GL_OK ? GL_OK : report_fault(&result.error, err);
}

static gl_status ignore(void *context, const float *samples, size_t count, gl_error *err) {
    (void)context, (void)samples, (void)count, (void)err;
    return GL_OK;
}

gl_status gl_audio_check(gl_error *err) {
    return gl_audio_decode((gl_text){"", 0}, 0, ignore, NULL, &(gl_audio_times){0}, err);
}
