/* gramline-grammar: holds the vocabulary, and forks a process for each grammar, which compiles it
 * and then computes its masks. XGrammar recurses and cannot be interrupted, so only a process can
 * be held to limits. Its standard input is the coordinator's socket; see protocol.h. */
#include <fcntl.h>
#include <malloc.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <time.h>
#include <unistd.h>

#include "base/memory.h"
#include "coordinator/grammar/process/xgrammar.h"

/* Every request of a step waits for its masks. So a grammar earns processor time with each row, by
 * the size of the vocabulary, and ends if it spends more. It can save up a part of the time that it
 * had for compiling. */
static const double LEAST_ROW_SECONDS = 2e-3, ROW_SECONDS_A_TOKEN = 1e-7, SAVED_PART = 0.05;

static gl_compiled_message too_slow = {.error.status = GL_INVALID_ARGUMENT};

static void *receive_new(size_t size) {
    char *bytes = calloc(size + 1, 1);
    if (!bytes || (size > 0 && recv(STDIN_FILENO, bytes, size, MSG_WAITALL) != (ssize_t)size))
        _exit(EXIT_SUCCESS);
    return bytes;
}

static char *receive_sized(uint64_t *size) {
    if (recv(STDIN_FILENO, size, sizeof *size, MSG_WAITALL) != sizeof *size)
        _exit(EXIT_SUCCESS);
    return receive_new(*size);
}

static void reply(const void *bytes, size_t size) {
    for (ssize_t sent; size > 0; bytes = (const char *)bytes + sent, size -= sent)
        if ((sent = send(STDIN_FILENO, bytes, size, MSG_NOSIGNAL)) <= 0)
            _exit(EXIT_SUCCESS);
}

static void set_timer(double seconds) {
    long micros = (long)(seconds * 1e6) + 1;
    setitimer(ITIMER_PROF, &(struct itimerval){.it_value = {micros / 1000000, micros % 1000000}},
              NULL);
}

static double processor_seconds(void) {
    return (double)clock() / CLOCKS_PER_SEC;
}

static void report_too_slow(int signal_number) {
    (void)signal_number;
    reply(&too_slow, sizeof too_slow);
    _exit(EXIT_SUCCESS);
}

static bool limit(int resource, rlim_t most) {
    struct rlimit old;
    return getrlimit(resource, &old) == 0 &&
           (old.rlim_cur < most || setrlimit(resource, &(struct rlimit){most, most}) == 0);
}

/* The limit of memory counts from what the vocabulary takes. */
static bool confine(int socket) {
    char pages[32] = "";
    int sizes = open("/proc/self/statm", O_RDONLY), nothing = open("/dev/null", O_WRONLY);
    if (read(sizes, pages, sizeof pages - 1) <= 0 || dup2(socket, STDIN_FILENO) < 0 ||
        dup2(nothing, STDOUT_FILENO) < 0 || dup2(nothing, STDERR_FILENO) < 0)
        return false;
    close(socket);
    sigset_t timer;
    sigemptyset(&timer);
    sigaddset(&timer, SIGPROF);
    sigprocmask(SIG_UNBLOCK, &timer, NULL);
    return prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && limit(RLIMIT_CORE, 0) &&
           limit(RLIMIT_NOFILE, 0) && limit(RLIMIT_STACK, 8 << 20) &&
           limit(RLIMIT_AS, strtoull(pages, NULL, 10) * getpagesize() + GL_GRAMMAR_MEMORY);
}

/* The process may run until it has used *allowed seconds of processor time in all. */
static void answer_queries(uint32_t vocab, double most_saved, double *allowed) {
    uint32_t words = GL_CEIL_DIV(vocab, 32);
    double row_seconds = GL_MAX(LEAST_ROW_SECONDS, vocab * ROW_SECONDS_A_TOKEN);
    uint64_t size;
    char *queries = receive_sized(&size);
    for (char *at = queries; at < queries + size;) {
        gl_query_message query;
        memcpy(&query, at, sizeof query);
        at += sizeof query;
        size_t bytes = (size_t)query.rows * (1 + words) * sizeof(uint32_t);
        uint32_t *rows = calloc(bytes + sizeof *rows, 1);
        if (!rows)
            _exit(EXIT_FAILURE);
        double used = processor_seconds();
        *allowed = GL_MIN(*allowed + query.rows * row_seconds, used + most_saved);
        if (*allowed <= used)
            _exit(EXIT_FAILURE);
        set_timer(*allowed - used);
        gl_xgrammar_answer(query, (const int32_t *)at, words, rows);
        reply(rows, bytes);
        free(rows);
        at += (query.fresh + GL_MAX(query.rows, 1) - 1) * sizeof(int32_t);
    }
    free(queries);
}

static _Noreturn void serve_grammar(int socket, gl_vocabulary_message vocabulary) {
    if (!confine(socket))
        _exit(EXIT_FAILURE);
    double seconds = vocabulary.compile_milliseconds / 1e3;
    snprintf(too_slow.error.message, sizeof too_slow.error.message,
             "it is too slow: compiling it takes over %g s", seconds);
    char *format = receive_sized(&(uint64_t){0});
    sigaction(SIGPROF, &(struct sigaction){.sa_handler = report_too_slow}, NULL);
    set_timer(seconds);
    gl_compiled_message compiled = gl_xgrammar_compile(format);
    set_timer(seconds);
    signal(SIGPROF, SIG_DFL);
    free(format);
    malloc_trim(0); /* The cache counts only the grammar, and not what compiling it took. */
    reply(&compiled, sizeof compiled);
    for (double allowed = processor_seconds() + SAVED_PART * seconds;;)
        answer_queries(vocabulary.tokens, SAVED_PART * seconds, &allowed);
}

/* Returns -1 once the coordinator has gone. */
static int receive_socket(void) {
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
    struct msghdr message = {.msg_iov = &(struct iovec){&(char){0}, 1},
                             .msg_iovlen = 1,
                             .msg_control = control,
                             .msg_controllen = sizeof control};
    int socket = -1;
    if (recvmsg(STDIN_FILENO, &message, 0) == 1 && CMSG_FIRSTHDR(&message))
        memcpy(&socket, CMSG_DATA(CMSG_FIRSTHDR(&message)), sizeof socket);
    return socket;
}

int main(void) {
    gl_vocabulary_message vocabulary;
    if (recv(STDIN_FILENO, &vocabulary, sizeof vocabulary, MSG_WAITALL) != sizeof vocabulary) {
        fputs("only gramline runs gramline-grammar\n", stderr);
        return 2;
    }
    syscall(SYS_close_range, STDERR_FILENO + 1, ~0U, 0);
    uint32_t *sizes = receive_new(vocabulary.tokens * sizeof *sizes);
    size_t total = 0;
    for (uint32_t id = 0; id < vocabulary.tokens; id++)
        total += sizes[id];
    char *bytes = receive_new(total);
    bool loaded = gl_xgrammar_load_vocabulary(vocabulary.tokens, sizes, bytes);
    free(bytes);
    free(sizes);
    if (!loaded)
        return EXIT_FAILURE;
    signal(SIGCHLD, SIG_IGN); /* so that no child is left a zombie */
    for (int socket; (socket = receive_socket()) >= 0; close(socket))
        if (fork() == 0)
            serve_grammar(socket, vocabulary);
    return EXIT_SUCCESS;
}
