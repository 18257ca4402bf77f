#include "base/log.h"
#include "base/memory.h"
#include "coordinator/server/http/daemon.h"
#include "coordinator/server/metrics_port.h"
#include "launch/cli/connection.h"
#include "launch/cli/exit_status.h"
#include "launch/commands/commands.h"
#include "launch/job/job.h"
#include "launch/job/signals.h"

typedef struct {
    gl_server_options server;
    gl_http_options http;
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
    gl_http *http = NULL;
    gl_metrics_port *port = NULL;
    gl_error err;
    int status = GL_EXIT_OK;
    if (gl_server_start(&flags->server, &server, &err) != GL_OK ||
        gl_http_start(flags->http, server, &http, &err) != GL_OK ||
        gl_metrics_port_start(flags->metrics, server, &port, &err) != GL_OK ||
        serve_until_stopped(launch, server, port, &err) != GL_OK)
        status = gl_failed_to_start(&err);
    gl_signals_direct_server(NULL);
    gl_metrics_port_stop(port);
    gl_http_stop(http);
    gl_server_stop(server);
    return status;
}

int gl_serve_main(int argc, char **argv) {
    gl_cluster_flags cluster = {0};
    serve_flags flags = {0};
    gl_text_list names = {0}, origins = {0};
    const gl_option options[] = {
        GL_CLUSTER_OPTIONS(cluster),
        GL_LISTEN_OPTIONS(flags.server),
        {"--http", "HOST:PORT", "serve OpenAI's API too; port 0 picks one (default: off)",
         .text = &flags.http.address},
        {"--served-model-name", "NAME",
         "a name for the model over HTTP; repeatable (default: MODEL)", .texts = &names},
        {"--allowed-origins", "ORIGIN", "let web pages from there call --http; repeatable, or *",
         .texts = &origins},
        {"--metrics", "HOST:PORT", "serve /metrics and /health over HTTP (default: off)",
         .text = &flags.metrics.address},
    };
    const gl_command command = {
        "Serves a model over gRPC, and with --http as OpenAI does, until SIGINT or SIGTERM. Under\n"
        "mpirun or srun, rank 0 is the coordinator and the rest are workers; otherwise it starts\n"
        "its own.",
        "gramline serve launch/demo/model --workers 4 --stages 2\n"
        "mpirun --bind-to none -n 5 gramline serve launch/demo/model --stages 2",
        options, GL_COUNT(options)};
    int status;
    if (!gl_parse_options(&command, argc, argv, &status))
        return gl_launch_decline(status);
    flags.server.rpc.kept_files = cluster.workers; /* for their control links */
    if (names.count == 0)
        names.items[names.count++] = cluster.model;
    flags.http = (gl_http_options){flags.http.address, names.items, names.count, origins.items,
                                   origins.count};
    flags.metrics.model_name = names.items[0];
    return gl_launch_run(&cluster, serve, &flags);
}
