#include "tests/fuzz/rig.h"

#include <pthread.h>
#include <sys/socket.h>

#include "base/random.h"
#include "coordinator/api/call.h"
#include "coordinator/cluster/deploy.h"
#include "tests/fuzz/fuzzer.h"
#include "worker/worker.h"

enum { CONTEXT = 64, BATCH_TOKENS = 4, PLANNED_WORKERS = 4 };
/* A larger model would be right to take much time or memory. */
enum { MOST_BYTES = 1500 << 10, MOST_TENSORS = 2000, MOST_WORKING_BYTES = 64 << 20 };

bool fuzz_stays_inside(const char *path) {
    return *path != '/' && !strstr(path, "..");
}

void fuzz_work(int socket) {
    gl_usage usage = {0};
    gl_worker_options options = {.control = gl_control_adopt(socket),
                                 .usage = &usage,
                                 .device = {.kind = GL_DEVICE_CPU, .threads = 1}};
    gl_error err;
    gl_control_trust(options.control);
    fuzz_ok(gl_worker_run(&options, &err), &err);
    gl_control_close(options.control);
}

/* Takes over the request. */
static void send_request(gl_engine *engine, const gl_api_request *defaults,
                         gl_api_request *request) {
    gl_request_rules rules = {.engine = gl_engine_describe(engine), .defaults = *defaults};
    gl_api_batch batch = GRAMLINE__V1__GENERATE_REQUEST__INIT;
    batch.requests = &request;
    batch.n_requests = 1;
    gl_call *generation = gl_call_create(engine, &rules, &batch, 0);
    for (gl_api_response *response; (response = gl_call_read(generation));)
        gl_message_free(response);
    gl_error err;
    fuzz_ok(gl_call_finish(generation, &err), &err);
    gl_message_free(request);
}

/* A moment of noise, as 8-bit samples at 16 kHz in Sun's format. */
static gl_api_request *request_with_audio(void) {
    enum { BYTES = 6000 };
    static const char header[] = ".snd\0\0\0\x18\xFF\xFF\xFF\xFF\0\0\0\x02\0\0\x3E\x80\0\0\0\x01";
    uint8_t *file = gl_alloc(BYTES, 1);
    for (size_t i = 0; i < BYTES; i++)
        file[i] = i < sizeof header ? (uint8_t)header[i] : (uint8_t)gl_mix(i);
    gl_api_request *request = fuzz_request("{}");
    request->audio_set_case = GRAMLINE__V1__REQUEST__AUDIO_SET_AUDIO;
    request->audio = (ProtobufCBinaryData){BYTES, file};
    return request;
}

void fuzz_send_requests(gl_engine *engine, const gl_api_request *defaults) {
    static const char *const lines[] = {
        "{'prompt_ids': [1, 0, 2, 0, 3], 'max_tokens': 2, 'seed': 1, "
        "'prompt_logprobs': 1, 'logprobs': 2, 'frequency_penalty': 1, 'ignore_eos': true}",
        "{'prompt_ids': [0], 'max_tokens': 1, 'seed': 1, 'adapter': 'adapter'}",
    };
    for (size_t i = 0; i < GL_COUNT(lines); i++)
        send_request(engine, defaults, fuzz_request(lines[i]));
    send_request(engine, defaults, request_with_audio());
}

typedef struct {
    void (*work)(int socket);
    int socket;
} worker_thread;

static void *run_worker(void *context) {
    const worker_thread *worker = context;
    worker->work(worker->socket);
    return NULL;
}

static gl_status carry_on(void *context, gl_error *err) {
    (void)context, (void)err;
    return GL_OK;
}

static gl_deploy_options small_options(const gl_model *model) {
    const gl_model_info *info = gl_model_describe(model);
    return (gl_deploy_options){.no_checkpoint = info->options.random_weights,
                               .max_batch_tokens = BATCH_TOKENS,
                               .kv_tokens = 2 * CONTEXT,
                               .state_slots = gl_is_speech_model(info) ? 0 : 4,
                               .max_context = GL_MIN(CONTEXT, info->max_context)};
}

static fuzz_outcome coordinate(const fuzz_rig *rig, gl_cluster *cluster) {
    gl_deploy_options options = small_options(rig->model);
    gl_error err;
    if (!fuzz_ok(gl_deploy_plan(cluster, rig->model, &options, &err), &err) ||
        !fuzz_ok(gl_deploy_load(cluster, &err), &err))
        return FUZZ_NOT_LOADED;
    gl_engine *engine = gl_engine_start(cluster, rig->tokenizer, rig->chat, true);
    rig->use(engine, &rig->defaults);
    bool failed = gl_engine_has_failed(engine);
    gl_engine_destroy(engine);
    return failed ? FUZZ_WORKER_FAILED : FUZZ_SERVED;
}

fuzz_outcome fuzz_rig_run(const fuzz_rig *rig) {
    int sockets[2];
    pthread_t thread;
    int paired = socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, sockets);
    assert(paired == 0);
    worker_thread worker = {rig->work, sockets[1]};
    int started = pthread_create(&thread, NULL, run_worker, &worker);
    assert(started == 0);
    gl_cluster *cluster = gl_cluster_create(1, (gl_watch){.check = carry_on});
    cluster->timeouts.heartbeat_seconds = UINT16_MAX; /* this worker has no heart */
    gl_control_trust(cluster->links[0] = gl_control_adopt(sockets[0]));
    gl_baseline baseline;
    gl_error err;
    cluster->baseline = &baseline;
    fuzz_outcome outcome = FUZZ_NOT_LOADED;
    if (fuzz_ok(gl_baseline_take("model", rig->model, rig->tokenizer, rig->chat, &rig->defaults,
                                 GL_BF16, &baseline, &err),
                &err))
        outcome = coordinate(rig, cluster);
    gl_cluster_release(cluster);
    gl_baseline_clear(&baseline);
    pthread_join(thread, NULL);
    return outcome;
}

/* As `gramline plan` does, for GPUs. */
static void plan(const gl_model *model) {
    gl_layout_worker workers[PLANNED_WORKERS];
    for (size_t i = 0; i < PLANNED_WORKERS; i++)
        workers[i] = (gl_layout_worker){0, UINT64_C(64) << 30, UINT64_C(16) << 30, 0};
    gl_sizing sizing = gl_choose_sizing(model, true, &(gl_deploy_options){0});
    gl_layout_request request = gl_sizing_request(&sizing);
    request.workers = workers;
    request.worker_count = PLANNED_WORKERS;
    gl_layout layout;
    gl_error err;
    if (fuzz_ok(gl_layout_plan(&request, &layout, &err), &err)) {
        assert(gl_sizing_caches(&sizing, &layout).kv_tokens > 0);
        free(layout.shares);
    }
    gl_sizing_free(&sizing);
}

static bool is_small(const gl_model *model) {
    gl_release_size size = gl_model_release_size(model);
    gl_stage_plan whole = {.embedding = true,
                           .head = true,
                           .end_layer = gl_model_describe(model)->layers,
                           .lanes = 1,
                           .tp_size = 1,
                           .rows = BATCH_TOKENS};
    gl_stage_cost cost = gl_model_stage_cost(model, (gl_device_traits){0},
                                             (gl_step_limits){BATCH_TOKENS, CONTEXT}, &whole);
    return size.bytes < MOST_BYTES && size.tensors < MOST_TENSORS &&
           cost.working_bytes < MOST_WORKING_BYTES;
}

void fuzz_use_model(const char *folder, const gl_model_options *options) {
    gl_model *model;
    gl_error err;
    if (!fuzz_ok(gl_model_open(folder, options, &model, &err), &err))
        return;
    plan(model);
    fuzz_rig rig = {model, .work = fuzz_work, .use = fuzz_send_requests};
    gl_tokenizer *pieces = NULL;
    if (gl_is_speech_model(gl_model_describe(model)))
        fuzz_ok(gl_tokenizer_load_pieces(folder, &pieces, &err), &err);
    rig.tokenizer = pieces;
    if (is_small(model) && fuzz_ok(gl_request_defaults_load(folder, &rig.defaults, &err), &err))
        assert(fuzz_rig_run(&rig) != FUZZ_WORKER_FAILED); /* a model that loads must run */
    gl_request_defaults_clear(&rig.defaults);
    gl_tokenizer_destroy(pieces);
    gl_model_close(model);
}
