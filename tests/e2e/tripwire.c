/* tripwire.c: preloaded into workers, it makes certain prompts harmful. After four of the token
 * MARK, the next token says what becomes of the thread that receives them.
 * KILL_ONCE does so only to the one that removes the file TRIPWIRE_FUSE.
 * TRIPWIRE_HANG_IN names a call in which a starting worker hangs. */
#include <dlfcn.h>
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

enum { MARK = 13, KILL = 1, HANG = 2, DAWDLE = 3, KILL_ONCE = 4 };
enum { DAWDLE_MICROSECONDS = 1500000 };

static int has_prompt(const void *bytes, ssize_t size, int32_t action) {
    const int32_t tokens[] = {MARK, MARK, MARK, MARK, action};
    return size > 0 && memmem(bytes, (size_t)size, tokens, sizeof tokens);
}

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): glibc's are reserved
ssize_t recv(int socket, void *bytes, size_t room, int flags) {
    ssize_t (*real)(int, void *, size_t, int) = dlsym(RTLD_NEXT, "recv");
    ssize_t size = real(socket, bytes, room, flags);
    const char *fuse = has_prompt(bytes, size, KILL_ONCE) ? getenv("TRIPWIRE_FUSE") : NULL;
    if (has_prompt(bytes, size, KILL) || (fuse && unlink(fuse) == 0))
        raise(SIGKILL);
    while (has_prompt(bytes, size, HANG))
        pause();
    if (has_prompt(bytes, size, DAWDLE))
        usleep(DAWDLE_MICROSECONDS);
    return size;
}

static void hang_if_named(const char *call) {
    const char *named = getenv("TRIPWIRE_HANG_IN");
    while (named && strcmp(named, call) == 0 && getenv("GRAMLINE_TICKET"))
        pause();
}

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): glibc's are reserved
ssize_t pread(int file, void *bytes, size_t size, off_t offset) {
    ssize_t (*real)(int, void *, size_t, off_t) = dlsym(RTLD_NEXT, "pread");
    hang_if_named("pread");
    return real(file, bytes, size, offset);
}
