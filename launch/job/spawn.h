/* spawn.h: the coordinator's child process: mpirun, or a single worker. Any thread may start one,
 * and it ends with this process. */
#ifndef GL_LAUNCH_JOB_SPAWN_H
#define GL_LAUNCH_JOB_SPAWN_H
#include <sys/types.h>

#include "launch/job/hosts.h"
#include "launch/job/session_folder.h"
#include "launch/job/worker_process.h"

typedef struct {
    pid_t pid; /* 0 unless there is one to wait for */
    bool is_mpirun;
    pid_t session; /* of an mpirun and all that it starts on this host, even once it has ended */
    gl_session_folder folder;
    int signal;   /* that ended it, or that mpirun says ended a worker; else 0 */
    int hostfile; /* a descriptor that lives as long, or 0 */
} gl_child;

/* `hosts` may be empty, for this host. */
gl_status gl_child_start(gl_child *child, uint32_t workers, const gl_hosts *hosts,
                         const gl_device_flags *flags, const gl_ticket *ticket, gl_error *err);
/* Starts one that exits with 0 if mpirun can run this program on `host`. */
gl_status gl_child_start_probe(gl_child *child, gl_host host, gl_error *err);
/* Fails, saying how, if the child ends within `seconds` other than with status 0. */
gl_status gl_child_wait(gl_child *child, double seconds, gl_error *err);
/* Whether it is suspended, as by SIGSTOP. */
bool gl_child_is_frozen(const gl_child *child);
/* Whether a signal has ended it. This leaves it to be waited for. */
bool gl_child_was_killed(const gl_child *child);
/* Ends the child and its workers, and waits for those on this host. */
void gl_child_kill(gl_child *child);

#endif
