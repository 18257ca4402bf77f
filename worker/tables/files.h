/* files.h: where in a checkpoint's files each of a range of table rows lies. */
#ifndef GL_WORKER_TABLES_FILES_H
#define GL_WORKER_TABLES_FILES_H
#include "base/host/file_stamp.h"
#include "model/family.h"

/* One stored tensor. */
typedef struct {
    const gl_stored_tensor *stored;
    uint64_t first_row, end_row;
    size_t row_bytes; /* as stored */
    int descriptor;
    bool owns_descriptor;
    gl_file_stamp stamp;
    uint32_t alignment; /* that O_DIRECT asks of a read; 1 for a file that is read without it */
} gl_table_file;

typedef struct {
    gl_table_file *items;
    size_t count;
} gl_table_files;

/* Opens the files again, with O_DIRECT where the file system allows it, so that random reads do not
 * fill the page cache. Close them even after a failure. */
gl_status gl_table_files_open(gl_table_files *files, const gl_model *model, uint64_t first_row,
                              uint64_t end_row, gl_error *err);
void gl_table_files_close(gl_table_files *files);

static inline uint64_t gl_table_row_offset(const gl_table_file *file, uint64_t row) {
    return file->stored->offset + (row - file->first_row) * file->row_bytes;
}

#endif
