/* job.h: the life of a cluster, as serve, run and bench share it. */
#ifndef GL_LAUNCH_JOB_JOB_H
#define GL_LAUNCH_JOB_JOB_H
#include "coordinator/cluster/deploy.h"
#include "launch/cli/exit_status.h"
#include "launch/cli/model_flags.h"
#include "launch/job/worker_process.h"
#include "proto/inference.h"

/* Zero is the default of each. */
typedef struct {
    const char *model, *hostfile;
    const char *max_restarts, *grace; /* numbers that may be 0 */
    uint32_t step_seconds;
    uint32_t workers, stages, max_batch_tokens, kv_tokens, state_slots, max_context;
    gl_number_list split;
    uint64_t table_cache;
    int tables; /* a gl_table_place */
    bool no_prefix_cache, no_graphs;
    gl_model_flags weights;
    gl_device_flags device;
} gl_cluster_flags;

/* The rows of an option table that fill `flags`. */
// clang-format off
#define GL_CLUSTER_OPTIONS(flags)                                                                  \
    {"MODEL", NULL, "a checkpoint folder, or a name in the local Hugging Face cache",              \
     .text = &(flags).model},                                                                      \
    {"--workers", "N", "worker processes (default: one a GPU; on CPU, one a stage)", .least = 1,   \
     .number = &(flags).workers},                                                                  \
    {"--stages", "P", "pipeline stages, each with N/P lanes (default: planned)", .least = 1,       \
     .number = &(flags).stages},                                                                   \
    {"--split", "A,B,...", "the layers of each stage (default: planned)", .least = 1,              \
     .numbers = &(flags).split},                                                                   \
    {"--hostfile", "FILE", "Open MPI hostfile for the workers; needs --workers",                   \
     .text = &(flags).hostfile},                                                                   \
    GL_DEVICE_OPTIONS((flags).device),                                                             \
    {"--tables", "auto|device|host|disk",                                                          \
     "where n-gram rows are kept (default: auto: host, else device, else disk)",                   \
     .choice = &(flags).tables},                                                                   \
    {"--table-cache", "SIZE", "a worker's memory for rows read from disk (default: 256M)",         \
     .size = &(flags).table_cache},                                                                \
    {"--max-batch-tokens", "N", "tokens in a lane's step (default: 512 on CPU, 8192 on CUDA)",     \
     .least = 1, .number = &(flags).max_batch_tokens},                                             \
    {"--kv-tokens", "N", "KV cache of a lane (default: all a GPU has left; 65536 on CPU)",         \
     .least = 1, .number = &(flags).kv_tokens},                                                    \
    {"--state-slots", "N", "recurrent states of a lane, if the model has any (default: planned)",  \
     .least = 1, .number = &(flags).state_slots},                                                  \
    {"--max-context", "N", "longest sequence, or clip in 80 ms frames (default: the model's)",     \
     .least = 1, .number = &(flags).max_context},                                                  \
    {"--no-prefix-cache", NULL, "compute every prompt in full", .flag = &(flags).no_prefix_cache}, \
    {"--no-graphs", NULL, "launch decode steps without CUDA graphs", .flag = &(flags).no_graphs},  \
    {"--max-restarts", "N", "of failed workers, until they last 10 minutes (default: 10)",         \
     .text = &(flags).max_restarts},                                                               \
    {"--step-timeout", "SECONDS", "after which a step counts as stuck (default: 600)", .least = 1, \
     .number = &(flags).step_seconds},                                                             \
    {"--grace", "SECONDS", "that open requests get after SIGTERM (default: 30)",                   \
     .text = &(flags).grace},                                                                      \
    GL_MODEL_OPTIONS((flags).weights)
// clang-format on

/* They point into `flags`. */
gl_deploy_options gl_deploy_options_of(const gl_cluster_flags *flags);
/* Needs only config.json. */
gl_status gl_open_model_to_plan(const gl_cluster_flags *flags, gl_model **model, gl_error *err);
/* Refuses more workers or threads than any job has. */
gl_status gl_check_workers(const gl_cluster_flags *flags, gl_error *err);

typedef struct gl_launch gl_launch;
/* The coordinator's part of a command. It returns the exit status. */
typedef int gl_coordinate_fn(gl_launch *launch, void *context);

/* Runs `coordinate`, then ends the engine and every worker. Under mpirun or srun only rank 0 does,
 * and the others work. Returns the exit status. */
int gl_launch_run(const gl_cluster_flags *flags, gl_coordinate_fn *coordinate, void *context);
/* Takes its place when the arguments say not to go on. Returns `status`. */
int gl_launch_decline(int status);

/* Opens the model and checks the flags, for a command that needs the identity before it starts. */
gl_status gl_launch_open(gl_launch *launch, gl_error *err);
const gl_identity *gl_launch_identity(const gl_launch *launch);
/* Does that unless it is done, then starts the workers and loads the model. */
gl_status gl_launch_start(gl_launch *launch, gl_error *err);
/* As first started. */
gl_cluster *gl_launch_cluster(const gl_launch *launch);
/* The model's values for what a request leaves unset. */
const gl_api_request *gl_launch_defaults(const gl_launch *launch);
/* Starts the engine, which the launch owns and which signals stop or drain. Call it once. */
gl_engine *gl_launch_engine(gl_launch *launch);

#endif
