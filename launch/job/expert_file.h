/* expert_file.h: the files of --expert-loads and --save-expert-loads. docs/guide/cluster.md has the
 * format. */
#ifndef GL_LAUNCH_JOB_EXPERT_FILE_H
#define GL_LAUNCH_JOB_EXPERT_FILE_H
#include "base/status.h"
#include "coordinator/cluster/expert_loads.h"

/* Fills loads->given. */
gl_status gl_read_expert_loads(const char *path, gl_expert_loads *loads, gl_error *err);

typedef struct gl_expert_saver gl_expert_saver;

/* Starts a thread that keeps the file at what it had before plus loads->counted. It fails at once
 * if the file holds anything else, or cannot be written. `loads` must outlive the saver. */
gl_status gl_expert_saver_start(const char *path, const gl_expert_loads *loads,
                                gl_expert_saver **out, gl_error *err);
/* Saves once more, and frees it. Accepts NULL. */
gl_status gl_expert_saver_stop(gl_expert_saver *saver, gl_error *err);

#endif
