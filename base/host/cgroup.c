#include "base/host/cgroup.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

static FILE *open_in(const char *folder, const char *name) {
    char *path = gl_format("%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    free(path);
    return file;
}

uint64_t gl_read_labelled(const char *folder, const char *name, const char *label,
                          uint64_t fallback) {
    FILE *file = open_in(folder, name);
    if (!file)
        return fallback;
    uint64_t result = fallback;
    for (char line[256]; fgets(line, sizeof line, file);) {
        if (strncmp(line, label, strlen(label)) != 0)
            continue;
        char *start = line + strlen(label), *end = NULL;
        uint64_t number = strtoull(start, &end, 10);
        result = end == start ? fallback : number;
    }
    fclose(file);
    return result;
}

/* Shortens `group` as it climbs. A container may see its own group mounted as the top. */
static uint64_t least_in_ancestors(const char *root, char *group, const gl_cgroup_limit *limit,
                                   uint64_t least) {
    for (char *cut = group + strcspn(group, "\n"); cut; cut = strrchr(group, '/')) {
        *cut = '\0';
        char *folder = gl_format("%s/sys/fs/cgroup%s%s", root, limit->mount, group);
        uint64_t here = limit->read(folder);
        least = GL_MIN(least, here);
        free(folder);
    }
    return least;
}

uint64_t gl_cgroup_least(const char *root, const gl_cgroup_limit *limits, uint64_t most) {
    FILE *groups = open_in(root, "proc/self/cgroup");
    if (!groups)
        return most;
    for (char line[4096]; fgets(line, sizeof line, groups);)
        for (const gl_cgroup_limit *limit = limits; limit->marker; limit++) {
            char *found = strstr(line, limit->marker);
            if (found)
                most = least_in_ancestors(root, found + strlen(limit->marker), limit, most);
        }
    fclose(groups);
    return most;
}
