/* reader.h: brings a step's table rows to the device of a worker whose layers read them. */
#ifndef GL_WORKER_TABLES_READER_H
#define GL_WORKER_TABLES_READER_H
#include "parallel/transport/mpi_exchange.h"
#include "worker/tables/lookup.h"
#include "worker/tables/shard.h"

typedef struct {
    const gl_worker_context *ctx;
    const gl_table_shard *shard;
    gl_lookup lookup;
    gl_pool *pool;
    gl_exchange *receives;
    char *received; /* pinned */
} gl_table_reader;

/* Free it even after a failure. */
gl_status gl_table_reader_init(gl_table_reader *reader, const gl_worker_context *ctx,
                               const gl_table_shard *shard, gl_error *err);
void gl_table_reader_free(gl_table_reader *reader);

/* Writes the index of gl_step_tables: where in the shard's device rows each row will be. `tokens`
 * counts padding too. */
void gl_table_reader_locate(gl_table_reader *reader, const gl_lane_message *lane, uint32_t tokens,
                            int32_t *index);
/* Receives or reads the rows that were located, and queues their upload on `stream`. */
gl_status gl_table_reader_fetch(gl_table_reader *reader, const gl_step_message *step,
                                gl_stream stream, gl_error *err);

#endif
