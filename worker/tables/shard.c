#include "worker/tables/shard.h"

#include <errno.h>
#include <inttypes.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"

enum { FILL_BYTES = 4 << 20, STAGED_PIECE_BYTES = 128 << 10, PREFETCH_ROWS = 12, CACHE_LINE = 64 };
/* A task of fewer rows would take less time than waking a thread. */
enum { TASK_ROWS = 256, MOST_READING_THREADS = 16 };

/* The elements of one stored tensor that a shard holds. */
typedef struct {
    const gl_model *model;
    gl_tensor tensor;
    uint64_t first, count;
    gl_dtype dtype;
    char *to;
    size_t piece_bytes; /* for one task */
    atomic_flag failed;
    gl_error *error;
} table_part;

static void fill_piece(void *context, size_t task, uint32_t thread) {
    (void)thread;
    table_part *part = context;
    uint64_t most = part->piece_bytes / gl_dtype_size(part->dtype), done = task * most;
    gl_error err;
    if (gl_read_table_elements(part->model, &part->tensor, part->first + done,
                               GL_MIN(most, part->count - done), part->dtype,
                               part->to + task * part->piece_bytes, &err) != GL_OK &&
        !atomic_flag_test_and_set(&part->failed))
        *part->error = err;
}

static void fill_host(table_part *part, gl_pool *pool, size_t piece_bytes) {
    part->piece_bytes = piece_bytes;
    gl_pool_run(pool, GL_CEIL_DIV(part->count * gl_dtype_size(part->dtype), piece_bytes),
                fill_piece, part);
}

static void fill_device(table_part *part, gl_pool *pool, gl_loader *loader) {
    if (!gl_tables_are_quantized(part->model)) {
        gl_load_elements(loader, &part->tensor, part->first, part->count, part->dtype, part->to);
        return;
    }
    char *to = part->to;
    for (uint64_t left = part->count; left > 0 && gl_loader_ok(loader); left -= part->count) {
        part->count = GL_MIN(left, GL_STAGING_BYTES);
        part->to = loader->device->staging(loader->device);
        fill_host(part, pool, STAGED_PIECE_BYTES);
        loader->device->write(loader->device, to, part->to, part->count);
        part->first += part->count;
        to += part->count;
    }
}

static void fill(gl_table_shard *shard, const gl_model *model, gl_pool *pool, gl_loader *loader) {
    uint64_t start = 0;
    for (uint32_t i = 0; i < model->info.table_parts && gl_loader_ok(loader); i++) {
        gl_tensor tensor = model->family->table(model->config, i);
        uint64_t first = GL_MAX(start, shard->first_row);
        uint64_t end = GL_MIN(start + tensor.rows, shard->end_row);
        uint64_t skipped = first - start;
        start += tensor.rows;
        if (first >= end)
            continue;
        char *rows = shard->resident ? shard->device_rows : shard->host_rows;
        table_part part = {.model = model,
                           .tensor = tensor,
                           .first = skipped * tensor.cols,
                           .count = (end - first) * tensor.cols,
                           .dtype = shard->dtype,
                           .to = rows + (first - shard->first_row) * shard->row_bytes,
                           .failed = ATOMIC_FLAG_INIT,
                           .error = &loader->error};
        if (shard->resident)
            fill_device(&part, pool, loader);
        else
            fill_host(&part, pool, FILL_BYTES);
    }
}

static gl_status map_host_rows(gl_table_shard *shard, size_t bytes, gl_error *err) {
    void *rows = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (rows == MAP_FAILED)
        return gl_fail(err, GL_RESOURCE_EXHAUSTED,
                       "cannot get %.1f GB of host memory for table rows: %s", (double)bytes / 1e9,
                       strerror(errno));
    /* Rows are read at random, so small pages would cost a TLB miss each. */
    madvise(rows, bytes, MADV_HUGEPAGE);
    shard->host_rows = rows;
    shard->host_bytes = bytes;
    return GL_OK;
}

static void open_disk(gl_table_shard *shard, const gl_worker_context *ctx, gl_error *err) {
    gl_table_disk_options options = {shard->first_row, shard->end_row, shard->dtype,
                                     ctx->setup->table_cache_bytes};
    if (gl_table_disk_open(ctx->model, options, &shard->disk, err) != GL_OK || ctx->rank > 0)
        return;
    gl_table_disk_counts counts = gl_table_disk_count(shard->disk);
    gl_log("reading table rows with %s, %s the page cache", counts.method,
           counts.direct ? "past" : "through");
}

void gl_table_shard_load(gl_table_shard *shard, const gl_worker_context *ctx, gl_loader *loader) {
    const gl_model_info *info = &ctx->model->info;
    const Gramline__Control__Share *share = ctx->setup->shares[ctx->rank];
    uint64_t rows = share->end_table_row - share->first_table_row;
    *shard = (gl_table_shard){.first_row = share->first_table_row,
                              .end_row = share->end_table_row,
                              .dtype = gl_model_table_dtype(ctx->model, loader->act),
                              .resident = ctx->setup->tables_on_device ? rows : 0};
    shard->row_bytes = info->table_width * gl_dtype_size(shard->dtype);
    shard->others_read = gl_stage_workers(ctx->grid) > 1 || ctx->tables.count < info->tables;
    if (shard->resident && shard->others_read) {
        shard->gathered = gl_alloc(1, sizeof *shard->gathered);
        sem_init(shard->gathered, 0, 0);
    }
    uint64_t step_rows = (uint64_t)ctx->plan.rows * ctx->tables.count;
    if (gl_loader_ok(loader) && shard->resident + step_rows > INT32_MAX)
        gl_fail(&loader->error, GL_RESOURCE_EXHAUSTED,
                "a device can index only 2^31 table rows; use --tables host, or more workers");
    shard->device_rows = gl_load_buffer(loader, shard->resident + step_rows, shard->row_bytes);
    loader->weight_bytes += shard->resident * shard->row_bytes;
    if (rows == 0 || !gl_loader_ok(loader))
        return;
    if (ctx->setup->tables_on_disk) {
        open_disk(shard, ctx, &loader->error);
        return;
    }
    gl_pool *pool = NULL;
    if ((shard->resident ||
         map_host_rows(shard, rows * shard->row_bytes, &loader->error) == GL_OK) &&
        gl_pool_create(ctx->threads, &pool, &loader->error) == GL_OK)
        fill(shard, ctx->model, pool, loader);
    gl_pool_destroy(pool);
}

/* Logs the cache's counts, which help the user to choose --table-cache. */
static void log_disk_use(gl_table_disk *disk) {
    gl_table_disk_counts counts = gl_table_disk_count(disk);
    if (counts.hits + counts.misses > 0)
        gl_log("table rows: %" PRIu64 " found in the cache, %" PRIu64 " waited for, %" PRIu64
               " read ahead",
               counts.hits, counts.misses, counts.rows_ahead);
}

void gl_table_shard_free(gl_table_shard *shard) {
    if (shard->disk)
        log_disk_use(shard->disk);
    gl_table_disk_close(shard->disk);
    if (shard->host_rows)
        munmap(shard->host_rows, shard->host_bytes);
    if (shard->gathered)
        sem_destroy(shard->gathered);
    free(shard->gathered);
}

gl_status gl_table_shard_await_gather(const gl_table_shard *shard, gl_error *err) {
    struct timespec until = {.tv_sec = (time_t)(gl_seconds() + GL_PEER_TIMEOUT_SECONDS)};
    while (shard->gathered && sem_clockwait(shard->gathered, CLOCK_MONOTONIC, &until) != 0)
        if (errno != EINTR)
            return gl_fail(err, GL_DEADLINE_EXCEEDED, "its table server has not answered in %g s",
                           GL_PEER_TIMEOUT_SECONDS);
    return GL_OK;
}

static const char *host_row(const gl_table_shard *shard, uint64_t row) {
    return shard->host_rows + (row - shard->first_row) * shard->row_bytes;
}

/* Each row costs a miss of the TLB and of the cache, and a core has few of those in flight. So a
 * GPU's prompt needs many cores. A CPU's prompt takes so long that one is enough. */
gl_status gl_table_shard_create_pool(const gl_table_shard *shard, const gl_worker_context *ctx,
                                     gl_pool **out, gl_error *err) {
    *out = NULL;
    if (!shard->host_rows || ctx->device->kind != GL_DEVICE_CUDA)
        return GL_OK;
    return gl_pool_create(GL_MIN(ctx->threads, MOST_READING_THREADS), out, err);
}

typedef struct {
    const gl_table_shard *shard;
    const uint64_t *rows;
    size_t count;
    char *out;
} host_read;

static void copy_host_rows(void *context, size_t task, uint32_t thread) {
    (void)thread;
    const host_read *job = context;
    const gl_table_shard *shard = job->shard;
    size_t end = GL_MIN((task + 1) * TASK_ROWS, job->count);
    for (size_t i = task * TASK_ROWS, ahead = i; i < end; i++) {
        for (; ahead < GL_MIN(i + PREFETCH_ROWS, end); ahead++)
            for (size_t line = 0; line < shard->row_bytes; line += CACHE_LINE)
                __builtin_prefetch(host_row(shard, job->rows[ahead]) + line);
        memcpy(job->out + i * shard->row_bytes, host_row(shard, job->rows[i]), shard->row_bytes);
    }
}

gl_status gl_table_shard_read(const gl_table_shard *shard, gl_pool *pool, const uint64_t *rows,
                              size_t count, char *out, gl_error *err) {
    if (shard->disk)
        return gl_table_disk_read(shard->disk, rows, count, out, err);
    host_read job = {shard, rows, count, out};
    size_t tasks = GL_CEIL_DIV(count, TASK_ROWS);
    if (pool)
        gl_pool_run(pool, tasks, copy_host_rows, &job);
    for (size_t task = 0; !pool && task < tasks; task++)
        copy_host_rows(&job, task, 0);
    return GL_OK;
}
