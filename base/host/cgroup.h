/* cgroup.h: the limits that control groups put on this process. */
#ifndef GL_BASE_HOST_CGROUP_H
#define GL_BASE_HOST_CGROUP_H
#include <stdint.h>

typedef struct {
    const char *marker; /* precedes the group's path in /proc/self/cgroup */
    const char *mount;  /* below /sys/fs/cgroup */
    uint64_t (*read)(const char *folder);
} gl_cgroup_limit;

/* The least of `most` and what `limits`, which end with {0}, read in this process's groups and
 * their ancestors. /proc and /sys are taken from under `root`. */
uint64_t gl_cgroup_least(const char *root, const gl_cgroup_limit *limits, uint64_t most);
/* The number on the line of a file that starts with `label`, or else `fallback`. */
uint64_t gl_read_labelled(const char *folder, const char *name, const char *label,
                          uint64_t fallback);

#endif
