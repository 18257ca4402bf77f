#include "worker/tables/files.h"

#include <errno.h>
#include <fcntl.h>
#include <stdalign.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/memory.h"
#include "worker/tables/io.h"

enum { SMALLEST_SECTOR = 512 };

/* Opens the very file whose header was checked, even if its name has since gone to another. */
static int reopen(const gl_shard *shard, int flags) {
    char *link = gl_format("/proc/self/fd/%d", shard->descriptor);
    int descriptor =
        open(access(link, F_OK) == 0 ? link : shard->path, O_RDONLY | O_CLOEXEC | flags);
    free(link);
    return descriptor;
}

/* Returns the smallest size of read that the file takes with O_DIRECT, or 0. */
static uint32_t find_alignment(int descriptor) {
    alignas(GL_IO_ALIGNMENT) char buffer[GL_IO_ALIGNMENT];
    for (uint32_t size = SMALLEST_SECTOR; size <= GL_IO_ALIGNMENT; size *= 2)
        if (pread(descriptor, buffer, size, 0) > 0 && pread(descriptor, buffer, size, size) >= 0)
            return size;
    return 0;
}

static gl_status open_file(gl_table_file *file, gl_error *err) {
    const gl_shard *shard = file->stored->shard;
    file->descriptor = reopen(shard, O_DIRECT);
    file->alignment = file->descriptor < 0 ? 0 : find_alignment(file->descriptor);
    if (file->alignment == 0) {
        if (file->descriptor >= 0)
            close(file->descriptor);
        file->alignment = 1;
        file->descriptor = reopen(shard, 0);
        if (file->descriptor < 0)
            return gl_fail(err, GL_FAILED_PRECONDITION, "cannot read %s: %s", shard->path,
                           strerror(errno));
        posix_fadvise(file->descriptor, 0, 0, POSIX_FADV_RANDOM);
    }
    file->owns_descriptor = true;
    return GL_OK;
}

static gl_status share_or_open(gl_table_files *files, gl_table_file *file, gl_error *err) {
    for (const gl_table_file *earlier = files->items; earlier < file; earlier++)
        if (earlier->stored->shard == file->stored->shard) {
            file->descriptor = earlier->descriptor;
            file->alignment = earlier->alignment;
            return GL_OK;
        }
    return open_file(file, err);
}

gl_status gl_table_files_open(gl_table_files *files, const gl_model *model, uint64_t first_row,
                              uint64_t end_row, gl_error *err) {
    *files = (gl_table_files){.items = gl_alloc(model->info.table_parts, sizeof *files->items)};
    uint64_t end = 0;
    for (uint32_t part = 0; part < model->info.table_parts && end < end_row; part++) {
        gl_tensor tensor = model->family->table(model->config, part);
        end += tensor.rows;
        if (end <= first_row)
            continue;
        const gl_stored_tensor *stored = gl_checkpoint_find(model->checkpoint, tensor.name);
        gl_table_file *file = &files->items[files->count++];
        *file = (gl_table_file){.stored = stored,
                                .first_row = end - tensor.rows,
                                .end_row = end,
                                .row_bytes = tensor.cols * gl_stored_size(stored->type)};
        GL_TRY(share_or_open(files, file, err));
        GL_TRY(gl_file_stamp_take(file->descriptor, stored->shard->path, &file->stamp, err));
    }
    return GL_OK;
}

void gl_table_files_close(gl_table_files *files) {
    for (size_t i = 0; i < files->count; i++)
        if (files->items[i].owns_descriptor)
            close(files->items[i].descriptor);
    free(files->items);
}
