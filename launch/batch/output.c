#include "launch/batch/output.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/memory.h"

static const double LOCK_SECONDS = 2;

static gl_status cannot_write(const gl_batch_output *output, gl_error *err) {
    return gl_fail(err, GL_DATA_LOSS, "cannot write %s: %s", output->name, strerror(errno));
}

static bool is_same_file(int file, const struct stat *other) {
    struct stat about;
    return fstat(file, &about) == 0 && about.st_dev == other->st_dev &&
           about.st_ino == other->st_ino;
}

gl_status gl_batch_output_open(const char *path, bool overwrite, int input, gl_batch_output *output,
                               gl_error *err) {
    /* A closed pipe or a size limit then fails a write, and we can still stop the workers. */
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    bool is_stdout = !path || strcmp(path, "-") == 0 || strcmp(path, "/dev/stdout") == 0;
    *output = (gl_batch_output){.name = is_stdout ? "standard output" : path, .file = -1};
    struct stat about;
    bool exists = (is_stdout ? fstat(STDOUT_FILENO, &about) : stat(path, &about)) == 0;
    bool has_contents = exists && S_ISREG(about.st_mode);
    if (has_contents && is_same_file(input, &about))
        return gl_fail(err, GL_INVALID_ARGUMENT, "%s is also the input", output->name);
    if (has_contents && !is_stdout && !overwrite)
        return gl_fail(err, GL_FAILED_PRECONDITION, "%s exists; pass --overwrite to replace it",
                       path);
    int flags = has_contents ? O_RDWR : exists ? O_WRONLY : O_WRONLY | O_CREAT | O_EXCL;
    output->file =
        is_stdout ? fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 0) : open(path, flags | O_CLOEXEC, 0666);
    if (output->file < 0)
        return cannot_write(output, err);
    output->created = !is_stdout && !exists;
    output->replaces = !is_stdout && has_contents;
    output->is_named_file = output->created || output->replaces;
    return GL_OK;
}

/* The wait is for a process that has just been killed. A file system without locks passes. */
static bool take_lock(int file) {
    for (double until = gl_seconds() + LOCK_SECONDS;
         flock(file, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK; gl_sleep(0.05))
        if (gl_seconds() > until)
            return false;
    return true;
}

/* Between our opening and our locking, another process may have filled the file, or removed it. */
static bool is_as_opened(const gl_batch_output *output) {
    struct stat named;
    return stat(output->name, &named) == 0 && is_same_file(output->file, &named) &&
           !(output->created && named.st_size > 0);
}

gl_status gl_batch_output_lock(gl_batch_output *output, gl_error *err) {
    if (!output->is_named_file || (take_lock(output->file) && is_as_opened(output)))
        return GL_OK;
    output->created = false; /* it is no longer ours to remove */
    return gl_fail(err, GL_FAILED_PRECONDITION, "another process is writing %s", output->name);
}

gl_status gl_batch_output_write(gl_batch_output *output, gl_text text, gl_error *err) {
    if (output->replaces && (ftruncate(output->file, output->kept_bytes) != 0 ||
                             lseek(output->file, output->kept_bytes, SEEK_SET) < 0))
        return cannot_write(output, err);
    output->created = output->replaces = false;
    while (text.size > 0) {
        ssize_t written = write(output->file, text.bytes, text.size);
        if (written >= 0)
            text = gl_text_slice(text, written, text.size);
        else if (errno == EAGAIN)
            poll(&(struct pollfd){output->file, POLLOUT, 0}, 1, -1);
        else if (errno != EINTR)
            return cannot_write(output, err);
    }
    return GL_OK;
}

char *gl_hidden_beside(const char *path, const char *suffix) {
    char *real = realpath(path, NULL), *slash = real ? strrchr(real, '/') : NULL;
    char *hidden =
        slash ? gl_format("%.*s/.%s.%s", (int)(slash - real), real, slash + 1, suffix) : NULL;
    free(real);
    return hidden;
}

int gl_create_anew(const char *path, mode_t mode) {
    unlink(path);
    return open(path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, mode);
}

/* The draft is locked too, since the lock must hold when it takes the name. */
gl_status gl_batch_output_begin_rewrite(gl_batch_output *output, gl_error *err) {
    char *path = gl_hidden_beside(output->name, "new");
    int draft = path ? gl_create_anew(path, 0600) : -1;
    struct stat old;
    if (draft < 0 || fstat(output->file, &old) != 0) {
        gl_fail(err, GL_DATA_LOSS, "cannot make a new copy of %s beside it: %s", output->name,
                strerror(errno));
        free(path);
        return GL_DATA_LOSS;
    }
    /* The group's rights must not pass to another group. */
    bool same_group =
        fchown(draft, old.st_uid, old.st_gid) == 0 || fchown(draft, (uid_t)-1, old.st_gid) == 0;
    fchmod(draft, old.st_mode & (same_group ? ACCESSPERMS : S_IRWXU | S_IRWXO));
    take_lock(draft);
    output->draft_path = path;
    output->old_file = output->file;
    output->file = draft;
    output->replaces = false;
    return GL_OK;
}

gl_status gl_batch_output_copy(gl_batch_output *output, off_t start, off_t end, gl_error *err) {
    char block[1 << 16];
    for (ssize_t got; start < end; start += got) {
        got = pread(output->old_file, block, GL_MIN(sizeof block, (size_t)(end - start)), start);
        if (got <= 0)
            return gl_fail(err, GL_DATA_LOSS, "cannot read %s: %s", output->name,
                           got ? strerror(errno) : "it has become shorter");
        GL_TRY(gl_batch_output_write(output, (gl_text){block, (size_t)got}, err));
    }
    return GL_OK;
}

static void forget_old_file(gl_batch_output *output) {
    close(output->old_file);
    free(output->draft_path);
    output->draft_path = NULL;
}

gl_status gl_batch_output_end_rewrite(gl_batch_output *output, gl_error *err) {
    char *real = realpath(output->name, NULL);
    bool renamed = real && fsync(output->file) == 0 && rename(output->draft_path, real) == 0;
    gl_status status = renamed ? GL_OK : cannot_write(output, err);
    free(real);
    if (renamed)
        forget_old_file(output);
    return status;
}

gl_status gl_batch_output_close(gl_batch_output *output, gl_error *err) {
    if (output->draft_path) {
        unlink(output->draft_path);
        forget_old_file(output);
    }
    if (output->created) /* while any lock is still held */
        unlink(output->name);
    /* A network file system may report a full disk only now. */
    gl_status status =
        output->file < 0 || close(output->file) == 0 ? GL_OK : cannot_write(output, err);
    *output = (gl_batch_output){.file = -1};
    return status;
}
