#include "base/host/cores.h"

#include <sched.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/host/cgroup.h"
#include "base/memory.h"

static uint64_t cores_of(uint64_t quota, uint64_t period) {
    return quota > 0 && quota < UINT64_MAX && period > 0 ? GL_CEIL_DIV(quota, period) : UINT64_MAX;
}

/* No quota is -1, which reads as UINT64_MAX. */
static uint64_t quota_v1(const char *folder) {
    return cores_of(gl_read_labelled(folder, "cpu.cfs_quota_us", "", 0),
                    gl_read_labelled(folder, "cpu.cfs_period_us", "", 0));
}

/* The file reads "QUOTA PERIOD", and no quota is "max". */
static uint64_t quota_v2(const char *folder) {
    uint64_t quota = gl_read_labelled(folder, "cpu.max", "", 0);
    char *label = gl_format("%llu ", (unsigned long long)quota);
    uint64_t period = gl_read_labelled(folder, "cpu.max", label, 0);
    free(label);
    return cores_of(quota, period);
}

uint64_t gl_host_core_quota(const char *root) {
    static const gl_cgroup_limit limits[] = {{"0::", "", quota_v2},
                                             {":cpu:", "/cpu", quota_v1},
                                             {":cpu,cpuacct:", "/cpu", quota_v1},
                                             {0}};
    return gl_cgroup_least(root, limits, UINT64_MAX);
}

uint32_t gl_host_cores(void) {
    cpu_set_t allowed;
    long cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                     ? CPU_COUNT(&allowed)
                     : sysconf(_SC_NPROCESSORS_ONLN);
    uint64_t quota = gl_host_core_quota("");
    return (uint32_t)GL_MIN((uint64_t)cores, quota);
}
