#include "worker/tables/reader.h"

#include "base/memory.h"

enum { PIECE_BYTES = 4 << 20 };

gl_status gl_table_reader_init(gl_table_reader *reader, const gl_worker_context *ctx,
                               const gl_table_shard *shard, gl_error *err) {
    *reader = (gl_table_reader){.ctx = ctx,
                                .shard = shard,
                                .lookup = gl_lookup_create(ctx),
                                .receives = gl_exchange_create(ctx->job, GL_TRAFFIC_TABLE_ROWS)};
    GL_TRY(gl_table_shard_create_pool(shard, ctx, &reader->pool, err));
    size_t bytes = (size_t)ctx->plan.rows * ctx->tables.count * shard->row_bytes;
    return ctx->device->allocate_pinned(ctx->device, bytes, (void **)&reader->received, err);
}

void gl_table_reader_free(gl_table_reader *reader) {
    gl_exchange_destroy(reader->receives);
    gl_pool_destroy(reader->pool);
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

static char *received_at(const gl_table_reader *reader, uint32_t distinct) {
    return reader->received + received_index(reader, distinct) * reader->shard->row_bytes;
}

/* Uploads the distinct rows [first, end). */
static void upload_rows(const gl_table_reader *reader, gl_stream stream, uint32_t first,
                        uint32_t end) {
    const gl_table_shard *shard = reader->shard;
    gl_device *device = reader->ctx->device;
    char *room = shard->device_rows + shard->resident * shard->row_bytes;
    const char *from = received_at(reader, first);
    if (first < end)
        device->upload(device, stream, room + (from - reader->received), from,
                       (end - first) * shard->row_bytes);
}

/* Each piece travels while the next is gathered. A disk gets all the rows at once, since it is
 * fastest with many reads in flight. */
static gl_status read_own_rows(const gl_table_reader *reader, gl_stream stream, gl_error *err) {
    const gl_table_shard *shard = reader->shard;
    const uint32_t *own = reader->lookup.starts + reader->ctx->rank;
    uint32_t most = shard->disk ? own[1] : (uint32_t)GL_CEIL_DIV(PIECE_BYTES, shard->row_bytes);
    for (uint32_t first = own[0], count = 0; first < own[1]; first += count) {
        count = GL_MIN(own[1] - first, most);
        GL_TRY(gl_table_shard_read(shard, reader->pool, reader->lookup.distinct + first, count,
                                   received_at(reader, first), err));
        upload_rows(reader, stream, first, first + count);
    }
    return GL_OK;
}

gl_status gl_table_reader_fetch(gl_table_reader *reader, const gl_step_message *step,
                                gl_stream stream, gl_error *err) {
    const gl_worker_context *ctx = reader->ctx;
    const gl_table_shard *shard = reader->shard;
    const uint32_t *starts = reader->lookup.starts;
    uint32_t workers = (uint32_t)ctx->setup->n_shares;
    for (uint32_t i = 1; i < workers; i++) {
        uint32_t owner = (ctx->rank + i) % workers;
        size_t bytes = (starts[owner + 1] - starts[owner]) * shard->row_bytes;
        GL_TRY(gl_exchange_add(
            reader->receives,
            (gl_transfer){owner, false, received_at(reader, starts[owner]), bytes}, err));
    }
    if (!shard->resident) /* while the others' rows arrive */
        GL_TRY(read_own_rows(reader, stream, err));
    if (gl_exchange_wait(reader->receives, GL_PEER_TIMEOUT_SECONDS, err) != GL_OK)
        return gl_fail_within(err, "table rows");
    upload_rows(reader, stream, 0, starts[ctx->rank]);
    upload_rows(reader, stream, starts[ctx->rank + 1], starts[workers]);
    if (shard->disk && workers == 1) /* with more workers, the table server does this sooner */
        gl_lookup_read_ahead(&reader->lookup, step, shard->disk);
    return GL_OK;
}
