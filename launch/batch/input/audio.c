#include "launch/batch/input/audio.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/digest.h"
#include "base/memory.h"

static gl_status too_large(gl_error *err) {
    return gl_fail(err, GL_INVALID_ARGUMENT,
                   "it is larger than the limit of %d MiB; save it as FLAC, or as 16 kHz mono",
                   GL_MAX_AUDIO_BYTES >> 20);
}

static gl_status system_fault(gl_error *err) {
    return gl_fail(err, GL_INVALID_ARGUMENT, "%s", strerror(errno));
}

static gl_status read_all(int file, bool may_be_pipe, ProtobufCBinaryData *out, gl_error *err) {
    struct stat about;
    if (file < 0 || fstat(file, &about) != 0)
        return system_fault(err);
    if (!S_ISREG(about.st_mode) && !may_be_pipe)
        return gl_fail(err, GL_INVALID_ARGUMENT, "it is not a regular file");
    if (about.st_size > GL_MAX_AUDIO_BYTES)
        return too_large(err);
    for (size_t room = 0; out->len <= GL_MAX_AUDIO_BYTES;) {
        if (out->len == room) {
            room = GL_MIN(GL_MAX(2 * room, (size_t)about.st_size), GL_MAX_AUDIO_BYTES) + 1;
            out->data = gl_resize(out->data, room, 1);
        }
        ssize_t got = read(file, out->data + out->len, room - out->len);
        if (got == 0)
            return GL_OK;
        if (got < 0 && errno != EINTR)
            return system_fault(err);
        out->len += (size_t)GL_MAX(got, 0);
    }
    return too_large(err);
}

/* Closes `file`, which is what opening `name` gave. */
static gl_status read_opened(int file, const char *name, bool may_be_pipe, ProtobufCBinaryData *out,
                             gl_error *err) {
    *out = (ProtobufCBinaryData){0};
    gl_status status = read_all(file, may_be_pipe, out, err);
    if (file >= 0)
        close(file);
    if (status == GL_OK)
        return GL_OK;
    free(out->data);
    *out = (ProtobufCBinaryData){0};
    size_t size = strlen(name), hidden = size > 300 ? size - 300 : 0; /* the cause must fit */
    return gl_fail_within(err, "cannot read %s%s", hidden ? "..." : "", name + hidden);
}

gl_status gl_read_recording(const char *path, ProtobufCBinaryData *out, gl_error *err) {
    if (strcmp(path, "-") == 0)
        return read_opened(fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0), "standard input", true, out,
                           err);
    return read_opened(open(path, O_RDONLY | O_CLOEXEC), path, true, out, err);
}

/* The bytes of the batch's path that name its folder. */
static int folder_size(const char *batch_path) {
    const char *slash = strrchr(batch_path, '/');
    struct stat about;
    bool has_folder = slash && strcmp(batch_path, "/dev/stdin") != 0 &&
                      stat(batch_path, &about) == 0 && S_ISREG(about.st_mode);
    return has_folder ? (int)(slash - batch_path) + 1 : 0;
}

static gl_status load(gl_api_request *request, const char *batch_path, gl_error *err) {
    if (!request->audio_set_case)
        return GL_OK;
    ProtobufCBinaryData name = request->audio;
    if (name.len == 0 || name.len >= PATH_MAX || memchr(name.data, 0, name.len))
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "audio must be the path of a file, of 1 to %d bytes with no NUL",
                       PATH_MAX - 1);
    char *path = gl_format("%.*s%.*s", name.data[0] == '/' ? 0 : folder_size(batch_path),
                           batch_path, (int)name.len, (const char *)name.data);
    free(name.data);
    /* Opening a pipe would otherwise wait for its writer, and hold up the whole batch. */
    int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
    gl_status status = read_opened(file, path, false, &request->audio, err);
    free(path);
    return status == GL_OK ? GL_OK : gl_fail_within(err, "audio");
}

void gl_batch_audio_load(gl_batch_line *line, const char *batch_path) {
    for (uint32_t i = 0; i < line->request_count; i++) {
        gl_error fault;
        if (load(line->requests[i], batch_path, &fault) != GL_OK) {
            gl_batch_line_break(line, fault.message);
        } else if (line->requests[i]->audio_set_case) {
            ProtobufCBinaryData audio = line->requests[i]->audio;
            line->recording = gl_digest_bytes(line->recording, audio.data, audio.len) | 1;
        }
    }
}
