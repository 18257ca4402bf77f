#include "worker/tables/server.h"

#include <math.h>
#include <pthread.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "parallel/transport/mpi_progress.h"
#include "worker/tables/lookup.h"

/* One step's rows, while they are being sent. A progress thread moves them, because the server's
 * thread may block on the GPU for the next step while a peer that the GPU waits for still needs
 * them. */
typedef struct {
    char *rows;
    size_t capacity;
    gl_exchange *send;
    gl_mpi_progress *progress;
} send_buffer;

struct gl_table_server {
    const gl_worker_context *ctx;
    const gl_table_shard *shard;
    gl_inbox *inbox;
    gl_control *control;
    pthread_t thread;
    bool running;
    gl_lookup lookup;
    gl_pool *pool;
    /* The rows of the step being served; a lane's workers in one stage read the same, and those for
     * ranks from g * tp_size end at ends[g]. */
    uint64_t *wanted;
    size_t wanted_capacity, *ends;
    /* There are as many buffers as were ever in use at once, which the steps in flight bound. */
    send_buffer *buffers;
    size_t buffer_count;
    /* Rows on the device are fetched through these, `gather_rows` at a time. */
    uint32_t gather_rows;
    int32_t *pinned_index, *device_index;
    void *gathered, *pinned_rows;
};

static gl_status gather_rows(gl_table_server *server, const uint64_t *rows, uint32_t count,
                             char *out, gl_error *err) {
    gl_device *device = server->ctx->device;
    const gl_table_shard *shard = server->shard;
    for (uint32_t i = 0; i < count; i++)
        server->pinned_index[i] = (int32_t)(rows[i] - shard->first_row);
    device->upload(device, GL_STREAM_TABLE, server->device_index, server->pinned_index,
                   count * sizeof(int32_t));
    device->gather(device, GL_STREAM_TABLE,
                   &(gl_gather_op){.out = server->gathered,
                                   .table = shard->device_rows,
                                   .index = server->device_index,
                                   .out_dtype = shard->dtype,
                                   .table_dtype = shard->dtype,
                                   .rows = count,
                                   .width = server->ctx->model->info.table_width,
                                   .scale = 1});
    size_t bytes = count * shard->row_bytes;
    device->download(device, GL_STREAM_TABLE, server->pinned_rows, server->gathered, bytes);
    GL_TRY(device->finish(device, GL_STREAM_TABLE, err));
    memcpy(out, server->pinned_rows, bytes);
    return GL_OK;
}

static gl_status read_rows(gl_table_server *server, const uint64_t *rows, size_t count, char *out,
                           gl_error *err) {
    const gl_table_shard *shard = server->shard;
    if (!shard->resident)
        return gl_table_shard_read(shard, server->pool, rows, count, out, err);
    for (size_t done = 0; done < count; done += server->gather_rows)
        GL_TRY(gather_rows(server, rows + done, GL_MIN(count - done, server->gather_rows),
                           out + done * shard->row_bytes, err));
    return GL_OK;
}

static gl_status is_delivered(send_buffer *item, bool *delivered, gl_error *err) {
    GL_TRY(gl_mpi_progress_stop(item->progress, err));
    GL_TRY(gl_exchange_test(item->send, delivered, err));
    return *delivered ? GL_OK : gl_mpi_progress_start(item->progress, err);
}

/* Gives a buffer whose rows have been delivered, or else a new one. */
static gl_status take_buffer(gl_table_server *server, size_t bytes, send_buffer **out,
                             gl_error *err) {
    size_t i = 0;
    for (bool delivered = false; i < server->buffer_count; i++) {
        GL_TRY(is_delivered(&server->buffers[i], &delivered, err));
        if (delivered)
            break;
    }
    if (i == server->buffer_count) {
        server->buffers = gl_resize(server->buffers, ++server->buffer_count, sizeof(send_buffer));
        gl_exchange *send = gl_exchange_create(server->ctx->job, GL_TRAFFIC_TABLE_ROWS);
        server->buffers[i] = (send_buffer){.send = send, .progress = gl_mpi_progress_create(send)};
    }
    send_buffer *taken = *out = &server->buffers[i];
    if (bytes > taken->capacity)
        taken->rows = gl_resize(taken->rows, taken->capacity = bytes, 1);
    return GL_OK;
}

static gl_table_range tables_of(const gl_worker_context *ctx, uint32_t rank) {
    const Gramline__Control__Share *share = ctx->setup->shares[rank];
    return gl_tables_of_layers(&ctx->model->info, share->first_layer, share->end_layer);
}

/* Returns how many of this worker's rows `reader` needs. They are the first in the lookup's
 * `distinct`. */
static size_t find_rows(gl_table_server *server, const gl_step_message *step, uint32_t reader) {
    const gl_worker_context *ctx = server->ctx;
    gl_table_range tables = tables_of(ctx, reader);
    if (tables.count == 0)
        return 0;
    gl_lookup_find(&server->lookup, step->lanes[gl_grid_place_of(ctx->grid, reader).lane], tables,
                   true);
    return server->lookup.starts[ctx->rank + 1];
}

static size_t list_wanted_rows(gl_table_server *server, const gl_step_message *step) {
    size_t total = 0;
    uint32_t tp_size = server->ctx->grid.tp_size;
    for (uint32_t reader = 0; reader < server->ctx->setup->n_shares; reader += tp_size) {
        bool only_self = tp_size == 1 && reader == server->ctx->rank;
        size_t count = only_self ? 0 : find_rows(server, step, reader);
        if (total + count > server->wanted_capacity) {
            server->wanted_capacity = 2 * (total + count);
            server->wanted = gl_resize(server->wanted, server->wanted_capacity, sizeof(uint64_t));
        }
        if (count > 0)
            memcpy(server->wanted + total, server->lookup.distinct, count * sizeof(uint64_t));
        server->ends[reader / tp_size] = total += count;
    }
    return total;
}

/* All readers' rows are read at once, so that the disk or the device is waited for once. */
static gl_status send_rows(gl_table_server *server, size_t count, gl_error *err) {
    size_t row_bytes = server->shard->row_bytes, first = 0;
    send_buffer *next = NULL;
    GL_TRY(take_buffer(server, count * row_bytes, &next, err));
    GL_TRY(read_rows(server, server->wanted, count, next->rows, err));
    uint32_t tp_size = server->ctx->grid.tp_size;
    for (uint32_t group = 0; first < count; first = server->ends[group++])
        for (uint32_t reader = group * tp_size; reader < (group + 1) * tp_size; reader++)
            if (reader != server->ctx->rank)
                GL_TRY(gl_exchange_add(next->send,
                                       (gl_transfer){reader, true, next->rows + first * row_bytes,
                                                     (server->ends[group] - first) * row_bytes},
                                       err));
    return gl_mpi_progress_start(next->progress, err);
}

static gl_status serve_step(gl_table_server *server, const gl_step_message *step, gl_error *err) {
    GL_TRY(gl_context_check_step(server->ctx, step, err));
    size_t count = list_wanted_rows(server, step);
    if (count > 0)
        GL_TRY(send_rows(server, count, err));
    if (server->shard->gathered)
        sem_post(server->shard->gathered);
    gl_table_disk *disk = server->shard->disk;
    if (disk) { /* this worker's own stage may come to the step much later */
        gl_table_disk_expect(disk, server->lookup.distinct,
                             find_rows(server, step, server->ctx->rank));
        gl_lookup_read_ahead(&server->lookup, step, disk);
    }
    return GL_OK;
}

/* After Stop, waits until the readers have taken the last rows. */
static gl_status await_delivery(gl_table_server *server, gl_error *err) {
    double start = gl_seconds();
    for (size_t i = 0; i < server->buffer_count;) {
        bool delivered = false;
        GL_TRY(is_delivered(&server->buffers[i], &delivered, err));
        double waited = gl_seconds() - start;
        if (delivered)
            i++;
        else if (gl_inbox_is_shut(server->inbox))
            return gl_fail(err, GL_CANCELLED, "the worker is ending");
        else if (waited > GL_PEER_TIMEOUT_SECONDS)
            return gl_fail(err, GL_DEADLINE_EXCEEDED, "the last were not taken in %g s",
                           GL_PEER_TIMEOUT_SECONDS);
        else
            gl_sleep(gl_poll_pause(waited));
    }
    return GL_OK;
}

/* The table server's loop. It reads each step from the inbox as it arrives, which may be several
 * steps before this worker's own stage gets to it. It hashes the step's tokens just as each reader
 * will, so it knows which of its rows they need without being asked. It reads those rows, starts
 * sending them, and lets its own stage begin that step's transfers. Last, since no reader is
 * waiting for it, it tells the disk which rows come next. It never waits for a send before taking
 * the next step, because a reader in a late stage takes its rows long after the first stage needs
 * more. */
static gl_status serve(gl_table_server *server, gl_error *err) {
    const gl_to_worker *message = NULL;
    do {
        GL_TRY(gl_inbox_next(server->inbox, GL_READER_TABLE, INFINITY, &message, err));
        if (message->kind_case == GL_FOR_WORKER(STEP))
            GL_TRY(serve_step(server, message->step, err));
    } while (message->kind_case != GL_FOR_WORKER(STOP));
    return await_delivery(server, err);
}

static void *run_server(void *opaque) {
    gl_table_server *server = opaque;
    gl_error err;
    if (serve(server, &err) != GL_OK && err.status != GL_CANCELLED) {
        gl_fail_within(&err, "serving table rows");
        gl_control_send_failure(server->control, &err);
    }
    return NULL;
}

static gl_status allocate_buffers(gl_table_server *server, gl_error *err) {
    const gl_worker_context *ctx = server->ctx;
    gl_device *device = ctx->device;
    server->gather_rows = GL_MIN(ctx->plan.rows * ctx->model->info.tables, GL_TABLE_GATHER_ROWS);
    size_t index_bytes = server->gather_rows * sizeof(int32_t);
    size_t bytes = server->gather_rows * server->shard->row_bytes;
    GL_TRY(device->allocate_pinned(device, index_bytes, (void **)&server->pinned_index, err));
    GL_TRY(device->allocate(device, index_bytes, (void **)&server->device_index, err));
    GL_TRY(device->allocate_pinned(device, bytes, &server->pinned_rows, err));
    return device->allocate(device, bytes, &server->gathered, err);
}

static bool has_work(const gl_worker_context *ctx, const gl_table_shard *shard) {
    return shard->first_row < shard->end_row &&
           (shard->others_read || (shard->disk && ctx->setup->n_shares > 1));
}

gl_status gl_table_server_start(const gl_worker_context *ctx, const gl_table_shard *shard,
                                gl_inbox *inbox, gl_control *control, gl_table_server **out,
                                gl_error *err) {
    *out = NULL;
    if (!has_work(ctx, shard))
        return GL_OK;
    gl_table_server *server = *out = gl_alloc(1, sizeof *server);
    *server = (gl_table_server){.ctx = ctx,
                                .shard = shard,
                                .inbox = inbox,
                                .control = control,
                                .lookup = gl_lookup_create(ctx),
                                .ends = gl_alloc(ctx->setup->n_shares, sizeof(size_t))};
    if (shard->resident)
        GL_TRY(allocate_buffers(server, err));
    GL_TRY(gl_table_shard_create_pool(shard, ctx, &server->pool, err));
    gl_inbox_add_table_reader(inbox);
    int code = pthread_create(&server->thread, NULL, run_server, server);
    server->running = code == 0;
    if (code != 0)
        return gl_fail(err, GL_RESOURCE_EXHAUSTED, "cannot start a thread: %s", strerror(code));
    return GL_OK;
}

void gl_table_server_join(gl_table_server *server) {
    if (!server)
        return;
    /* Its own waits end before this one, so only a call that is stuck in a library outlasts it. */
    struct timespec until;
    clock_gettime(CLOCK_REALTIME, &until);
    until.tv_sec += (time_t)(2 * GL_PEER_TIMEOUT_SECONDS);
    if (server->running && pthread_timedjoin_np(server->thread, NULL, &until) != 0) {
        gl_log("the table server is stuck");
        gl_job_abort(server->ctx->job, EXIT_FAILURE);
    }
    for (size_t i = 0; i < server->buffer_count; i++) {
        gl_mpi_progress_destroy(server->buffers[i].progress);
        gl_exchange_destroy(server->buffers[i].send);
        free(server->buffers[i].rows);
    }
    free(server->buffers);
    free(server->wanted);
    free(server->ends);
    gl_pool_destroy(server->pool);
    gl_lookup_free(&server->lookup);
    free(server);
}
