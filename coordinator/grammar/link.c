#include "coordinator/grammar/link.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/host/installed.h"
#include "base/memory.h"
#include "coordinator/grammar/protocol.h"

#define PROGRAM "gramline-grammar"

enum { WAIT_MILLISECONDS = 100, START_SECONDS = 60, COMPILE_MILLISECONDS = 10000 };

/* It counts its waits and reads no clock, so that it does not blame the other end after this
 * process has been suspended. */
static bool transfer(int socket, short way, char *at, size_t size, uint32_t seconds) {
    uint32_t waits_left = seconds * 1000 / WAIT_MILLISECONDS;
    for (char *end = at + size; at < end;) {
        ssize_t moved = way == POLLIN ? recv(socket, at, end - at, MSG_DONTWAIT)
                                      : send(socket, at, end - at, MSG_DONTWAIT | MSG_NOSIGNAL);
        if (moved > 0)
            at += moved;
        else if (moved == 0 || errno != EAGAIN ||
                 (poll(&(struct pollfd){socket, way, 0}, 1, WAIT_MILLISECONDS) == 0 &&
                  --waits_left == 0))
            return false;
    }
    return true;
}

bool gl_grammar_send(int socket, const void *bytes, size_t size, uint32_t seconds) {
    return transfer(socket, POLLOUT, (char *)bytes, size, seconds);
}

bool gl_grammar_receive(int socket, void *bytes, size_t size, uint32_t seconds) {
    return transfer(socket, POLLIN, bytes, size, seconds);
}

/* One piece wakes the process once. */
bool gl_grammar_send_sized(int socket, gl_text text, uint32_t seconds) {
    gl_text_buffer message = {0};
    gl_text_append(&message, (gl_text){(char *)&(uint64_t){text.size}, sizeof(uint64_t)});
    gl_text_append(&message, text);
    bool sent = gl_grammar_send(socket, message.bytes, message.size, seconds);
    free(message.bytes);
    return sent;
}

bool gl_grammar_is_readable(int socket, int milliseconds) {
    return poll(&(struct pollfd){socket, POLLIN, 0}, 1, milliseconds) > 0;
}

void gl_grammar_parent_stop(gl_grammar_parent *parent) {
    if (!parent->pid)
        return;
    kill(parent->pid, SIGKILL);
    while (waitpid(parent->pid, NULL, 0) < 0 && errno == EINTR)
        continue;
    close(parent->socket);
    parent->pid = 0;
}

/* Returns an errno. Signals are blocked, so that masks go on coming while the server drains. */
static int spawn(char *path, gl_grammar_parent *parent) {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0)
        return errno;
    posix_spawn_file_actions_t files;
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_adddup2(&files, ends[1], STDIN_FILENO);
    sigset_t all;
    sigfillset(&all);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &all);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);
    int cause =
        posix_spawn(&parent->pid, path, &files, &attributes, (char *[]){path, NULL}, environ);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&files);
    close(ends[1]);
    parent->socket = ends[0];
    if (cause) {
        close(ends[0]);
        parent->pid = 0;
    }
    return cause;
}

/* Special tokens go by their spelling too, since a tag may be one. */
static bool send_vocabulary(const gl_grammar_parent *parent) {
    const char *for_tests = getenv("GRAMLINE_GRAMMAR_MILLISECONDS");
    gl_vocabulary_message head = {parent->vocab, for_tests ? (uint32_t)strtoul(for_tests, NULL, 10)
                                                           : COMPILE_MILLISECONDS};
    uint32_t *sizes = gl_alloc(parent->vocab, sizeof *sizes);
    gl_text_buffer bytes = {0};
    for (int32_t id = 0; id < (int32_t)parent->vocab; id++) {
        gl_text token = gl_tokenizer_token(parent->tokenizer, id);
        if (token.size == 0)
            token = gl_tokenizer_special_token(parent->tokenizer, id);
        sizes[id] = (uint32_t)token.size;
        if (token.size > 0)
            gl_text_append(&bytes, token);
    }
    bool sent =
        gl_grammar_send(parent->socket, &head, sizeof head, START_SECONDS) &&
        gl_grammar_send(parent->socket, sizes, parent->vocab * sizeof *sizes, START_SECONDS) &&
        gl_grammar_send(parent->socket, bytes.bytes, bytes.size, START_SECONDS);
    free(bytes.bytes);
    free(sizes);
    return sent;
}

static gl_status start(gl_grammar_parent *parent, gl_error *err) {
    if (parent->pid && !gl_grammar_is_readable(parent->socket, 0))
        return GL_OK;
    gl_grammar_parent_stop(parent); /* one that is readable has been killed */
    char *path = gl_find_from_program(PROGRAM);
    if (!path)
        path = gl_find_from_program(GL_INSTALLED_MODULES PROGRAM);
    if (!path)
        return gl_fail(err, GL_FAILED_PRECONDITION,
                       "it needs " PROGRAM ", which is neither beside this program nor in "
                       "its " GL_INSTALLED_MODULES);
    int cause = spawn(path, parent);
    free(path);
    if (cause)
        return gl_fail(err, GL_INTERNAL, "cannot start " PROGRAM ": %s", strerror(cause));
    if (send_vocabulary(parent))
        return GL_OK;
    gl_grammar_parent_stop(parent);
    return gl_fail(err, GL_INTERNAL, PROGRAM " did not take the vocabulary");
}

static gl_status pass_socket(const gl_grammar_parent *parent, int socket, gl_error *err) {
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof socket)] = {0};
    struct msghdr message = {.msg_iov = &(struct iovec){&(char){0}, 1},
                             .msg_iovlen = 1,
                             .msg_control = control,
                             .msg_controllen = sizeof control};
    struct cmsghdr *header = CMSG_FIRSTHDR(&message);
    *header = (struct cmsghdr){
        .cmsg_len = CMSG_LEN(sizeof socket), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    memcpy(CMSG_DATA(header), &socket, sizeof socket);
    poll(&(struct pollfd){parent->socket, POLLOUT, 0}, 1, START_SECONDS * 1000);
    if (sendmsg(parent->socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL) != 1)
        return gl_fail(err, GL_INTERNAL, "cannot reach " PROGRAM ": %s", strerror(errno));
    return GL_OK;
}

gl_status gl_grammar_fork(gl_grammar_parent *parent, int *socket, gl_error *err) {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0)
        return gl_fail(err, GL_RESOURCE_EXHAUSTED, "cannot open a socket: %s", strerror(errno));
    pthread_mutex_lock(&parent->lock);
    gl_status status = start(parent, err);
    if (status == GL_OK)
        status = pass_socket(parent, ends[1], err);
    pthread_mutex_unlock(&parent->lock);
    close(ends[1]);
    if (status == GL_OK)
        *socket = ends[0];
    else
        close(ends[0]);
    return status;
}
