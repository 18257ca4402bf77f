/* free_memory.h: how much memory this process could still use. */
#ifndef GL_BASE_HOST_FREE_MEMORY_H
#define GL_BASE_HOST_FREE_MEMORY_H
#include <stdint.h>

/* The least of MemAvailable and the room under each limit of this process's control groups
 * (versions 1 and 2). File cache counts as free. */
uint64_t gl_host_free_bytes(void);
/* The same, with /proc and /sys taken from under `root`. */
uint64_t gl_host_free_bytes_under(const char *root);

#endif
