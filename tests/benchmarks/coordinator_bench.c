/* The coordinator's processor time for one decode step. This process runs the engine and the gRPC
 * server that ship; a child is its workers, which compute nothing, and its client. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/random.h"
#include "coordinator/api/call.h"
#include "coordinator/cluster/cluster.h"
#include "coordinator/server/server.h"
#include "kernels/ops.h"
#include "launch/cli/options.h"
#include "proto/rpc/client.h"

enum { PROMPT_TOKENS = 1024, OUTPUT_TOKENS = 3072, BATCH_TOKENS = 8192, ROUNDS = 5 };

/* A worker takes this long for each sequence, so that every step is streamed by itself. */
static const double SEQUENCE_SECONDS = 8e-6;

static uint32_t sequences = 256, stages = 1, lanes = 1, round_tokens = 40;
static const gl_model_info *info;
static gl_ticket ticket;
static gl_error err;

static void require(gl_status status) {
    if (status != GL_OK) {
        gl_log("%s", err.message);
        _exit(1);
    }
}

/* ---- The child. */

static void answer(gl_control *link, uint64_t id, const Gramline__Control__Lane *lane) {
    int32_t tokens[BATCH_TOKENS];
    float logprobs[BATCH_TOKENS] = {0};
    Gramline__Control__StepResult result = GRAMLINE__CONTROL__STEP_RESULT__INIT;
    for (size_t i = 0; i < lane->n_spans; i++)
        for (uint32_t row = 0; row < gl_sampled_rows(lane->spans[i]); row++)
            tokens[result.n_tokens++] =
                (int32_t)(gl_row_random(lane->spans[i]->sampling->seed,
                                        lane->spans[i]->first_position + row) %
                          info->vocab);
    result.id = id;
    result.tokens = tokens;
    result.logprobs = logprobs;
    result.n_logprobs = result.n_tokens;
    gl_from_worker message = GRAMLINE__CONTROL__FROM_WORKER__INIT;
    message.kind_case = GL_FROM_WORKER(RESULT);
    message.result = &result;
    gl_sleep(SEQUENCE_SECONDS * sequences / stages);
    gl_control_send(link, &message, &(gl_error){0});
}

static void *be_worker(void *context) {
    uint32_t rank = (uint32_t)(uintptr_t)context;
    gl_control *link;
    gl_error closed;
    require(gl_control_connect(&ticket, rank, &link, &err));
    for (gl_to_worker *message; gl_control_receive(link, -1, &message, &closed) == GL_OK;) {
        if (rank / lanes == stages - 1)
            answer(link, message->step->id, message->step->lanes[rank % lanes]);
        gl_control_free(message);
    }
    _exit(0);
}

static gl_api_request *make_request(uint32_t number) {
    gl_api_request *request = gl_alloc(1, sizeof *request);
    gramline__v1__request__init(request);
    request->n_prompt_ids = PROMPT_TOKENS;
    request->prompt_ids = gl_alloc(PROMPT_TOKENS, sizeof(int32_t));
    for (uint32_t i = 0; i < PROMPT_TOKENS; i++)
        request->prompt_ids[i] = (int32_t)(gl_random(number, i) % info->vocab);
    request->ignore_eos = true;
    return request;
}

static void be_workers_and_client(int address_pipe) {
    pthread_t thread;
    for (uintptr_t rank = 0; rank < (uintptr_t)stages * lanes; rank++)
        pthread_create(&thread, NULL, be_worker, (void *)rank);
    char address[256] = "";
    if (read(address_pipe, address, sizeof address - 1) <= 0)
        _exit(1);
    gl_api_batch batch = GRAMLINE__V1__GENERATE_REQUEST__INIT;
    batch.requests = gl_alloc(sequences, sizeof(gl_api_request *));
    for (; batch.n_requests < sequences; batch.n_requests++)
        batch.requests[batch.n_requests] = make_request((uint32_t)batch.n_requests);
    gl_rpc_client *client;
    require(gl_rpc_client_connect(&(gl_rpc_connection){.address = address}, &client, &err));
    gl_rpc_stream *stream = gl_rpc_stream_start(client, GL_GENERATE, &batch.base, 0);
    for (void *reply;
         (reply = gl_rpc_stream_read(stream, &gramline__v1__generate_response__descriptor));)
        gl_message_free(reply);
    pthread_join(thread, NULL);
}

/* ---- The coordinator. */

static gl_status carry_on(void *context, gl_error *unused) {
    (void)context, (void)unused;
    return GL_OK;
}

static gl_cluster *gather_workers(const gl_model *model, gl_rendezvous *place) {
    gl_cluster *cluster = gl_cluster_create(stages * lanes, (gl_watch){.check = carry_on});
    require(gl_cluster_gather(cluster, place, &err));
    for (uint32_t rank = 0; rank < cluster->worker_count; rank++) {
        cluster->workers[rank].stage = rank / lanes;
        cluster->workers[rank].lane = rank % lanes;
    }
    cluster->layout.stages = stages;
    cluster->layout.lanes = lanes;
    cluster->layout.tp_size = 1;
    cluster->sizing =
        gl_choose_sizing(model, false, &(gl_deploy_options){.max_batch_tokens = BATCH_TOKENS});
    cluster->sizing.max_context = PROMPT_TOKENS + OUTPUT_TOKENS;
    cluster->sizing.max_sequences = sequences;
    cluster->pages = sequences * cluster->sizing.max_context / GL_PAGE_TOKENS / lanes;
    return cluster;
}

/* Returns once every sequence is decoding, and they have made `tokens` in all. */
static uint64_t await_tokens(gl_engine *engine, uint64_t tokens) {
    for (;; gl_sleep(0.02)) {
        require(gl_engine_health(engine, &err));
        gl_engine_status status = gl_engine_get_status(engine);
        if (status.running == sequences && status.completion_tokens >= tokens)
            return status.completion_tokens;
        if (status.running + status.waiting < status.prompt_tokens / PROMPT_TOKENS)
            require(gl_fail(&err, GL_INTERNAL, "a request ended before the measurement did"));
    }
}

static double seconds_of(clockid_t clock) {
    struct timespec used;
    clock_gettime(clock, &used);
    return (double)used.tv_sec + (double)used.tv_nsec / 1e9;
}

static void note_clock(void *context, const gl_update *update) {
    clockid_t clock;
    if (update->finish != GL_UNFINISHED && pthread_getcpuclockid(pthread_self(), &clock) == 0)
        atomic_store((_Atomic clockid_t *)context, clock);
}

/* A request with nothing to compute is answered on the engine's thread. */
static clockid_t find_engine_clock(gl_engine *engine) {
    _Atomic clockid_t clock = CLOCK_REALTIME;
    gl_request nothing = {.prompt = gl_alloc(1, sizeof(int32_t)), .prompt_length = 1};
    gl_engine_submit(engine, &nothing, 0, note_clock, &clock);
    while (clock == CLOCK_REALTIME)
        gl_sleep(0.001);
    return clock;
}

static int compare_doubles(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void print_rounds(const char *label, double ms[ROUNDS]) {
    qsort(ms, ROUNDS, sizeof *ms, compare_doubles);
    printf("%-48s %.3f (%.3f to %.3f)\n", label, ms[ROUNDS / 2], ms[0], ms[ROUNDS - 1]);
}

static void measure(gl_engine *engine) {
    const clockid_t clocks[] = {find_engine_clock(engine), CLOCK_PROCESS_CPUTIME_ID};
    uint64_t round = (uint64_t)round_tokens * sequences;
    uint64_t done = await_tokens(engine, await_tokens(engine, 0) + round / 4);
    double ms[GL_COUNT(clocks)][ROUNDS];
    for (int i = 0; i < ROUNDS; i++) {
        double began[] = {seconds_of(clocks[0]), seconds_of(clocks[1])};
        uint64_t tokens = await_tokens(engine, done + round) - done;
        double steps = (double)tokens * stages / sequences;
        for (size_t j = 0; j < GL_COUNT(clocks); j++)
            ms[j][i] = 1000 * (seconds_of(clocks[j]) - began[j]) / steps;
        done += tokens;
    }
    printf("%u sequences on %u x %u workers: ms a step, the median of %d rounds\n", sequences,
           stages, lanes, ROUNDS);
    print_rounds("engine: results, text, updates, plan, pack, send", ms[0]);
    print_rounds("all threads, with gRPC's streaming of updates", ms[1]);
}

static void be_coordinator(const gl_model *model, gl_rendezvous *place, int address_pipe) {
    gl_cluster *cluster = gather_workers(model, place);
    gl_tokenizer *tokenizer;
    gl_api_request defaults;
    gl_server *server;
    require(gl_tokenizer_load(info->folder, &tokenizer, &err));
    gl_chat *chat = gl_chat_load(info->folder, tokenizer);
    require(gl_request_defaults_load(info->folder, &defaults, &err));
    require(gl_server_start(&(gl_server_options){.rpc.address = "127.0.0.1:0"}, &server, &err));
    defaults.max_tokens = OUTPUT_TOKENS;
    gl_baseline baseline;
    require(
        gl_baseline_take(info->path, model, tokenizer, chat, &defaults, GL_BF16, &baseline, &err));
    cluster->baseline = &baseline;
    gl_engine *engine = gl_engine_start(cluster, tokenizer, chat, true);
    gl_server_serve(server, engine, &defaults);
    dprintf(address_pipe, "%s", gl_server_address(server));
    measure(engine);
    gl_engine_stop(engine);
    gl_server_stop(server);
    gl_engine_destroy(engine);
    gl_chat_destroy(chat);
    gl_tokenizer_destroy(tokenizer);
    gl_cluster_release(cluster);
    gl_baseline_clear(&baseline);
}

int main(int argc, char **argv) {
    const char *folder = GL_SOURCE_DIR "/launch/demo/model";
    const gl_option options[] = {
        {"--model", "DIR", "gives the tokenizer (default: the demo model)", .text = &folder},
        {"--sequences", "N", "running at once (default: 256)", .number = &sequences},
        {"--stages", "P", "(default: 1)", .number = &stages},
        {"--lanes", "L", "(default: 1)", .number = &lanes},
        {"--tokens", "N", "of each sequence in a round (default: 40)", .number = &round_tokens},
    };
    const gl_command command = {"Measures the coordinator's processor time for one decode step.",
                                "coordinator_bench --sequences 2560", options, GL_COUNT(options)};
    int status;
    if (!gl_parse_options(&command, argc, argv, &status))
        return status;
    if (sequences > GL_CALL_WINDOW)
        require(gl_fail(&err, GL_INVALID_ARGUMENT,
                        "--sequences is %u, but one call runs at most %d", sequences,
                        GL_CALL_WINDOW));

    gl_model *model;
    gl_rendezvous *place;
    int address_pipe[2];
    require(gl_model_open(folder, &(gl_model_options){.random_weights = true}, &model, &err));
    info = gl_model_describe(model);
    require(gl_rendezvous_open(false, &place, &ticket, &err));
    pid_t child = pipe(address_pipe) == 0 ? fork() : -1;
    if (child < 0)
        require(gl_fail(&err, GL_RESOURCE_EXHAUSTED, "cannot start a process"));
    if (child == 0) {
        close(address_pipe[1]);
        be_workers_and_client(address_pipe[0]);
    }
    be_coordinator(model, place, address_pipe[1]);
    gl_rendezvous_close(place);
    gl_model_close(model);
    return waitpid(child, &status, 0) != child || status != 0;
}
