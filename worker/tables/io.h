/* io.h: many small file reads at once, through io_uring or, where that is forbidden, threads.
 * Threads: one caller at a time. */
#ifndef GL_WORKER_TABLES_IO_H
#define GL_WORKER_TABLES_IO_H
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/status.h"

/* No file needs a larger alignment, with or without O_DIRECT. */
enum { GL_IO_ALIGNMENT = 4096, GL_IO_MOST_DEPTH = 128 };

typedef struct {
    int descriptor;
    uint32_t bytes;
    uint32_t needed; /* of those; the file may end before the rest */
    uint64_t offset;
} gl_io_read;

typedef struct {
    const gl_io_read *reads;
    size_t count;
    /* Gets each read's bytes, in any order, on the calling thread. */
    void (*take)(void *context, size_t read, const char *bytes);
    void *context;
    const atomic_uint *yield; /* no read starts while this is not 0; may be NULL */

    size_t started; /* fewer than `count` if it yielded */
    size_t failed;  /* the read that a failure is about */
} gl_io_job;

typedef struct gl_table_io gl_table_io;

/* `most_bytes` is of one read. Setting GRAMLINE_DISK_IO to "threads" keeps io_uring out. Destroy
 * *out even after a failure. */
gl_status gl_table_io_create(size_t most_bytes, gl_table_io **out, gl_error *err);
/* Returns "io_uring" or "threads". */
const char *gl_table_io_method(const gl_table_io *io);
/* Returns once no read is in flight. A read that is short or fails is never taken. */
gl_status gl_table_io_run(gl_table_io *io, gl_io_job *job, gl_error *err);
/* Accepts NULL. */
void gl_table_io_destroy(gl_table_io *io);

#endif
