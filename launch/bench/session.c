#include "launch/bench/session.h"

#include "base/host/cores.h"
#include "base/log.h"
#include "base/memory.h"
#include "coordinator/server/server.h"
#include "kernels/device.h"
#include "launch/bench/measure/remote.h"
#include "launch/bench/measure/startup_time.h"
#include "launch/bench/series.h"
#include "launch/bench/simulator/simulator.h"
#include "launch/cli/exit_status.h"

static int failed(const gl_error *err) {
    gl_log("%s", err->message);
    return GL_EXIT_FAILED;
}

static int run_cases(gl_session *session, gl_bench_target *target, gl_bench_target *simulation) {
    gl_case_list cases = session->cases;
    if (session->no_design)
        (simulation ? simulation : target)->run_design = NULL;
    gl_error err;
    if (gl_fit_cases(&cases, target, &err) != GL_OK)
        return gl_failed_to_start(&err);
    gl_series_plan plan = {cases.items,      cases.count,     session->runs,
                           session->warm_up, session->limits, session->source};
    return gl_run_series(&plan, target, simulation, &session->report, &err) == GL_OK ? GL_EXIT_OK
                                                                                     : failed(&err);
}

/* Opens a simulation with the layout and sizes that the planner chose for the real cluster. */
static gl_status open_simulation(const gl_session *session, const gl_cluster *real,
                                 gl_bench_target **out, gl_error *err) {
    gl_cluster_flags flags = session->cluster;
    gl_machine_flags machine = session->machine;
    flags.workers = real->worker_count;
    flags.stages = real->layout.stages;
    flags.sizes.tp_size = real->layout.tp_size;
    flags.tables = (int)real->layout.tables;
    flags.sizes.kv_tokens = real->pages * GL_PAGE_TOKENS;
    flags.sizes.state_slots = real->state_slots;
    flags.device.threads = real->workers[0].threads;
    flags.device.device = real->sizing.gpus ? GL_DEVICE_CUDA : GL_DEVICE_CPU;
    machine.host_memory = UINT64_C(1) << 50; /* it has been seen to fit */
    machine.memory = real->sizing.gpus ? machine.host_memory : 0;
    return gl_simulator_open(&flags, &machine, 0, out, err);
}

static int run_on_own_server(gl_session *session, const gl_cluster *cluster,
                             gl_bench_target *target) {
    gl_error err;
    double startup_seconds;
    if (gl_time_first_token(target, session->started, &startup_seconds, &err) != GL_OK)
        return failed(&err);
    const gl_deployment *grid = target->deployment;
    double copy_seconds =
        gl_time_copy(grid->weight_bytes + grid->host_table_bytes,
                     GL_MIN(grid->threads * cluster->worker_count, gl_host_cores()));
    gl_bench_target *simulation = NULL;
    if (session->compare && open_simulation(session, cluster, &simulation, &err) != GL_OK)
        return gl_failed_to_start(&err);
    uint32_t index = session->report.series_count;
    int status = run_cases(session, target, simulation);
    if (simulation)
        simulation->close(simulation);
    if (session->report.series_count > index) {
        session->report.series[index].startup_seconds = startup_seconds;
        session->report.series[index].copy_seconds = copy_seconds;
    }
    return status;
}

static int serve_and_run(gl_session *session, gl_launch *launch, gl_server *server) {
    gl_error err;
    if (gl_launch_start(launch, &err) != GL_OK)
        return gl_failed_to_start(&err);
    gl_engine *engine = gl_launch_engine(launch);
    gl_server_serve(server, engine, gl_launch_defaults(launch));
    gl_bench_target *target;
    int status = GL_EXIT_OK;
    gl_rpc_connection own = {.address = gl_server_address(server)};
    if (gl_bench_connect(&own, &target, &err) == GL_OK) {
        status = run_on_own_server(session, gl_launch_cluster(launch), target);
        target->close(target);
    } else {
        status = gl_failed_to_start(&err);
    }
    gl_engine_stop(engine);
    return status;
}

int gl_session_launched(gl_session *session, gl_launch *launch) {
    gl_server *server;
    gl_error err;
    gl_server_options options = {.rpc.address = "127.0.0.1:0", .max_queue = UINT32_MAX};
    if (gl_server_start(&options, &server, &err) != GL_OK)
        return gl_failed_to_start(&err);
    int status = serve_and_run(session, launch, server);
    gl_server_stop(server);
    return status;
}

static int run_and_close(gl_session *session, gl_bench_target *target) {
    int status = run_cases(session, target, NULL);
    target->close(target);
    return status;
}

int gl_session_remote(gl_session *session, const gl_rpc_connection *server) {
    gl_bench_target *target;
    gl_error err;
    return gl_bench_connect(server, &target, &err) == GL_OK ? run_and_close(session, target)
                                                            : gl_failed_to_start(&err);
}

int gl_session_simulated(gl_session *session) {
    const gl_bench_case *first = session->cases.items;
    uint32_t context = first->decode_only ? first->prompt_tokens : 0;
    gl_bench_target *target;
    gl_error err;
    return gl_simulator_open(&session->cluster, &session->machine, context, &target, &err) == GL_OK
               ? run_and_close(session, target)
               : gl_failed_to_start(&err);
}
