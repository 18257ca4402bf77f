#include "launch/job/hosts.h"

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/memory.h"

static uint32_t read_slots(const char *settings) {
    static const char *const keys[] = {" slots", "\tslots", " cpu", "\tcpu", " count", "\tcount"};
    for (size_t i = 0; i < GL_COUNT(keys); i++) {
        const char *key = strstr(settings, keys[i]), *equals = key ? strchr(key, '=') : NULL;
        if (equals)
            return (uint32_t)GL_MIN(strtoul(equals + 1, NULL, 10), UINT16_MAX);
    }
    return 0;
}

static void add_line(gl_hosts *hosts, const char *text) {
    text += strspn(text, " \t");
    int name_length = (int)strcspn(text, "# \t\r\n");
    if (name_length == 0)
        return;
    char own[HOST_NAME_MAX + 1] = "";
    gethostname(own, sizeof own);
    gl_host host = {.line = gl_format("%.*s", (int)strcspn(text, "#\r\n"), text),
                    .name = gl_format("%.*s", name_length, text),
                    .excluded = text[0] == '^'};
    host.slots = read_slots(host.line + name_length);
    host.local = strcmp(host.name, "localhost") == 0 || strcmp(host.name, own) == 0 ||
                 strncmp(host.name, "127.", 4) == 0;
    hosts->items = gl_make_room(hosts->items, hosts->count, sizeof host);
    hosts->items[hosts->count++] = host;
}

gl_status gl_hosts_read(const char *path, gl_hosts *hosts, gl_error *err) {
    *hosts = (gl_hosts){0};
    FILE *file = fopen(path, "re");
    if (!file)
        return gl_fail(err, GL_NOT_FOUND, "cannot read --hostfile %s: %s", path, strerror(errno));
    char *line = NULL;
    for (size_t capacity = 0; getline(&line, &capacity, file) > 0;)
        add_line(hosts, line);
    free(line);
    fclose(file);
    if (gl_hosts_room(hosts, 1) == 0)
        return gl_fail(err, GL_INVALID_ARGUMENT, "--hostfile %s names no host", path);
    return GL_OK;
}

void gl_hosts_free(gl_hosts *hosts) {
    for (uint32_t i = 0; i < hosts->count; i++) {
        free(hosts->items[i].line);
        free(hosts->items[i].name);
    }
    free(hosts->items);
}

bool gl_hosts_reach_out(const gl_hosts *hosts) {
    for (const gl_host *host = hosts->items; host < hosts->items + hosts->count; host++)
        if (!host->local && !host->excluded && !host->gone)
            return true;
    return false;
}

/* A line without slots has an even share. Hosts that were oversubscribed stay so, in proportion. */
uint32_t gl_hosts_room(const gl_hosts *hosts, uint32_t workers) {
    uint64_t all = 0, left = 0;
    for (const gl_host *host = hosts->items; host < hosts->items + hosts->count; host++) {
        uint32_t slots = host->slots ? host->slots : GL_CEIL_DIV(workers, hosts->count);
        all += host->excluded ? 0 : slots;
        left += host->excluded || host->gone ? 0 : slots;
    }
    return (uint32_t)(all < workers ? left * workers / GL_MAX(all, 1) : GL_MIN(left, workers));
}

gl_status gl_hostfile_write(const gl_hosts *hosts, gl_hostfile *file, gl_error *err) {
    file->descriptor = memfd_create("hostfile", MFD_CLOEXEC);
    bool written = file->descriptor >= 0;
    for (const gl_host *host = hosts->items; written && host < hosts->items + hosts->count; host++)
        written = host->gone || dprintf(file->descriptor, "%s\n", host->line) > 0;
    snprintf(file->path, sizeof file->path, "/proc/%d/fd/%d", getpid(), file->descriptor);
    if (written)
        return GL_OK;
    gl_fail(err, GL_RESOURCE_EXHAUSTED, "cannot make a hostfile: %s", strerror(errno));
    if (file->descriptor >= 0)
        close(file->descriptor);
    return err->status;
}
