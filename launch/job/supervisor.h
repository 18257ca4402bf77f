/* supervisor.h: the coordinator's workers, from their start to their end, and their replacement
 * after a failure. Threads: it has one, which restarts them for an engine. */
#ifndef GL_LAUNCH_JOB_SUPERVISOR_H
#define GL_LAUNCH_JOB_SUPERVISOR_H
#include "coordinator/cluster/deploy.h"
#include "coordinator/engine/engine.h"
#include "launch/job/worker_process.h"

enum { GL_DEFAULT_RESTARTS = 10 };

/* What it points at must outlive the supervisor. */
typedef struct {
    const gl_model *model;
    gl_expert_loads *expert_loads;
    gl_baseline *baseline;
    gl_deploy_options options;
    gl_device_flags device;
    uint32_t workers;
    const char *hostfile; /* may be NULL */
    gl_job *job;          /* if the workers are its other ranks; they are then never replaced */
    uint32_t max_restarts, step_seconds;
} gl_supervisor_options;

typedef struct gl_supervisor gl_supervisor;

gl_supervisor *gl_supervisor_create(const gl_supervisor_options *given);
/* Starts the workers and loads the model. The caller releases the cluster. */
gl_status gl_supervisor_start(gl_supervisor *supervisor, gl_cluster **out, gl_error *err);
/* Answers the failures of an engine on that cluster, until it ends. */
void gl_supervisor_watch(gl_supervisor *supervisor, gl_engine *engine);
/* Call it once any engine has stopped, and before that is destroyed. Ends the workers and the job,
 * frees the supervisor, and returns the exit status, given the command's. */
int gl_supervisor_end(gl_supervisor *supervisor, int status);

#endif
