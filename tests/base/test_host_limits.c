#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/host/cores.h"
#include "base/host/free_memory.h"
#include "base/memory.h"

static void put(const char *root, const char *name, const char *text) {
    char *path = gl_format("%s/%s", root, name);
    for (char *slash = path + strlen(root); (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        mkdir(path, 0700);
        *slash = '/';
    }
    FILE *file = fopen(path, "w");
    assert_non_null(file);
    fputs(text, file);
    fclose(file);
    free(path);
}

static int make_root(void **state) {
    *state = mkdtemp(gl_format("/tmp/gramline-root-XXXXXX"));
    put(*state, "proc/meminfo", "MemTotal: 9000 kB\nMemFree: 10 kB\nMemAvailable:   1000 kB\n");
    return 0;
}

static int remove_entry(const char *path, const struct stat *info, int kind, struct FTW *walk) {
    (void)info, (void)kind, (void)walk;
    return remove(path);
}

static int remove_root(void **state) {
    int result = nftw(*state, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
    free(*state);
    return result;
}

static void takes_what_is_available_without_a_limit(void **state) {
    assert_int_equal(gl_host_free_bytes_under(*state), 1024000);
    put(*state, "proc/self/cgroup", "0::/job\n");
    put(*state, "sys/fs/cgroup/job/memory.max", "max\n");
    put(*state, "sys/fs/cgroup/job/memory.current", "500\n");
    assert_int_equal(gl_host_free_bytes_under(*state), 1024000);
}

static void takes_the_tightest_ancestor(void **state) {
    put(*state, "proc/self/cgroup", "0::/job/step\n");
    put(*state, "sys/fs/cgroup/job/step/memory.max", "9000\n");
    put(*state, "sys/fs/cgroup/job/memory.max", "8000\n");
    put(*state, "sys/fs/cgroup/job/memory.current", "5000\n");
    put(*state, "sys/fs/cgroup/job/memory.stat", "anon 4700\ninactive_file 200\nactive_file 100\n");
    assert_int_equal(gl_host_free_bytes_under(*state), 3300);
    put(*state, "sys/fs/cgroup/job/memory.current", "9999\n");
    assert_int_equal(gl_host_free_bytes_under(*state), 0);
}

static void reads_version_1_mounted_at_the_container(void **state) {
    put(*state, "proc/self/cgroup", "5:cpu:/other\n4:memory:/docker/abc\n");
    put(*state, "sys/fs/cgroup/memory/memory.limit_in_bytes", "7000\n");
    put(*state, "sys/fs/cgroup/memory/memory.usage_in_bytes", "3000\n");
    put(*state, "sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 500\n");
    assert_int_equal(gl_host_free_bytes_under(*state), 4500);
}

static void a_cpu_quota_limits_the_cores(void **state) {
    put(*state, "proc/self/cgroup", "3:cpuset:/\n2:cpu,cpuacct:/docker/abc\n0::/job/step\n");
    put(*state, "sys/fs/cgroup/job/step/cpu.max", "max 100000\n");
    put(*state, "sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
    put(*state, "sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
    assert_true(gl_host_core_quota(*state) == UINT64_MAX);
    put(*state, "sys/fs/cgroup/job/cpu.max", "125000 50000\n");
    assert_int_equal(gl_host_core_quota(*state), 3);
    put(*state, "sys/fs/cgroup/cpu/cpu.cfs_quota_us", "50000\n");
    assert_int_equal(gl_host_core_quota(*state), 1);
}

#define WITH_ROOT(test) cmocka_unit_test_setup_teardown(test, make_root, remove_root)

int main(void) {
    const struct CMUnitTest tests[] = {WITH_ROOT(takes_what_is_available_without_a_limit),
                                       WITH_ROOT(takes_the_tightest_ancestor),
                                       WITH_ROOT(reads_version_1_mounted_at_the_container),
                                       WITH_ROOT(a_cpu_quota_limits_the_cores)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
