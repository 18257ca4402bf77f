/* gramline-decode: turns recordings into samples, one at a time, for the coordinator that started
 * it. Its standard input is their socket. */
#include <fcntl.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <unistd.h>

#include "base/log.h"
#include "coordinator/audio/decoder/link.h"
#include "coordinator/audio/decoder/track.h"

/* These bound a file's processor time. Real recordings decode far faster than real time. */
enum { LEAST_SECONDS = 30, SLOWEST_TIMES_REAL_TIME = 20 };

#ifdef __SANITIZE_ADDRESS__
/* The sanitizer's store of freed blocks counts towards the limit of memory. */
const char *__asan_default_options(void) {
    return "quarantine_size_mb=16:allocator_may_return_null=1";
}
#endif

static bool lower_limit(int resource, rlim_t most) {
    struct rlimit limit;
    return getrlimit(resource, &limit) == 0 &&
           (limit.rlim_cur < most || setrlimit(resource, &(struct rlimit){most, most}) == 0);
}

/* The limit counts from what the libraries have mapped. */
static bool limit_memory(void) {
    char pages[32] = "";
    int file = open("/proc/self/statm", O_RDONLY);
    return read(file, pages, sizeof pages - 1) > 0 &&
           lower_limit(RLIMIT_AS, strtoull(pages, NULL, 10) * getpagesize() + GL_DECODER_MEMORY);
}

/* With no descriptor to spare, nothing in a file can make it open a path or a connection. */
static bool confine(void) {
    int nothing = open("/dev/null", O_WRONLY);
    if (!limit_memory() || !lower_limit(RLIMIT_CORE, 0) || dup2(nothing, STDOUT_FILENO) < 0 ||
        dup2(nothing, STDERR_FILENO) < 0)
        return false;
    syscall(SYS_close_range, STDERR_FILENO + 1, ~0U, 0);
    sigset_t timer;
    sigemptyset(&timer);
    sigaddset(&timer, SIGPROF);
    sigprocmask(SIG_UNBLOCK, &timer, NULL);
    return lower_limit(RLIMIT_NOFILE, 0);
}

/* A quiet recording takes two passes, of which the first only finds its peak. */
static gl_status decode(gl_decoder_request request, gl_audio_times *times, gl_error *err) {
    gl_status status;
    float peak = 0;
    do {
        gl_sound *sound = gl_sound_create(request.most_seconds, peak);
        status = request.bytes > 0 ? gl_track_decode(request.bytes, sound, err) : GL_OK;
        if (status == GL_OK)
            status = gl_sound_finish(sound, times, err);
        peak = gl_sound_restart_peak(sound);
        gl_sound_destroy(sound);
    } while (peak > 0);
    return status;
}

int main(void) {
    struct stat about;
    if (fstat(STDIN_FILENO, &about) != 0 || !S_ISSOCK(about.st_mode)) {
        gl_log("only gramline runs gramline-decode");
        return 2;
    }
    if (!confine()) {
        perror("gramline-decode cannot set its limits");
        return EXIT_FAILURE;
    }
    gl_link_send((gl_decoder_message){.kind = GL_DECODER_READY}, NULL, 0);
    for (;;) {
        gl_decoder_request request;
        gl_link_receive(&request, sizeof request);
        time_t allowed = LEAST_SECONDS + (time_t)(request.most_seconds / SLOWEST_TIMES_REAL_TIME);
        setitimer(ITIMER_PROF, &(struct itimerval){.it_value.tv_sec = allowed}, NULL);
        gl_decoder_result result = {0};
        result.error.status = decode(request, &result.times, &result.error);
        gl_link_send((gl_decoder_message){.kind = GL_DECODER_DONE}, &result, sizeof result);
    }
}
