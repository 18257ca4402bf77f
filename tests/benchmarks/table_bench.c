/* Cold rows a second from the table store alone. against_fio.sh runs it beside fio. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/random.h"
#include "launch/cli/exit_status.h"
#include "launch/cli/options.h"
#include "model/model.h"
#include "worker/tables/disk.h"

typedef struct {
    const char *model;
    uint32_t rows, seconds;
    uint64_t cache_bytes;
} settings;

/* The files that hold rows, as an object's keys. They are dropped from the page cache. */
static json_t *chill_files(const gl_model *model) {
    json_t *files = json_object();
    for (uint32_t i = 0; i < model->info.table_parts; i++) {
        gl_tensor part = model->family->table(model->config, i);
        const gl_stored_tensor *stored = gl_checkpoint_find(model->checkpoint, part.name);
        posix_fadvise(stored->shard->descriptor, (off_t)stored->offset, (off_t)stored->bytes,
                      POSIX_FADV_DONTNEED);
        json_object_set_new(files, stored->shard->path, json_null());
    }
    return files;
}

static void report(gl_table_disk *disk, double seconds, json_t *files) {
    gl_table_disk_counts counts = gl_table_disk_count(disk);
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    json_t *result = json_pack(
        "{sf sf sf ss sb sI sO}", "cold_rows_per_second", (double)counts.misses / seconds,
        "reads_per_second", (double)counts.reads / seconds, "bytes_per_read",
        (double)counts.bytes / (double)counts.reads, "method", counts.method, "direct",
        counts.direct, "peak_memory_bytes", (json_int_t)usage.ru_maxrss * 1024, "files", files);
    json_dumpf(result, stdout, JSON_REAL_PRECISION(6));
    putchar('\n');
    json_decref(result);
}

static gl_status measure(const gl_model *model, settings wanted, gl_error *err) {
    const gl_model_info *info = &model->info;
    if (info->table_rows == 0)
        return gl_fail(err, GL_INVALID_ARGUMENT, "%s has no tables", wanted.model);
    gl_table_disk_options options = {0, info->table_rows, gl_model_table_dtype(model, GL_BF16),
                                     wanted.cache_bytes};
    json_t *files = chill_files(model);
    uint64_t *rows = gl_alloc(wanted.rows, sizeof *rows);
    char *out = gl_alloc(wanted.rows, info->table_width * gl_dtype_size(options.dtype));
    gl_table_disk *disk;
    gl_status status = gl_table_disk_open(model, options, &disk, err);
    double start = gl_seconds();
    uint64_t seed = (uint64_t)(start * 1e6); /* lest a disk's own cache remember the last run */
    for (uint64_t drawn = 0; status == GL_OK && gl_seconds() - start < wanted.seconds;) {
        for (uint32_t i = 0; i < wanted.rows; i++)
            rows[i] = gl_random(seed, drawn++) % info->table_rows;
        status = gl_table_disk_read(disk, rows, wanted.rows, out, err);
    }
    if (status == GL_OK)
        report(disk, gl_seconds() - start, files);
    gl_table_disk_close(disk);
    json_decref(files);
    free(rows);
    free(out);
    return status;
}

int main(int argc, char **argv) {
    settings wanted = {.rows = 6144, .seconds = 3, .cache_bytes = 256 << 20};
    const gl_option options[] = {
        {"MODEL", NULL, "a checkpoint folder", .text = &wanted.model},
        {"--rows", "N", "asked for at once (default: 6144, for 512 of LongCat's tokens)",
         .least = 1, .number = &wanted.rows},
        {"--seconds", "N", "to run for (default: 3)", .least = 1, .number = &wanted.seconds},
        {"--table-cache", "SIZE", "as for serve (default: 256M)", .size = &wanted.cache_bytes},
    };
    const gl_command command = {"Reads random table rows from disk, and prints the rate as JSON.",
                                "build/tests/table_bench MODEL --rows 192", options,
                                GL_COUNT(options)};
    int exit_status;
    if (!gl_parse_options(&command, argc, argv, &exit_status))
        return exit_status;
    gl_model *model;
    gl_error err;
    gl_status status = gl_model_open(wanted.model, &(gl_model_options){0}, &model, &err);
    if (status == GL_OK)
        status = measure(model, wanted, &err);
    gl_model_close(model);
    if (status != GL_OK)
        gl_log("%s", err.message);
    return status == GL_OK ? GL_EXIT_OK : GL_EXIT_USAGE;
}
