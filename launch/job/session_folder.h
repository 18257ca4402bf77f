/* session_folder.h: the TMPDIR of one mpirun. mpirun cannot clean up after itself when it is
 * killed, so it gets a folder that its coordinator removes whole. */
#ifndef GL_LAUNCH_JOB_SESSION_FOLDER_H
#define GL_LAUNCH_JOB_SESSION_FOLDER_H
#include "base/status.h"

/* Zeroed, it is none. */
typedef struct {
    char *path;
    int lock; /* a descriptor, which tells other jobs that the folder is in use */
} gl_session_folder;

/* Fails, naming TMPDIR, if that is full or cannot be written. It also removes the folders of this
 * user's jobs that were killed whole. */
gl_status gl_session_folder_make(gl_session_folder *folder, gl_error *err);
void gl_session_folder_remove(gl_session_folder *folder);
/* For a worker whose coordinator has gone. It removes TMPDIR if that is such a folder. */
void gl_session_folder_remove_own(void);

#endif
