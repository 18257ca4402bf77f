#include "base/host/watchdog.h"

#include <inttypes.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdbool.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"

struct gl_watchdog {
    uint64_t seconds;
    const char *what;
    sem_t stopped;
    pthread_t thread;
    bool running;
};

/* It counts waits of one second, so that a suspension of any length counts as one. */
static void *watch(void *context) {
    gl_watchdog *watchdog = context;
    for (uint64_t waited = 0; waited < watchdog->seconds; waited++) {
        struct timespec until = gl_timespec(gl_seconds() + 1);
        if (sem_clockwait(&watchdog->stopped, CLOCK_MONOTONIC, &until) == 0)
            return NULL;
    }
    gl_log("%s has been stuck for %" PRIu64 " s; exiting", watchdog->what, watchdog->seconds);
    _exit(EXIT_FAILURE);
}

gl_watchdog *gl_watchdog_start(uint64_t seconds, const char *what) {
    gl_watchdog *watchdog = gl_alloc(1, sizeof *watchdog);
    *watchdog = (gl_watchdog){.seconds = seconds, .what = what};
    sem_init(&watchdog->stopped, 0, 0);
    watchdog->running = pthread_create(&watchdog->thread, NULL, watch, watchdog) == 0;
    return watchdog;
}

void gl_watchdog_stop(gl_watchdog *watchdog) {
    sem_post(&watchdog->stopped);
    if (watchdog->running)
        pthread_join(watchdog->thread, NULL);
    sem_destroy(&watchdog->stopped);
    free(watchdog);
}
