/* watchdog.h: a deadline for a library call that takes none and cannot be interrupted. */
#ifndef GL_BASE_HOST_WATCHDOG_H
#define GL_BASE_HOST_WATCHDOG_H
#include <stdint.h>

typedef struct gl_watchdog gl_watchdog;

/* Unless it is stopped within `seconds`, it logs that `what` is stuck and ends the process with
 * status 1. Time in which the process is suspended does not count. `what` must outlive it. */
gl_watchdog *gl_watchdog_start(uint64_t seconds, const char *what);
void gl_watchdog_stop(gl_watchdog *watchdog);

#endif
