/* clock.h: monotonic time. */
#ifndef GL_BASE_CLOCK_H
#define GL_BASE_CLOCK_H
#include <time.h>

static inline double gl_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

/* What to add to another process's times, given that its clock read `theirs` just after `asked` and
 * before `answered`. Processes of one host share a clock. */
static inline double gl_clock_offset(double theirs, double asked, double answered) {
    return theirs >= asked && theirs <= answered ? 0 : asked - theirs;
}

/* Converts a span of time, or a time in gl_seconds for a wait that takes CLOCK_MONOTONIC. */
static inline struct timespec gl_timespec(double seconds) {
    time_t whole = (time_t)seconds;
    struct timespec converted = {whole, (long)((seconds - (double)whole) * 1e9)};
    return converted;
}

static inline void gl_sleep(double seconds) {
    struct timespec span = gl_timespec(seconds);
    nanosleep(&span, NULL);
}

#endif
