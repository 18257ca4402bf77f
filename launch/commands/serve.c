#include "base/log.h"
#include "base/memory.h"
#include "coordinator/server/metrics_port.h"
#include "launch/cli/connection.h"
#include "launch/cli/exit_status.h"
#include "launch/commands/commands.h"
#include "launch/job/job.h"
#include "launch/job/signals.h"

typedef struct {
    gl_server_options server;
    gl_metrics_port_options metrics;
} serve_flags;

static gl_status serve_until_stopped(gl_launch *launch, gl_server *server, gl_metrics_port *port,
                                     gl_error *err) {
    gl_signals_direct_server(server);
    GL_TRY(gl_launch_start(launch, err));
    gl_engine *engine = gl_launch_engine(launch);
    gl_metrics_port_watch(port, engine);
    gl_server_serve(server, engine, gl_launch_defaults(launch));
    gl_log("listening on %s", gl_server_address(server));
    gl_engine_wait(engine);
    return GL_OK;
}

static int serve(gl_launch *launch, void *context) {
    const serve_flags *flags = context;
    gl_server *server = NULL;
    gl_metrics_port *port = NULL;
    gl_error err;
    int status = GL_EXIT_OK;
    if (gl_server_start(&flags->server, &server, &err) != GL_OK ||
        gl_metrics_port_start(flags->metrics, server, &port, &err) != GL_OK ||
        serve_until_stopped(launch, server, port, &err) != GL_OK)
        status = gl_failed_to_start(&err);
    gl_signals_direct_server(NULL);
    gl_metrics_port_stop(port);
    gl_server_stop(server);
    return status;
}

int gl_serve_main(int argc, char **argv) {
    gl_cluster_flags cluster = {0};
    serve_flags flags = {0};
    const gl_option options[] = {
        GL_CLUSTER_OPTIONS(cluster),
        GL_LISTEN_OPTIONS(flags.server),
        {"--metrics", "HOST:PORT", "serve /metrics and /health over HTTP (default: off)",
         .text = &flags.metrics.address},
    };
    const gl_command command = {
        "Serves a model over gRPC until SIGINT or SIGTERM. Under mpirun or srun, rank 0 is the\n"
        "coordinator and the rest are workers; otherwise it starts its own.",
        "gramline serve launch/demo/model --workers 4 --stages 2\n"
        "mpirun --bind-to none -n 5 gramline serve launch/demo/model --stages 2",
        options, GL_COUNT(options)};
    int status;
    if (!gl_parse_options(&command, argc, argv, &status))
        return gl_launch_decline(status);
    flags.server.rpc.kept_files = cluster.workers; /* for their control links */
    flags.metrics.model_name = cluster.model;
    return gl_launch_run(&cluster, serve, &flags);
}
