#include "parallel/transport/mpi_progress.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/memory.h"

struct gl_mpi_progress {
    gl_exchange *exchange;
    pthread_t thread;
    bool started;

    pthread_mutex_t lock; /* guards the rest, and the exchange while `active` */
    pthread_cond_t changed;
    bool active, ending;
    double since;
    gl_error failure;
};

gl_mpi_progress *gl_mpi_progress_create(gl_exchange *exchange) {
    gl_mpi_progress *progress = gl_alloc(1, sizeof *progress);
    *progress = (gl_mpi_progress){.exchange = exchange,
                                  .lock = PTHREAD_MUTEX_INITIALIZER,
                                  .changed = PTHREAD_COND_INITIALIZER};
    return progress;
}

static void *run_progress(void *context) {
    gl_mpi_progress *progress = context;
    pthread_mutex_lock(&progress->lock);
    while (!progress->ending) {
        bool done = false;
        if (!progress->active) {
            pthread_cond_wait(&progress->changed, &progress->lock);
        } else if (gl_exchange_test(progress->exchange, &done, &progress->failure) != GL_OK ||
                   done) {
            progress->active = false;
        } else {
            double pause = gl_poll_pause(gl_seconds() - progress->since);
            pthread_mutex_unlock(&progress->lock);
            gl_sleep(pause);
            pthread_mutex_lock(&progress->lock);
        }
    }
    pthread_mutex_unlock(&progress->lock);
    return NULL;
}

gl_status gl_mpi_progress_start(gl_mpi_progress *progress, gl_error *err) {
    bool done;
    GL_TRY(gl_exchange_test(progress->exchange, &done, err));
    if (done)
        return GL_OK;
    int code =
        progress->started ? 0 : pthread_create(&progress->thread, NULL, run_progress, progress);
    if (code != 0)
        return gl_fail(err, GL_RESOURCE_EXHAUSTED, "cannot start a thread: %s", strerror(code));
    progress->started = true;
    pthread_mutex_lock(&progress->lock);
    progress->active = true;
    progress->since = gl_seconds();
    pthread_mutex_unlock(&progress->lock);
    pthread_cond_signal(&progress->changed);
    return GL_OK;
}

gl_status gl_mpi_progress_stop(gl_mpi_progress *progress, gl_error *err) {
    pthread_mutex_lock(&progress->lock);
    progress->active = false;
    pthread_mutex_unlock(&progress->lock);
    if (progress->failure.status != GL_OK)
        *err = progress->failure;
    return progress->failure.status;
}

void gl_mpi_progress_destroy(gl_mpi_progress *progress) {
    pthread_mutex_lock(&progress->lock);
    progress->ending = true;
    pthread_cond_signal(&progress->changed);
    pthread_mutex_unlock(&progress->lock);
    if (progress->started)
        pthread_join(progress->thread, NULL);
    pthread_cond_destroy(&progress->changed);
    pthread_mutex_destroy(&progress->lock);
    free(progress);
}
