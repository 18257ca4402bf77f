#include "launch/job/session_folder.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "base/memory.h"

/* mpirun writes a few small files. A folder is locked within moments of being made. */
enum { NEEDED_BYTES = 256 << 10, UNLOCKED_SECONDS = 5, OPEN_FOLDERS = 8 };

/* The host is in the name because a lock on a shared TMPDIR may not be seen from another. */
static char *make_prefix(void) {
    char host[HOST_NAME_MAX + 1] = "";
    gethostname(host, sizeof host);
    return gl_format("gramline-mpirun.%s.", host);
}

static bool is_session_name(const char *name) {
    char *prefix = make_prefix();
    bool is_one = strncmp(name, prefix, strlen(prefix)) == 0 &&
                  strlen(name) == strlen(prefix) + strlen("XXXXXX");
    free(prefix);
    return is_one;
}

static int remove_entry(const char *path, const struct stat *about, int kind, struct FTW *place) {
    (void)about, (void)kind, (void)place;
    remove(path);
    return 0;
}

static void remove_tree(const char *path) {
    nftw(path, remove_entry, OPEN_FOLDERS, FTW_DEPTH | FTW_PHYS | FTW_MOUNT);
}

static void remove_if_abandoned(const char *parent, const char *name) {
    char *path = gl_format("%s/%s", parent, name);
    int folder = open(path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    struct stat about;
    if (folder >= 0 && fstat(folder, &about) == 0 && about.st_uid == geteuid() &&
        time(NULL) - about.st_mtime > UNLOCKED_SECONDS && flock(folder, LOCK_EX | LOCK_NB) == 0)
        remove_tree(path);
    if (folder >= 0)
        close(folder);
    free(path);
}

static void remove_abandoned(const char *parent) {
    DIR *list = opendir(parent);
    for (const struct dirent *entry; list && (entry = readdir(list));)
        if (is_session_name(entry->d_name))
            remove_if_abandoned(parent, entry->d_name);
    if (list)
        closedir(list);
}

/* Returns an errno. mpirun itself would crash, or report something else. */
static int try_writing(int folder) {
    int file = openat(folder, "room", O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    if (file < 0)
        return errno;
    int cause = posix_fallocate(file, 0, NEEDED_BYTES);
    close(file);
    unlinkat(folder, "room", 0);
    return cause;
}

gl_status gl_session_folder_make(gl_session_folder *folder, gl_error *err) {
    const char *parent = getenv("TMPDIR");
    parent = parent && *parent ? parent : "/tmp";
    mkdir(parent, 0700); /* as mpirun would */
    remove_abandoned(parent);
    char *prefix = make_prefix();
    *folder = (gl_session_folder){gl_format("%s/%sXXXXXX", parent, prefix), -1};
    free(prefix);
    if (mkdtemp(folder->path))
        folder->lock = open(folder->path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    int cause = folder->lock < 0 ? errno : try_writing(folder->lock);
    if (cause == 0) {
        flock(folder->lock, LOCK_SH);
        return GL_OK;
    }
    gl_session_folder_remove(folder);
    return gl_fail(err, GL_RESOURCE_EXHAUSTED,
                   "mpirun cannot keep its files in %s: %s; make room there, or set TMPDIR", parent,
                   strerror(cause));
}

void gl_session_folder_remove(gl_session_folder *folder) {
    if (!folder->path)
        return;
    if (folder->lock >= 0) {
        remove_tree(folder->path);
        close(folder->lock);
    }
    free(folder->path);
    *folder = (gl_session_folder){0};
}

void gl_session_folder_remove_own(void) {
    const char *path = getenv("TMPDIR"), *slash = path ? strrchr(path, '/') : NULL;
    if (slash && is_session_name(slash + 1))
        remove_tree(path);
}
