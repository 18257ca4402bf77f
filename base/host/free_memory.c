#include "base/host/free_memory.h"

#include <unistd.h>

#include "base/host/cgroup.h"
#include "base/memory.h"

static uint64_t room_in(const char *folder, const char *limit_file, const char *usage_file,
                        const char *active_cache, const char *inactive_cache) {
    uint64_t limit = gl_read_labelled(folder, limit_file, "", UINT64_MAX);
    uint64_t usage = gl_read_labelled(folder, usage_file, "", 0);
    uint64_t cache = gl_read_labelled(folder, "memory.stat", active_cache, 0) +
                     gl_read_labelled(folder, "memory.stat", inactive_cache, 0);
    return limit - GL_MIN(limit, usage - GL_MIN(usage, cache));
}

static uint64_t room_v1(const char *folder) {
    return room_in(folder, "memory.limit_in_bytes", "memory.usage_in_bytes", "total_active_file ",
                   "total_inactive_file ");
}

static uint64_t room_v2(const char *folder) {
    return room_in(folder, "memory.max", "memory.current", "active_file ", "inactive_file ");
}

uint64_t gl_host_free_bytes_under(const char *root) {
    static const gl_cgroup_limit limits[] = {
        {"0::", "", room_v2}, {":memory:", "/memory", room_v1}, {0}};
    uint64_t unused = (uint64_t)sysconf(_SC_AVPHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
    return gl_cgroup_least(
        root, limits,
        1024 * gl_read_labelled(root, "proc/meminfo", "MemAvailable:", unused / 1024));
}

uint64_t gl_host_free_bytes(void) {
    return gl_host_free_bytes_under("");
}
