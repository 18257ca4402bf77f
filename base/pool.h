/* pool.h: threads that share out the tasks of one loop. */
#ifndef GL_BASE_POOL_H
#define GL_BASE_POOL_H
#include <stddef.h>
#include <stdint.h>

#include "base/status.h"

/* Threads: one thread at a time calls gl_pool_run, and works as thread 0.
 * The others spin briefly between loops and then sleep, so an idle pool costs nothing. */
typedef struct gl_pool gl_pool;

/* `thread` is below the pool's count, and no two running tasks have the same one. */
typedef void gl_task_fn(void *context, size_t task, uint32_t thread);

/* `threads` counts the caller; 0 means 1. On failure *out is NULL. */
gl_status gl_pool_create(uint32_t threads, gl_pool **out, gl_error *err);
uint32_t gl_pool_threads(const gl_pool *pool);
/* Returns when tasks 0 to tasks - 1 have run. They start in order, on whichever thread is free,
 * so a thread that the system has not scheduled holds nobody up. A task must not call this. */
void gl_pool_run(gl_pool *pool, size_t tasks, gl_task_fn *run, void *context);
/* Accepts NULL. */
void gl_pool_destroy(gl_pool *pool);

#endif
