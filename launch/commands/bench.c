/* bench.c: the flags of `bench`, and what they set going. The parts are in launch/bench/. */
#include <sys/random.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "launch/bench/report/outputs.h"
#include "launch/bench/session.h"
#include "launch/cli/connection.h"
#include "launch/cli/exit_status.h"
#include "launch/commands/commands.h"
#include "launch/job/signals.h"

enum { DEFAULT_RUNS = 3, MOST_RUNS = 1000 };
enum { PAGE, PICTURE, TRACE, FILE_KINDS };

typedef struct {
    gl_session session;
    gl_load_flags load;
    gl_rpc_connection server;
    const char *layouts, *input;
    uint32_t seed;
    bool simulate, no_warm_up, no_limits, json, overwrite;
    gl_report_file files[FILE_KINDS];

    gl_grid_list grids;
    gl_request_list requests;
} benchmark;

static const char *find_conflict(const benchmark *b) {
    const gl_session *s = &b->session;
    if (b->server.address && (!gl_flags_are_unset(&s->cluster, sizeof s->cluster) || b->layouts ||
                              b->simulate || s->compare))
        return "--server measures a server as it was started, so it takes no MODEL, no option of "
               "serve, and no --layouts, --simulate or --compare";
    if (!b->server.address && !gl_flags_are_unset(&b->server, sizeof b->server))
        return "--token-file and the --tls options go with --server";
    if (!b->server.address && !s->cluster.model)
        return "MODEL is missing";
    if (b->simulate && s->compare)
        return "--compare simulates and measures; leave out --simulate";
    if (!b->simulate && !s->compare && !gl_flags_are_unset(&s->machine, sizeof s->machine))
        return "--gpu, --memory, --host-memory and --per-host describe a simulation; add "
               "--simulate";
    if (s->no_design && !b->simulate && !s->compare)
        return "--no-design leaves out a prediction; add --simulate";
    if (b->load.context.count && !b->simulate)
        return "--context skips the prompts, which only --simulate can do; to measure, read the "
               "decode figures of --prompt-tokens";
    if (b->simulate && s->cluster.hostfile)
        return "--simulate asks no host; describe them with --per-host and --host-memory";
    if (b->layouts && (s->cluster.workers || s->cluster.stages || s->cluster.split.count ||
                       s->cluster.tensor_parallel))
        return "--layouts takes the place of --workers, --stages, --split and --tensor-parallel";
    if (gl_job_launched() && (b->server.address || b->simulate || b->layouts))
        return "--server, --simulate and --layouts do not go under mpirun or srun";
    return NULL;
}

static gl_status check_flags(benchmark *b, gl_error *err) {
    const char *conflict = find_conflict(b);
    if (conflict)
        return gl_fail(err, GL_INVALID_ARGUMENT, "%s", conflict);
    if (b->session.runs > MOST_RUNS)
        return gl_fail(err, GL_INVALID_ARGUMENT, "--runs is at most %d", MOST_RUNS);
    if (b->layouts)
        GL_TRY(gl_parse_grids(b->layouts, &b->grids, err));
    return b->input ? GL_OK : gl_list_cases(&b->load, NULL, &b->session.cases, err);
}

static void settle_defaults(benchmark *b) {
    gl_session *s = &b->session;
    s->runs = s->runs ? s->runs : b->simulate ? 1 : DEFAULT_RUNS;
    s->warm_up = !b->simulate && !b->no_warm_up;
    s->limits = !b->no_limits;
    s->source = (gl_request_source){.seed = b->seed, .next_prompt = (uint64_t)b->seed << 32};
    /* A server's prefix cache remembers the prompts of the benchmark before. */
    if (b->server.address && getrandom(&s->source.next_prompt, sizeof(uint64_t), 0) < 0)
        s->source.next_prompt = (uint64_t)(1e9 * gl_seconds());
    /* Every run sends the file's prompts again. */
    s->cluster.no_prefix_cache |= b->input != NULL;
    s->report.input = b->input;
    if (!s->cluster.max_restarts) /* a restart would spoil the measurement */
        s->cluster.max_restarts = "0";
}

/* Only the coordinator touches files, so under mpirun this waits until the rank is known. */
static gl_status open_files(benchmark *b, gl_error *err) {
    if (b->input) {
        GL_TRY(gl_request_list_read(b->input, &b->requests, err));
        b->session.source.file = &b->requests;
        GL_TRY(gl_list_cases(&b->load, &b->requests, &b->session.cases, err));
    }
    return gl_report_files_open(b->files, FILE_KINDS, b->overwrite, b->input, err);
}

static bool has_failed_requests(const gl_bench_report *report) {
    for (const gl_series *s = report->series; s < report->series + report->series_count; s++)
        for (const gl_case_result *result = s->cases; result < s->cases + s->case_count; result++)
            for (uint32_t run = 0; run < result->run_count; run++)
                if (result->runs[run].failed > 0)
                    return true;
    return false;
}

/* What was measured before a failure is reported too. Returns the exit status. */
static int conclude(benchmark *b, int status) {
    gl_bench_report *report = &b->session.report;
    bool has_results = report->series_count > 0;
    if (has_results)
        (b->json ? gl_write_json : gl_write_table)(report, stdout);
    if (has_results && (status != GL_EXIT_OK || has_failed_requests(report)))
        status = GL_EXIT_FAILED;
    gl_error err;
    if (gl_report_files_close(b->files, FILE_KINDS, has_results ? report : NULL, &err) != GL_OK) {
        gl_log("%s", err.message);
        status = GL_EXIT_FAILED;
    }
    gl_bench_report_free(report);
    gl_request_list_free(&b->requests);
    return status;
}

static int coordinate_layout(gl_launch *launch, void *session) {
    return gl_session_launched(session, launch);
}

/* A layout that does not fit leaves the others to run. */
static int run_layouts(benchmark *b) {
    gl_session *s = &b->session;
    int worst = GL_EXIT_OK;
    for (uint32_t i = 0; i < GL_MAX(b->grids.count, 1) && !gl_signals_caught(); i++) {
        if (b->grids.count) {
            gl_grid grid = b->grids.items[i];
            s->cluster.stages = grid.stages;
            s->cluster.sizes.tp_size = grid.tp_size;
            s->cluster.workers = gl_grid_workers(grid);
            gl_log("layout %s", gl_grid_label(grid).text);
        }
        s->started = gl_seconds();
        int status = b->simulate ? gl_session_simulated(s)
                                 : gl_launch_run(&s->cluster, coordinate_layout, s);
        worst = GL_MAX(worst, status);
    }
    return worst;
}

static int coordinate_job(gl_launch *launch, void *context) {
    benchmark *b = context;
    gl_error err;
    return conclude(b, open_files(b, &err) == GL_OK ? gl_session_launched(&b->session, launch)
                                                    : gl_failed_to_start(&err));
}

static int run(benchmark *b) {
    settle_defaults(b);
    b->session.started = gl_seconds();
    if (gl_job_launched())
        return gl_launch_run(&b->session.cluster, coordinate_job, b);
    gl_error err;
    if (open_files(b, &err) != GL_OK)
        return conclude(b, gl_failed_to_start(&err));
    gl_signals_catch();
    return conclude(b, b->server.address ? gl_session_remote(&b->session, &b->server)
                                         : run_layouts(b));
}

int gl_bench_main(int argc, char **argv) {
    static benchmark b; /* zeroed with its padding, for gl_flags_are_unset */
    b.files[PAGE].write = gl_write_html;
    b.files[PICTURE].write = gl_write_svg;
    b.files[TRACE].write = gl_write_trace;
    gl_option options[] = {
        GL_CLUSTER_OPTIONS(b.session.cluster),
        {"--prompt-tokens", "N,...", "of each request (default: 32)", .least = 1,
         .numbers = &b.load.prompt_tokens},
        {"--output-tokens", "N,...", "of each request (default: 32)", .least = 1,
         .numbers = &b.load.output_tokens},
        {"--context", "N,...", "simulate steady decoding at this length, without the prompts' cost",
         .least = 1, .numbers = &b.load.context},
        {"--audio-seconds", "N,...", "of each request to a speech model (default: 30)", .least = 1,
         .numbers = &b.load.audio_seconds},
        {"--attention", "MASK", "full, local:L,R or chunked:L,R (default: by the clip's length)",
         .text = &b.load.attention},
        {"--spread", "PERCENT", "vary the lengths evenly by up to this much (default: 0)",
         .number = &b.load.spread},
        {"--input", "FILE", "take the requests from a batch file", .text = &b.input},
        {"--concurrency", "N,...", "requests kept open (default: 1)", .least = 1,
         .numbers = &b.load.concurrency},
        {"--rate", "R,...", "Poisson arrivals a second, in place of a concurrency",
         .text = &b.load.rates},
        {"--requests", "N,...", "in a run (default: the concurrency; 100 with a rate; the file's)",
         .least = 1, .numbers = &b.load.requests},
        {"--seed", "N", "of lengths, arrivals and prompts (default: 0)", .number = &b.seed},
        {"--runs", "N", "of each case, after one warm-up (default: 3; 1 if simulated)", .least = 1,
         .number = &b.session.runs},
        {"--no-warm-up", NULL, "start with the runs that count", .flag = &b.no_warm_up},
        {"--no-limits", NULL, "skip the second that measuring the limits takes for each run",
         .flag = &b.no_limits},
        {"--layouts", "PxL[xT],...",
         "run every case on each grid of stages x lanes x workers a lane", .text = &b.layouts},
        {"--server", "HOST:PORT", "measure a running server, in place of MODEL",
         .text = &b.server.address},
        GL_CREDENTIAL_OPTIONS(b.server),
        {"--simulate", NULL, "predict from config.json, for --gpu or else this host's CPU",
         .flag = &b.simulate},
        {"--compare", NULL, "measure, simulate each run, and give the prediction's error",
         .flag = &b.session.compare},
        {"--no-design", NULL, "predict GPUs only from measured rates",
         .flag = &b.session.no_design},
        GL_MACHINE_OPTIONS(b.session.machine),
        {"--json", NULL, "print JSON in place of a table", .flag = &b.json},
        {"--html", "FILE", "write a self-contained report", .text = &b.files[PAGE].path},
        {"--svg", "FILE", "write its curves and one timeline as a picture",
         .text = &b.files[PICTURE].path},
        {"--trace", "FILE", "write a trace for ui.perfetto.dev", .text = &b.files[TRACE].path},
        {"--overwrite", NULL, "replace those files if they exist", .flag = &b.overwrite},
    };
    options[0].optional = true;
    const gl_command command = {
        "Times requests over gRPC: tokens/s, latency, each stage's time, and the share of the\n"
        "machine's limit. Case i takes item i of each list; a single number serves them all.\n"
        "With no list it times one sequence's decode, and a 512-token prefill.\n"
        "For a speech model it gives times faster than real time.",
        "gramline bench model/longcat/configs/lite-slice.json --random-weights\n"
        "gramline bench MODEL --layouts 1x1,2x1 --concurrency 1,4,16 --requests 32 --html "
        "report.html\n"
        "gramline bench --server 127.0.0.1:50051 --rate 2 --input batch.jsonl\n"
        "gramline bench model/longcat/configs/longcat-flash-chat.json --simulate --gpu h100 "
        "--layouts 4x8,1x32 --context 5000",
        options, GL_COUNT(options)};
    int status;
    gl_error err;
    if (!gl_parse_options(&command, argc, argv, &status))
        return gl_launch_decline(status);
    if (check_flags(&b, &err) != GL_OK)
        return gl_launch_decline(gl_usage_error(argv[0], "%s", err.message));
    return run(&b);
}
