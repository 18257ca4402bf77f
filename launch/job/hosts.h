/* hosts.h: an Open MPI hostfile, and the part of it that is still there. */
#ifndef GL_LAUNCH_JOB_HOSTS_H
#define GL_LAUNCH_JOB_HOSTS_H
#include <stdbool.h>
#include <stdint.h>

#include "base/status.h"

typedef struct {
    char *line, *name;
    uint32_t slots; /* 0 if the line does not say */
    bool local;
    bool excluded; /* the line starts with '^' */
    bool gone;
} gl_host;

typedef struct {
    gl_host *items;
    uint32_t count;
} gl_hosts;

/* Free them even after a failure. */
gl_status gl_hosts_read(const char *path, gl_hosts *hosts, gl_error *err);
void gl_hosts_free(gl_hosts *hosts);

/* These leave out the hosts that are gone. */
bool gl_hosts_reach_out(const gl_hosts *hosts);
/* How many of a job's `workers` they have room for. */
uint32_t gl_hosts_room(const gl_hosts *hosts, uint32_t workers);

/* A hostfile in memory, so that no crash leaves one behind. */
typedef struct {
    int descriptor;
    char path[48]; /* for other processes to open */
} gl_hostfile;

gl_status gl_hostfile_write(const gl_hosts *hosts, gl_hostfile *file, gl_error *err);

#endif
