#include "launch/transcribe/writer.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/memory.h"
#include "coordinator/api/json_text.h"
#include "coordinator/api/subtitles.h"
#include "coordinator/text/plain_text.h"
#include "launch/batch/printer.h"

static char *path_in_folder(const gl_transcript_writer *writer, const char *file) {
    static const char *const extensions[] = {"txt", "json", "srt", "vtt"};
    const char *slash = strrchr(file, '/');
    const char *name = strcmp(file, "-") == 0 ? "stdin" : slash ? slash + 1 : file;
    const char *dot = strrchr(name, '.');
    int stem = (int)(dot && dot > name ? (size_t)(dot - name) : strlen(name));
    return gl_format("%s/%.*s.%s", writer->folder, stem, name, extensions[writer->format]);
}

static int compare_paths(const void *a, const void *b) {
    return strcmp(*(char *const *)a, *(char *const *)b);
}

static gl_status check_distinct(char *const *paths, size_t count, gl_error *err) {
    char **sorted = gl_duplicate(paths, count, sizeof *sorted);
    qsort(sorted, count, sizeof *sorted, compare_paths);
    gl_status status = GL_OK;
    for (size_t i = 1; i < count && status == GL_OK; i++)
        if (strcmp(sorted[i - 1], sorted[i]) == 0)
            status = gl_fail(err, GL_INVALID_ARGUMENT,
                             "two recordings would both be written to %s; transcribe them apart",
                             sorted[i]);
    free(sorted);
    return status;
}

static gl_status check_not_recording(const char *output, const char *const *files, size_t count,
                                     gl_error *err) {
    struct stat out, in;
    if (stat(output, &out) != 0 || !S_ISREG(out.st_mode))
        return GL_OK;
    for (size_t i = 0; i < count; i++) {
        int fault = strcmp(files[i], "-") == 0 ? fstat(STDIN_FILENO, &in) : stat(files[i], &in);
        if (!fault && in.st_dev == out.st_dev && in.st_ino == out.st_ino)
            return gl_fail(err, GL_INVALID_ARGUMENT, "%s is one of the recordings", output);
    }
    return GL_OK;
}

static gl_status open_folder(gl_transcript_writer *writer, gl_error *err) {
    gl_operand_list files = writer->files;
    writer->paths = gl_alloc(files.count, sizeof *writer->paths);
    for (size_t i = 0; i < files.count; i++) {
        const char *path = writer->paths[i] = path_in_folder(writer, files.items[i]);
        GL_TRY(check_not_recording(path, &files.items[i], 1, err));
        if (!writer->overwrite && access(path, F_OK) == 0)
            return gl_fail(err, GL_INVALID_ARGUMENT, "%s exists; give --overwrite to replace it",
                           path);
    }
    GL_TRY(check_distinct(writer->paths, files.count, err));
    char *inside = gl_format("%s/.", writer->folder);
    bool usable =
        (mkdir(writer->folder, 0777) == 0 || errno == EEXIST) && access(inside, W_OK) == 0;
    gl_status status = usable ? GL_OK
                              : gl_fail(err, GL_INVALID_ARGUMENT, "cannot write in %s: %s",
                                        writer->folder, strerror(errno));
    free(inside);
    return status;
}

gl_status gl_transcript_writer_open(gl_transcript_writer *writer, gl_error *err) {
    writer->shared.file = -1;
    if (writer->folder)
        return open_folder(writer, err);
    if (writer->output)
        GL_TRY(check_not_recording(writer->output, writer->files.items, writer->files.count, err));
    return gl_batch_output_open(writer->output, writer->overwrite, -1, &writer->shared, err);
}

static void put_json(gl_text_buffer *out, gl_text name, gl_api_request *request,
                     const gl_api_result *result) {
    gl_text_buffer id = {0};
    gl_put_string(&id, name);
    gl_batch_line line = {.id = id.bytes, .requests = &request, .request_count = 1};
    gl_batch_print(&line, result, NULL, out);
    free(id.bytes);
}

static void put_transcript(gl_text_buffer *out, const gl_transcript_writer *writer, size_t file,
                           gl_api_request *request, const gl_api_result *result) {
    gl_text name = {writer->files.items[file], strlen(writer->files.items[file])};
    if (writer->format == GL_AS_JSON) {
        put_json(out, name, request, result);
    } else if (writer->format == GL_AS_TEXT) {
        if (writer->files.count > 1 && !writer->folder) {
            gl_put_plain(out, name, "");
            gl_put(out, "\t");
        }
        gl_put_plain(out, gl_text_of_field(result->whole->text), "");
        gl_put(out, "\n");
    } else {
        gl_put_subtitles(out, result->whole, writer->format == GL_AS_VTT);
    }
}

static gl_status write_file(const char *path, bool overwrite, gl_text text, gl_error *err) {
    gl_batch_output output;
    gl_error later;
    GL_TRY(gl_batch_output_open(path, overwrite, -1, &output, err));
    if (gl_batch_output_write(&output, text, err) == GL_OK)
        return gl_batch_output_close(&output, err);
    gl_batch_output_close(&output, &later);
    return err->status;
}

gl_status gl_transcript_write(gl_transcript_writer *writer, size_t file, gl_api_request *request,
                              const gl_api_result *result, gl_error *err) {
    if (result->whole->error && (writer->format != GL_AS_JSON || writer->folder))
        return GL_OK;
    gl_text_buffer out = {0};
    put_transcript(&out, writer, file, request, result);
    gl_status status =
        writer->folder ? write_file(writer->paths[file], writer->overwrite, gl_text_of(&out), err)
                       : gl_batch_output_write(&writer->shared, gl_text_of(&out), err);
    free(out.bytes);
    return status;
}

gl_status gl_transcript_writer_close(gl_transcript_writer *writer, gl_error *err) {
    for (size_t i = 0; writer->paths && i < writer->files.count; i++)
        free(writer->paths[i]);
    free(writer->paths);
    writer->paths = NULL;
    return gl_batch_output_close(&writer->shared, err);
}
