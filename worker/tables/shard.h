/* shard.h: the table rows that one worker owns, on its device, in host memory or on disk. */
#ifndef GL_WORKER_TABLES_SHARD_H
#define GL_WORKER_TABLES_SHARD_H
#include <semaphore.h>

#include "base/pool.h"
#include "worker/context.h"
#include "worker/tables/disk.h"

/* Once a shard is loaded, only the room for a step's received rows changes. */
typedef struct {
    uint64_t first_row, end_row;
    gl_dtype dtype;
    size_t row_bytes;
    char *host_rows; /* NULL unless they are in host memory */
    size_t host_bytes;
    gl_table_disk *disk; /* NULL unless they are on disk */
    /* This has the `resident` rows that are kept on the device. If the stage reads tables, room for
     * one step's other rows follows them, so that one gather reads both. */
    char *device_rows;
    uint64_t resident;
    bool others_read; /* some other worker's layers read tables */
    /* The table server posts this once for each step. It is NULL unless the server reads rows from
     * the device. */
    sem_t *gathered;
} gl_table_shard;

/* A failure is left in the loader. Free the shard either way. */
void gl_table_shard_load(gl_table_shard *shard, const gl_worker_context *ctx, gl_loader *loader);
void gl_table_shard_free(gl_table_shard *shard);

static inline bool gl_table_shard_owns(const gl_table_shard *shard, uint64_t row) {
    return row >= shard->first_row && row < shard->end_row;
}

/* Makes the threads that help one caller of gl_table_shard_read, or gives NULL if none would. */
gl_status gl_table_shard_create_pool(const gl_table_shard *shard, const gl_worker_context *ctx,
                                     gl_pool **out, gl_error *err);
/* Reads rows that are not on the device. Any thread may call it, with a pool of its own or NULL. */
gl_status gl_table_shard_read(const gl_table_shard *shard, gl_pool *pool, const uint64_t *rows,
                              size_t count, char *out, gl_error *err);

/* Waits until the table server has taken the next step's rows off the device. Call it once a step,
 * before the step's first transfer.
 *
 * Many CUDA calls wait for the GPU's running kernels, and block the other threads' calls meanwhile:
 * a kernel's first launch, cuBLAS with a new shape, an allocation, building a graph. A transfer is
 * such a kernel, and its peer may be waiting for those very rows. */
gl_status gl_table_shard_await_gather(const gl_table_shard *shard, gl_error *err);

#endif
