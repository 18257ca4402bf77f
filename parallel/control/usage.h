/* usage.h: a worker's totals since it started, which each of its heartbeats carries.
 * Threads: one writes, and any may read. */
#ifndef GL_PARALLEL_CONTROL_USAGE_H
#define GL_PARALLEL_CONTROL_USAGE_H
#include <stdatomic.h>

typedef enum {
    GL_USED_STEPS,
    /* These five are seconds, divided as in StepTime. */
    GL_USED_COMPUTE,
    GL_USED_RECEIVE,
    GL_USED_TABLE,
    GL_USED_EXCHANGE,
    GL_USED_SEND,
    GL_USED_TABLE_ROWS, /* by its layers */
    /* These count the table rows that it owns on disk. */
    GL_USED_DISK_HITS,
    GL_USED_DISK_MISSES,
    GL_USED_DISK_READS,
    GL_USED_DISK_BYTES,
    GL_USAGE_KINDS
} gl_usage_kind;

typedef struct {
    _Atomic double totals[GL_USAGE_KINDS];
} gl_usage;

#endif
