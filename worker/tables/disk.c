#include "worker/tables/disk.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>

#include "base/memory.h"
#include "worker/tables/cache.h"
#include "worker/tables/files.h"
#include "worker/tables/io.h"

enum {
    BATCH_ROWS = 8192,       /* sorted and read together */
    MOST_EXPECTED = 1 << 20, /* rows in the queue */
    MERGED_BYTES = 16 << 10, /* neighbouring rows share a read of up to this size */
};

/* A row that is not in the cache. */
typedef struct {
    uint64_t row;
    char *out; /* NULL for one that is only expected */
} miss;

/* What one read brings: the misses from `first_miss` to the next read's. */
typedef struct {
    gl_table_file *file;
    size_t first_miss;
} extent;

struct gl_table_disk {
    const gl_model *model;
    gl_dtype dtype;
    gl_table_files files;
    size_t most_read_bytes;

    /* `lock` guards this group. */
    pthread_mutex_t lock;
    atomic_uint callers; /* that hold or await the lock, the thread aside */
    pthread_cond_t no_callers;
    gl_table_io *io;
    gl_table_cache cache;
    gl_table_disk_counts counts;
    gl_error changed; /* set once a file has changed, since the cache may then hold its new rows */
    miss misses[BATCH_ROWS];
    gl_io_read reads[BATCH_ROWS];
    extent extents[BATCH_ROWS + 1];

    /* `queue_lock` guards this group, and may be taken after `lock`. `expected` is a ring. */
    pthread_mutex_t queue_lock;
    pthread_cond_t queue_changed;
    uint64_t expected[MOST_EXPECTED];
    size_t queued, served;
    gl_table_disk_counts published; /* `counts`, for those who must not wait for a read */
    bool stopping;

    pthread_t thread;
    bool running;
};

static int by_row(const void *left, const void *right) {
    uint64_t a = ((const miss *)left)->row, b = ((const miss *)right)->row;
    return (a > b) - (a < b);
}

/* Covers the sorted misses with reads, and returns their number. */
static size_t plan_reads(gl_table_disk *disk, size_t miss_count) {
    gl_table_file *file = disk->files.items;
    size_t count = 0;
    for (size_t i = 0; i < miss_count; i++) {
        while (disk->misses[i].row >= file->end_row)
            file++;
        uint64_t first = gl_table_row_offset(file, disk->misses[i].row);
        uint64_t end = first + file->row_bytes, padded_end = GL_ROUND_UP(end, file->alignment);
        first -= first % file->alignment;
        const gl_io_read *last = count ? &disk->reads[count - 1] : NULL;
        if (!last || disk->extents[count - 1].file != file || first > last->offset + last->bytes ||
            padded_end - last->offset > disk->most_read_bytes) {
            disk->extents[count] = (extent){file, i};
            disk->reads[count++] = (gl_io_read){.descriptor = file->descriptor, .offset = first};
        }
        gl_io_read *read = &disk->reads[count - 1];
        read->needed = (uint32_t)(end - read->offset);
        read->bytes = (uint32_t)(padded_end - read->offset);
    }
    disk->extents[count].first_miss = miss_count;
    return count;
}

static void take_rows(void *context, size_t read, const char *bytes) {
    gl_table_disk *disk = context;
    const gl_table_file *file = disk->extents[read].file;
    char *cached = NULL;
    for (size_t i = disk->extents[read].first_miss; i < disk->extents[read + 1].first_miss; i++) {
        const miss *wanted = &disk->misses[i];
        if (!cached || wanted->row != wanted[-1].row) {
            cached = gl_table_cache_add(&disk->cache, wanted->row, wanted->out != NULL);
            uint64_t skipped = gl_table_row_offset(file, wanted->row) - disk->reads[read].offset;
            gl_convert_table_elements(disk->model, file->stored->type, bytes + skipped,
                                      disk->model->info.table_width, disk->dtype, cached);
            disk->counts.rows_ahead += !wanted->out;
        }
        if (wanted->out)
            memcpy(wanted->out, cached, disk->cache.row_bytes);
    }
    disk->counts.reads++;
    disk->counts.bytes += disk->reads[read].bytes;
}

/* Notices a file that has changed since it was opened. Reads are sorted, so those of one file are
 * together. */
static void check_files(gl_table_disk *disk, size_t read_count) {
    for (size_t i = 0; i < read_count && disk->changed.status == GL_OK; i++) {
        gl_table_file *file = disk->extents[i].file;
        if (i == 0 || file != disk->extents[i - 1].file)
            gl_file_stamp_check(file->descriptor, file->stored->shard->path, &file->stamp,
                                &disk->changed);
    }
}

/* Copies rows to `out` from the cache, and reads those that it lacks. With no `out` it is reading
 * ahead: it only fills the cache, and stops early if a caller is waiting. *whole says whether it
 * finished. */
static gl_status read_batch(gl_table_disk *disk, const uint64_t *rows, size_t count, char *out,
                            bool *whole, gl_error *err) {
    size_t miss_count = 0, row_bytes = disk->cache.row_bytes;
    for (size_t i = 0; i < count; i++) {
        const char *cached = gl_table_cache_find(&disk->cache, rows[i], out != NULL);
        if (!cached)
            disk->misses[miss_count++] = (miss){rows[i], out ? out + i * row_bytes : NULL};
        else if (out)
            memcpy(out + i * row_bytes, cached, row_bytes);
    }
    disk->counts.hits += out ? count - miss_count : 0;
    disk->counts.misses += out ? miss_count : 0;
    qsort(disk->misses, miss_count, sizeof *disk->misses, by_row);
    gl_io_job job = {.reads = disk->reads,
                     .count = plan_reads(disk, miss_count),
                     .take = take_rows,
                     .context = disk,
                     .yield = out ? NULL : &disk->callers};
    gl_status status = gl_table_io_run(disk->io, &job, err);
    pthread_mutex_lock(&disk->queue_lock);
    disk->published = disk->counts;
    pthread_mutex_unlock(&disk->queue_lock);
    *whole = job.started == job.count;
    check_files(disk, job.started);
    if (status == GL_OK && disk->changed.status != GL_OK) {
        *err = disk->changed;
        return err->status;
    }
    if (status == GL_OK || job.count == 0)
        return status;
    const extent *failed = &disk->extents[job.failed];
    return gl_fail_within(err, "cannot read row %" PRIu64 " of tensor %s from %s",
                          disk->misses[failed->first_miss].row - failed->file->first_row,
                          failed->file->stored->name, failed->file->stored->shard->path);
}

static void enter(gl_table_disk *disk) {
    atomic_fetch_add(&disk->callers, 1);
    pthread_mutex_lock(&disk->lock);
}

static void leave(gl_table_disk *disk) {
    if (atomic_fetch_sub(&disk->callers, 1) == 1)
        pthread_cond_signal(&disk->no_callers);
    pthread_mutex_unlock(&disk->lock);
}

gl_status gl_table_disk_read(gl_table_disk *disk, const uint64_t *rows, size_t count, char *out,
                             gl_error *err) {
    gl_status status = GL_OK;
    bool whole;
    enter(disk);
    for (size_t done = 0; done < count && status == GL_OK; done += BATCH_ROWS)
        status = read_batch(disk, rows + done, GL_MIN(count - done, BATCH_ROWS),
                            out + done * disk->cache.row_bytes, &whole, err);
    leave(disk);
    return status;
}

gl_table_disk_counts gl_table_disk_count(gl_table_disk *disk) {
    pthread_mutex_lock(&disk->queue_lock);
    gl_table_disk_counts counts = disk->published;
    pthread_mutex_unlock(&disk->queue_lock);
    return counts;
}

void gl_table_disk_expect(gl_table_disk *disk, const uint64_t *rows, size_t count) {
    /* More than the cache holds would push out the rows that are due first. */
    size_t most = GL_MIN(MOST_EXPECTED, GL_CEIL_DIV(disk->cache.capacity, 2));
    pthread_mutex_lock(&disk->queue_lock);
    if (disk->queued == disk->served) /* so that a short queue keeps to the same pages */
        disk->queued = disk->served = 0;
    for (size_t i = 0; i < count && disk->queued - disk->served < most; i++)
        disk->expected[disk->queued++ % MOST_EXPECTED] = rows[i];
    pthread_cond_signal(&disk->queue_changed);
    pthread_mutex_unlock(&disk->queue_lock);
}

/* Returns whether it is done with these rows. */
static bool read_expected(gl_table_disk *disk, const uint64_t *rows, size_t count) {
    bool whole;
    gl_error ignored;
    pthread_mutex_lock(&disk->lock);
    while (atomic_load(&disk->callers) > 0)
        pthread_cond_wait(&disk->no_callers, &disk->lock);
    gl_status status = read_batch(disk, rows, count, NULL, &whole, &ignored);
    pthread_mutex_unlock(&disk->lock);
    return whole || status != GL_OK;
}

static void *read_ahead(void *opaque) {
    gl_table_disk *disk = opaque;
    pthread_mutex_lock(&disk->queue_lock);
    while (!disk->stopping) {
        size_t first = disk->served % MOST_EXPECTED;
        size_t count = GL_MIN(disk->queued - disk->served, MOST_EXPECTED - first);
        if (count == 0) {
            pthread_cond_wait(&disk->queue_changed, &disk->queue_lock);
            continue;
        }
        count = GL_MIN(count, BATCH_ROWS / 4); /* an interrupted batch is sorted again */
        pthread_mutex_unlock(&disk->queue_lock);
        bool done = read_expected(disk, disk->expected + first, count);
        pthread_mutex_lock(&disk->queue_lock);
        disk->served += done ? count : 0;
    }
    pthread_mutex_unlock(&disk->queue_lock);
    return NULL;
}

gl_status gl_table_disk_open(const gl_model *model, gl_table_disk_options options,
                             gl_table_disk **out, gl_error *err) {
    gl_table_disk *disk = *out = gl_alloc(1, sizeof *disk);
    disk->model = model;
    disk->dtype = options.dtype;
    pthread_mutex_init(&disk->lock, NULL);
    pthread_mutex_init(&disk->queue_lock, NULL);
    pthread_cond_init(&disk->no_callers, NULL);
    pthread_cond_init(&disk->queue_changed, NULL);
    if (!model->checkpoint)
        return gl_fail(err, GL_INVALID_ARGUMENT, "random weights have no table on disk");
    size_t width = model->info.table_width;
    disk->most_read_bytes = GL_MAX(MERGED_BYTES, width * sizeof(float) + 2 * GL_IO_ALIGNMENT);
    GL_TRY(gl_table_files_open(&disk->files, model, options.first_row, options.end_row, err));
    GL_TRY(gl_table_cache_init(&disk->cache, options.cache_bytes,
                               options.end_row - options.first_row,
                               width * gl_dtype_size(options.dtype), err));
    GL_TRY(gl_table_io_create(disk->most_read_bytes, &disk->io, err));
    disk->counts = (gl_table_disk_counts){.method = gl_table_io_method(disk->io), .direct = true};
    for (size_t i = 0; i < disk->files.count; i++)
        disk->counts.direct &= disk->files.items[i].alignment > 1;
    disk->published = disk->counts;
    int code = pthread_create(&disk->thread, NULL, read_ahead, disk);
    disk->running = code == 0;
    if (code != 0)
        return gl_fail(err, GL_RESOURCE_EXHAUSTED, "cannot start a thread: %s", strerror(code));
    return GL_OK;
}

void gl_table_disk_close(gl_table_disk *disk) {
    if (!disk)
        return;
    pthread_mutex_lock(&disk->queue_lock);
    disk->stopping = true;
    pthread_cond_signal(&disk->queue_changed);
    pthread_mutex_unlock(&disk->queue_lock);
    if (disk->running)
        pthread_join(disk->thread, NULL);
    gl_table_io_destroy(disk->io);
    gl_table_cache_free(&disk->cache);
    gl_table_files_close(&disk->files);
    pthread_cond_destroy(&disk->no_callers);
    pthread_cond_destroy(&disk->queue_changed);
    pthread_mutex_destroy(&disk->lock);
    pthread_mutex_destroy(&disk->queue_lock);
    free(disk);
}
