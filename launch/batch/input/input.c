#include "launch/batch/input/input.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/memory.h"
#include "launch/batch/input/parser.h"
#include "launch/batch/input/utf16.h"

struct gl_batch_input {
    const char *name;
    int file, interrupt;
    char block[1 << 16];
    gl_utf16 decoder;
    gl_text unread; /* of the decoded block */
    gl_record_reader records;
    gl_record last_record;
    uint64_t last_line, count;
    gl_line_format last_format;
    bool at_end;
};

gl_status gl_batch_input_open(const char *path, gl_batch_input **out, gl_error *err) {
    bool is_stdin = strcmp(path, "-") == 0;
    gl_batch_input *input = gl_alloc(1, sizeof *input);
    input->name = is_stdin ? "standard input" : path;
    input->file =
        is_stdin ? fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0) : open(path, O_RDONLY | O_CLOEXEC);
    input->interrupt = input->file < 0 ? -1 : eventfd(0, EFD_CLOEXEC);
    struct stat about;
    bool opened = input->interrupt >= 0 && fstat(input->file, &about) == 0;
    if (opened && !S_ISDIR(about.st_mode)) {
        *out = input;
        return GL_OK;
    }
    gl_fail(err, GL_INVALID_ARGUMENT, "cannot read %s: %s", input->name,
            strerror(opened ? EISDIR : errno));
    gl_batch_input_close(input);
    *out = NULL;
    return GL_INVALID_ARGUMENT;
}

void gl_batch_input_close(gl_batch_input *input) {
    if (!input)
        return;
    if (input->file >= 0)
        close(input->file);
    if (input->interrupt >= 0)
        close(input->interrupt);
    gl_utf16_clear(&input->decoder);
    free(input->records.text.bytes);
    free(input);
}

int gl_batch_input_descriptor(const gl_batch_input *input) {
    return input->file;
}

void gl_batch_input_interrupt(gl_batch_input *input) {
    eventfd_write(input->interrupt, 1);
}

/* Returns GL_INPUT_LINE to go on, whether or not it got any text. */
static gl_input_event read_block(gl_batch_input *input, bool wait, gl_error *err) {
    struct pollfd sources[] = {{input->file, POLLIN, 0}, {input->interrupt, POLLIN, 0}};
    int ready = poll(sources, GL_COUNT(sources), wait ? -1 : 0);
    if (ready == 0)
        return GL_INPUT_PAUSED;
    if (sources[1].revents) {
        gl_fail(err, GL_CANCELLED, "stopped reading %s after line %" PRIu64, input->name,
                input->last_line);
        return GL_INPUT_FAILED;
    }
    ssize_t got = ready < 0 ? -1 : read(input->file, input->block, sizeof input->block);
    if (got < 0 && (errno == EINTR || errno == EAGAIN))
        return GL_INPUT_LINE;
    input->at_end = got == 0;
    gl_status status =
        got < 0 ? gl_fail(err, GL_DATA_LOSS, "%s", strerror(errno))
                : gl_utf16_push(&input->decoder, (gl_text){input->block, got}, &input->unread, err);
    if (status == GL_OK)
        return GL_INPUT_LINE;
    gl_fail_within(err, "cannot read %s", input->name);
    return GL_INPUT_FAILED;
}

static gl_input_event read_record(gl_batch_input *input, bool wait, gl_record *record,
                                  gl_error *err) {
    gl_input_event event = GL_INPUT_LINE;
    while (event == GL_INPUT_LINE &&
           !gl_record_reader_next(&input->records, &input->unread, record)) {
        if (input->at_end)
            return gl_record_reader_finish(&input->records, record) ? GL_INPUT_LINE
                                                                    : GL_INPUT_ENDED;
        event = read_block(input, wait, err);
    }
    return event;
}

gl_input_event gl_batch_input_next(gl_batch_input *input, bool wait, gl_batch_line *line,
                                   gl_error *err) {
    gl_input_event event = read_record(input, wait, &input->last_record, err);
    if (event == GL_INPUT_LINE) {
        *line = gl_batch_parse(&input->last_record, input->last_format);
        line->place = ++input->count;
        input->last_line = line->number;
        input->last_format = line->format;
    }
    return event;
}

gl_record gl_batch_input_last_record(const gl_batch_input *input) {
    return input->last_record;
}
