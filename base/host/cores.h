/* cores.h: how many cores this process can keep busy. */
#ifndef GL_BASE_HOST_CORES_H
#define GL_BASE_HOST_CORES_H
#include <stdint.h>

/* Counts the cores that it may run on, or fewer under a container's CPU quota, and at least 1. */
uint32_t gl_host_cores(void);
/* The quota alone, rounded up, or UINT64_MAX. /proc and /sys are taken from under `root`. */
uint64_t gl_host_core_quota(const char *root);

#endif
