/* run.c: runs a batch on a model that it loads itself, with no server. */
#include "base/memory.h"
#include "launch/batch/batch.h"
#include "launch/cli/exit_status.h"
#include "launch/cli/options.h"
#include "launch/commands/commands.h"
#include "launch/job/job.h"

static int run(gl_launch *launch, void *context) {
    const gl_batch_files *files = context;
    gl_batch_job *batch = NULL;
    gl_error err;
    bool started = gl_batch_open(*files, &batch, &err) == GL_OK &&
                   gl_launch_open(launch, &err) == GL_OK &&
                   gl_batch_check_model(batch, gl_launch_identity(launch), &err) == GL_OK &&
                   gl_launch_start(launch, &err) == GL_OK;
    int status = started ? gl_batch_run(batch, gl_launch_engine(launch), gl_launch_defaults(launch))
                         : gl_failed_to_start(&err);
    gl_batch_close(batch);
    return status;
}

int gl_run_main(int argc, char **argv) {
    gl_cluster_flags cluster = {0};
    gl_batch_files files = {0};
    const gl_option options[] = {GL_BATCH_OPTIONS(files, true), GL_CLUSTER_OPTIONS(cluster)};
    const gl_command command = {
        "Loads a model, runs a batch with no server, and writes the results in input order.",
        "echo '{\"prompt\": \"Once upon a time\"}' | gramline run launch/demo/model --input -",
        options, GL_COUNT(options)};
    int status;
    return gl_parse_options(&command, argc, argv, &status) ? gl_launch_run(&cluster, run, &files)
                                                           : gl_launch_decline(status);
}
