#include "launch/bench/report/outputs.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static bool are_one_file(int file, int other) {
    struct stat first, second;
    return fstat(file, &first) == 0 && fstat(other, &second) == 0 && S_ISREG(first.st_mode) &&
           first.st_dev == second.st_dev && first.st_ino == second.st_ino;
}

static gl_status open_file(gl_report_file *files, size_t index, bool overwrite, int input,
                           gl_error *err) {
    gl_report_file *own = &files[index];
    if (strcmp(own->path, "-") == 0)
        return gl_fail(err, GL_INVALID_ARGUMENT, "standard output has the table; name a file");
    GL_TRY(gl_batch_output_open(own->path, overwrite, input, &own->file, err));
    own->is_open = true;
    for (size_t i = 0; i < index; i++)
        if (files[i].is_open && are_one_file(files[i].file.file, own->file.file))
            return gl_fail(err, GL_INVALID_ARGUMENT, "%s is named for two outputs", own->path);
    return GL_OK;
}

gl_status gl_report_files_open(gl_report_file *files, size_t count, bool overwrite,
                               const char *input, gl_error *err) {
    int input_file = input && strcmp(input, "-") != 0 ? open(input, O_PATH | O_CLOEXEC) : -1;
    gl_status status = GL_OK;
    for (size_t i = 0; i < count && status == GL_OK; i++)
        if (files[i].path)
            status = open_file(files, i, overwrite, input_file, err);
    if (input_file >= 0)
        close(input_file);
    return status;
}

static gl_status write_file(gl_report_file *file, const gl_bench_report *report, gl_error *err) {
    char *text = NULL;
    size_t size = 0;
    FILE *stream = open_memstream(&text, &size);
    bool made = stream;
    if (stream) {
        file->write(report, stream);
        made = !ferror(stream);
        made &= fclose(stream) == 0;
    }
    gl_status status =
        made ? gl_batch_output_write(&file->file, (gl_text){text, size}, err)
             : gl_fail(err, GL_RESOURCE_EXHAUSTED, "there is no memory to make %s", file->path);
    free(text);
    return status;
}

gl_status gl_report_files_close(gl_report_file *files, size_t count, const gl_bench_report *report,
                                gl_error *err) {
    gl_status first = GL_OK;
    for (gl_report_file *file = files; file < files + count; file++) {
        if (!file->is_open)
            continue;
        gl_error later;
        if (report && write_file(file, report, first == GL_OK ? err : &later) != GL_OK)
            first = err->status;
        if (gl_batch_output_close(&file->file, first == GL_OK ? err : &later) != GL_OK)
            first = err->status;
        file->is_open = false;
    }
    return first;
}
