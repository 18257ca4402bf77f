/* disk.h: a range of table rows, read in place from the checkpoint when they are wanted.
 * Its memory is its cache and GL_TABLE_READ_BYTES, whatever the size of the table.
 * Threads: any may call in. One of its own reads ahead, and gives way to those who wait. */
#ifndef GL_WORKER_TABLES_DISK_H
#define GL_WORKER_TABLES_DISK_H
#include "model/tables.h"

typedef struct gl_table_disk gl_table_disk;

typedef struct {
    uint64_t first_row, end_row;
    gl_dtype dtype; /* of the rows that it gives: gl_model_table_dtype */
    uint64_t cache_bytes;
} gl_table_disk_options;

typedef struct {
    const char *method;    /* "io_uring" or "threads" */
    bool direct;           /* every file is read past the page cache */
    uint64_t hits, misses; /* of the rows asked for */
    uint64_t rows_ahead;   /* that were read before they were asked for */
    uint64_t reads, bytes; /* from the files */
} gl_table_disk_counts;

/* The model has a checkpoint, and outlives it. Close *out even after a failure. */
gl_status gl_table_disk_open(const gl_model *model, gl_table_disk_options options,
                             gl_table_disk **out, gl_error *err);
/* `rows` may repeat and come in any order. A failure names the tensor and its file. */
gl_status gl_table_disk_read(gl_table_disk *disk, const uint64_t *rows, size_t count, char *out,
                             gl_error *err);
/* Says that these will be asked for soon, and returns at once. It is a hint: what does not fit its
 * queue is dropped, and a failure is left for gl_table_disk_read to find. */
void gl_table_disk_expect(gl_table_disk *disk, const uint64_t *rows, size_t count);
/* Returns the counts as of the last batch of reads that ended, so it waits for no read. */
gl_table_disk_counts gl_table_disk_count(gl_table_disk *disk);
/* Accepts NULL. */
void gl_table_disk_close(gl_table_disk *disk);

#endif
