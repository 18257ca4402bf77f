/* job.h: the life of a cluster, which every command that loads a model shares.
 *
 * A command calls gl_launch_run with a function for the coordinator's part. Under mpirun or srun
 * the other ranks never reach that function, and become workers. The function calls
 * gl_launch_start, which opens the model and has the supervisor start and load the workers, and
 * then gl_launch_engine. When it returns, the engine stops before the workers do, so that every
 * open request gets its error. A gl_launch is all of this; a gl_job is only MPI's part of it. */
#ifndef GL_LAUNCH_JOB_JOB_H
#define GL_LAUNCH_JOB_JOB_H
#include "coordinator/cluster/deploy.h"
#include "coordinator/engine/engine.h"
#include "launch/cli/exit_status.h"
#include "launch/job/cluster_flags.h"
#include "proto/inference.h"

typedef struct gl_launch gl_launch;
/* The coordinator's part of a command. It returns the exit status. */
typedef int gl_coordinate_fn(gl_launch *launch, void *context);

/* Runs `coordinate`, then ends the engine and every worker. Under mpirun or srun only rank 0 does,
 * and the others work. Returns the exit status. */
int gl_launch_run(const gl_cluster_flags *flags, gl_coordinate_fn *coordinate, void *context);
/* Call this in place of gl_launch_run when the arguments are bad or ask for help, so that an MPI
 * job ends cleanly. It returns `status`. */
int gl_launch_decline(int status);

/* Opens the model and checks the flags, for a command that needs the identity before it starts. */
gl_status gl_launch_open(gl_launch *launch, gl_error *err);
const gl_identity *gl_launch_identity(const gl_launch *launch);
/* Does that unless it is done, then starts the workers and loads the model. */
gl_status gl_launch_start(gl_launch *launch, gl_error *err);
/* Returns the cluster as it was first started. After a restart, ask the engine. */
gl_cluster *gl_launch_cluster(const gl_launch *launch);
/* The model's values for what a request leaves unset. */
const gl_api_request *gl_launch_defaults(const gl_launch *launch);
/* Starts the engine, which the launch owns and which signals stop or drain. Call it once. */
gl_engine *gl_launch_engine(gl_launch *launch);

#endif
