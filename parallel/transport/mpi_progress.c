#include "parallel/transport/mpi_progress.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/memory.h"

struct gl_courier {
    gl_exchange *exchange;
    pthread_t thread;
    bool started;

    pthread_mutex_t lock; /* for the rest, and the exchange while it is carried */
    pthread_cond_t changed;
    bool carrying, ending;
    double since;
    gl_error failure;
};

gl_courier *gl_courier_create(gl_exchange *exchange) {
    gl_courier *courier = gl_alloc(1, sizeof *courier);
    *courier = (gl_courier){.exchange = exchange,
                            .lock = PTHREAD_MUTEX_INITIALIZER,
                            .changed = PTHREAD_COND_INITIALIZER};
    return courier;
}

static void *keep_testing(void *context) {
    gl_courier *courier = context;
    pthread_mutex_lock(&courier->lock);
    while (!courier->ending) {
        bool done = false;
        if (!courier->carrying) {
            pthread_cond_wait(&courier->changed, &courier->lock);
        } else if (gl_exchange_test(courier->exchange, &done, &courier->failure) != GL_OK || done) {
            courier->carrying = false;
        } else {
            double pause = gl_poll_pause(gl_seconds() - courier->since);
            pthread_mutex_unlock(&courier->lock);
            gl_sleep(pause);
            pthread_mutex_lock(&courier->lock);
        }
    }
    pthread_mutex_unlock(&courier->lock);
    return NULL;
}

gl_status gl_courier_carry(gl_courier *courier, gl_error *err) {
    bool done;
    GL_TRY(gl_exchange_test(courier->exchange, &done, err));
    if (done)
        return GL_OK;
    int code = courier->started ? 0 : pthread_create(&courier->thread, NULL, keep_testing, courier);
    if (code != 0)
        return gl_fail(err, GL_RESOURCE_EXHAUSTED, "cannot start a thread: %s", strerror(code));
    courier->started = true;
    pthread_mutex_lock(&courier->lock);
    courier->carrying = true;
    courier->since = gl_seconds();
    pthread_mutex_unlock(&courier->lock);
    pthread_cond_signal(&courier->changed);
    return GL_OK;
}

gl_status gl_courier_recall(gl_courier *courier, gl_error *err) {
    pthread_mutex_lock(&courier->lock);
    courier->carrying = false;
    pthread_mutex_unlock(&courier->lock);
    if (courier->failure.status != GL_OK)
        *err = courier->failure;
    return courier->failure.status;
}

void gl_courier_destroy(gl_courier *courier) {
    pthread_mutex_lock(&courier->lock);
    courier->ending = true;
    pthread_cond_signal(&courier->changed);
    pthread_mutex_unlock(&courier->lock);
    if (courier->started)
        pthread_join(courier->thread, NULL);
    pthread_cond_destroy(&courier->changed);
    pthread_mutex_destroy(&courier->lock);
    free(courier);
}
