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

static void close_file(gl_ledger *ledger) {
    if (ledger->file)
        fclose(ledger->file);
    ledger->file = NULL;
}

/* Takes the descriptor, which may be -1. */
static FILE *as_stream(int descriptor, const char *mode) {
    FILE *file = descriptor < 0 ? NULL : fdopen(descriptor, mode);
    if (descriptor >= 0 && !file)
        close(descriptor);
    return file;
}

gl_ledger gl_ledger_open(const char *output) {
    return (gl_ledger){.path = gl_hidden_beside(output, "resume")};
}

gl_status gl_ledger_read_header(gl_ledger *ledger, gl_error *err) {
    /* The user did not name this file, so it must not lead elsewhere, or block as a FIFO would. */
    int flags = O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK;
    ledger->file = ledger->path ? as_stream(open(ledger->path, flags), "r") : NULL;
    if (!ledger->file && ledger->path && errno == EACCES)
        return gl_fail(err, GL_DATA_LOSS, "cannot read %s: %s", ledger->path, strerror(errno));
    if (!ledger->file)
        return GL_OK;
    char first[sizeof FIRST_LINE] = "";
    ledger->is_format_1 = fread(first, 1, strlen(FIRST_LINE), ledger->file) == 0 ||
                          strncmp(first, SIGNATURE, strlen(SIGNATURE)) != 0;
    if (ledger->is_format_1) {
        fseeko(ledger->file, 0, SEEK_SET);
        return GL_OK;
    }
    if (strcmp(first, FIRST_LINE) == 0)
        ledger->identity = json_loadf(ledger->file, JSON_DISABLE_EOF_CHECK, NULL);
    if (!json_is_object(ledger->identity) || fgetc(ledger->file) != '\n')
        return gl_fail(err, GL_DATA_LOSS,
                       "%s is damaged, or from a later release; remove it to resume unchecked",
                       ledger->path);
    ledger->first_entry = ftello(ledger->file);
    return GL_OK;
}

/* Past the end it gives zeros, which count for no result. */
static gl_ledger_entry read_entry(gl_ledger *ledger) {
    gl_ledger_entry entry = {0};
    size_t size = ledger->is_format_1 ? offsetof(gl_ledger_entry, recording) : sizeof entry;
    return ledger->file && fread(&entry, size, 1, ledger->file) == 1 ? entry : (gl_ledger_entry){0};
}

bool gl_ledger_read_entry(gl_ledger *ledger, gl_text result, gl_ledger_entry *entry) {
    *entry = read_entry(ledger);
    return entry->result == gl_checksum(0, result);
}

static void give_up(gl_ledger *ledger) {
    gl_log("cannot write %s: %s; --resume will not be able to check these results", ledger->path,
           strerror(errno));
    close_file(ledger);
}

void gl_ledger_begin(gl_ledger *ledger, const char *identity, uint64_t kept) {
    if (!ledger->path)
        return;
    char *draft = gl_format("%s.new", ledger->path);
    FILE *file = as_stream(gl_create_anew(draft, 0666), "w");
    int header = file ? fprintf(file, FIRST_LINE "%s\n", identity) : 0;
    if (ledger->file)
        fseeko(ledger->file, ledger->first_entry, SEEK_SET);
    for (uint64_t i = 0; file && i < kept; i++) {
        gl_ledger_entry entry = read_entry(ledger);
        fwrite(&entry, sizeof entry, 1, file);
    }
    close_file(ledger);
    ledger->file = file;
    ledger->first_entry = header;
    ledger->next_place = kept + 1;
    if (!file || fflush(file) != 0 || ferror(file) || rename(draft, ledger->path) != 0) {
        give_up(ledger);
        unlink(draft);
        if (kept == 0) /* the old one would name another model for these results */
            unlink(ledger->path);
    }
    free(draft);
}

void gl_ledger_note(gl_ledger *ledger, uint64_t place, gl_ledger_entry entry) {
    if (!ledger->file)
        return;
    if (place != ledger->next_place)
        fseeko(ledger->file, ledger->first_entry + (off_t)((place - 1) * sizeof entry), SEEK_SET);
    fwrite(&entry, sizeof entry, 1, ledger->file);
    ledger->next_place = place + 1;
}

void gl_ledger_flush(gl_ledger *ledger) {
    if (ledger->file && fflush(ledger->file) != 0)
        give_up(ledger);
}

void gl_ledger_close(gl_ledger *ledger) {
    close_file(ledger);
    json_decref(ledger->identity);
    free(ledger->path);
    *ledger = (gl_ledger){0};
}
