#include "launch/batch/checksum_file.h"

#include <errno.h>
#include <fcntl.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/log.h"
#include "base/memory.h"
#include "launch/batch/output.h"

#define SIGNATURE "gramline resume "
#define FIRST_LINE SIGNATURE "2\n"

static void close_file(gl_checksum_file *checksums) {
    if (checksums->file)
        fclose(checksums->file);
    checksums->file = NULL;
}

/* Takes the descriptor, which may be -1. */
static FILE *as_stream(int descriptor, const char *mode) {
    FILE *file = descriptor < 0 ? NULL : fdopen(descriptor, mode);
    if (descriptor >= 0 && !file)
        close(descriptor);
    return file;
}

gl_checksum_file gl_checksum_file_open(const char *output) {
    return (gl_checksum_file){.path = gl_hidden_beside(output, "resume")};
}

gl_status gl_checksum_file_read_header(gl_checksum_file *checksums, gl_error *err) {
    /* The user did not name this file, so it must not lead elsewhere, or block as a FIFO would. */
    int flags = O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK;
    checksums->file = checksums->path ? as_stream(open(checksums->path, flags), "r") : NULL;
    if (!checksums->file && checksums->path && errno == EACCES)
        return gl_fail(err, GL_DATA_LOSS, "cannot read %s: %s", checksums->path, strerror(errno));
    if (!checksums->file)
        return GL_OK;
    char first[sizeof FIRST_LINE] = "";
    checksums->is_format_1 = fread(first, 1, strlen(FIRST_LINE), checksums->file) == 0 ||
                             strncmp(first, SIGNATURE, strlen(SIGNATURE)) != 0;
    if (checksums->is_format_1) {
        fseeko(checksums->file, 0, SEEK_SET);
        return GL_OK;
    }
    if (strcmp(first, FIRST_LINE) == 0)
        checksums->identity = json_loadf(checksums->file, JSON_DISABLE_EOF_CHECK, NULL);
    if (!json_is_object(checksums->identity) || fgetc(checksums->file) != '\n')
        return gl_fail(err, GL_DATA_LOSS,
                       "%s is damaged, or from a later release; remove it to resume unchecked",
                       checksums->path);
    checksums->first_entry = ftello(checksums->file);
    return GL_OK;
}

/* Past the end it gives zeros, which count for no result. */
static gl_checksum_entry read_entry(gl_checksum_file *checksums) {
    gl_checksum_entry entry = {0};
    size_t size = checksums->is_format_1 ? offsetof(gl_checksum_entry, recording) : sizeof entry;
    return checksums->file && fread(&entry, size, 1, checksums->file) == 1 ? entry
                                                                           : (gl_checksum_entry){0};
}

bool gl_checksum_file_read_entry(gl_checksum_file *checksums, gl_text result,
                                 gl_checksum_entry *entry) {
    *entry = read_entry(checksums);
    return entry->result == gl_checksum(0, result);
}

static void give_up(gl_checksum_file *checksums) {
    gl_log("cannot write %s: %s; --resume will not be able to check these results", checksums->path,
           strerror(errno));
    close_file(checksums);
}

void gl_checksum_file_begin(gl_checksum_file *checksums, const char *identity, uint64_t kept) {
    if (!checksums->path)
        return;
    char *draft = gl_format("%s.new", checksums->path);
    FILE *file = as_stream(gl_create_anew(draft, 0666), "w");
    int header = file ? fprintf(file, FIRST_LINE "%s\n", identity) : 0;
    if (checksums->file)
        fseeko(checksums->file, checksums->first_entry, SEEK_SET);
    for (uint64_t i = 0; file && i < kept; i++) {
        gl_checksum_entry entry = read_entry(checksums);
        fwrite(&entry, sizeof entry, 1, file);
    }
    close_file(checksums);
    checksums->file = file;
    checksums->first_entry = header;
    checksums->next_place = kept + 1;
    if (!file || fflush(file) != 0 || ferror(file) || rename(draft, checksums->path) != 0) {
        give_up(checksums);
        unlink(draft);
        if (kept == 0) /* the old one would name another model for these results */
            unlink(checksums->path);
    }
    free(draft);
}

void gl_checksum_file_note(gl_checksum_file *checksums, uint64_t place, gl_checksum_entry entry) {
    if (!checksums->file)
        return;
    if (place != checksums->next_place)
        fseeko(checksums->file, checksums->first_entry + (off_t)((place - 1) * sizeof entry),
               SEEK_SET);
    fwrite(&entry, sizeof entry, 1, checksums->file);
    checksums->next_place = place + 1;
}

void gl_checksum_file_flush(gl_checksum_file *checksums) {
    if (checksums->file && fflush(checksums->file) != 0)
        give_up(checksums);
}

void gl_checksum_file_close(gl_checksum_file *checksums) {
    close_file(checksums);
    json_decref(checksums->identity);
    free(checksums->path);
    *checksums = (gl_checksum_file){0};
}
