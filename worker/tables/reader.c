#include "worker/tables/reader.h"

gl_status gl_table_reader_init(gl_table_reader *reader, const gl_worker_context *ctx,
                               const gl_table_shard *shard, gl_error *err) {
    *reader = (gl_table_reader){.ctx = ctx,
                                .shard = shard,
                                .lookup = gl_lookup_create(ctx),
                                .receives = gl_exchange_create(ctx->job, GL_TRAFFIC_TABLE_ROWS)};
    size_t bytes = (size_t)ctx->plan.rows * ctx->tables.count * shard->row_bytes;
    return ctx->device->allocate_pinned(ctx->device, bytes, (void **)&reader->received, err);
}

void gl_table_reader_free(gl_table_reader *reader) {
    gl_exchange_destroy(reader->receives);
    gl_lookup_free(&reader->lookup);
}

/* Returns where a distinct row is received. They keep their order, but those that are on this
 * device already take no room. */
static uint32_t received_index(const gl_table_reader *reader, uint32_t distinct) {
    const uint32_t *own = reader->lookup.starts + reader->ctx->rank;
    return reader->shard->resident && distinct >= own[1] ? distinct - (own[1] - own[0]) : distinct;
}

static int32_t device_row(const gl_table_reader *reader, size_t use) {
    const gl_table_shard *shard = reader->shard;
    uint64_t row = reader->lookup.rows[use];
    return (int32_t)(shard->resident && gl_table_shard_owns(shard, row)
                         ? row - shard->first_row
                         : shard->resident + received_index(reader, reader->lookup.which[use]));
}

void gl_table_reader_locate(gl_table_reader *reader, const gl_lane_message *lane, uint32_t tokens,
                            int32_t *index) {
    const gl_model_info *info = &reader->ctx->model->info;
    gl_table_range all = reader->ctx->tables;
    gl_lookup_find(&reader->lookup, lane, all, false);
    for (uint32_t done = 0; done < all.count;) {
        uint32_t layer = info->table_layers[all.first + done];
        uint32_t count = gl_tables_of_layers(info, layer, layer + 1).count;
        for (size_t token = 0; token < tokens; token++)
            for (size_t i = 0, use = token * all.count + done; i < count; i++, use++)
                *index++ = use < reader->lookup.count ? device_row(reader, use) : -1;
        done += count;
    }
}

gl_status gl_table_reader_fetch(gl_table_reader *reader, const gl_step_message *step,
                                gl_error *err) {
    const gl_worker_context *ctx = reader->ctx;
    const gl_table_shard *shard = reader->shard;
    const uint32_t *starts = reader->lookup.starts;
    uint32_t workers = (uint32_t)ctx->setup->n_shares;
    for (uint32_t i = 1; i <= workers; i++) {
        uint32_t owner = (ctx->rank + i) % workers; /* its own last, while others' arrive */
        char *to = reader->received + received_index(reader, starts[owner]) * shard->row_bytes;
        uint32_t count = starts[owner + 1] - starts[owner];
        if (owner != ctx->rank)
            GL_TRY(gl_exchange_add(reader->receives,
                                   (gl_transfer){owner, false, to, count * shard->row_bytes}, err));
        else if (!shard->resident)
            GL_TRY(gl_table_shard_read(shard, reader->lookup.distinct + starts[owner], count, to,
                                       err));
    }
    if (gl_exchange_wait(reader->receives, GL_PEER_TIMEOUT_SECONDS, err) != GL_OK)
        return gl_fail_within(err, "table rows");
    size_t bytes = received_index(reader, starts[workers]) * shard->row_bytes;
    if (bytes > 0)
        ctx->device->upload(ctx->device, GL_STREAM_MAIN,
                            shard->device_rows + shard->resident * shard->row_bytes,
                            reader->received, bytes);
    if (shard->disk && workers == 1) /* with more workers, the table server does this sooner */
        gl_lookup_read_ahead(&reader->lookup, step, shard->disk);
    return GL_OK;
}
