/* The input is a letter and then what one end of a control link sent: C for the coordinator, whose
 * bytes go to a worker, and anything else for a worker, whose bytes go to an engine. */
#include <arpa/inet.h>
#include <pthread.h>
#include <sys/socket.h>
#include <unistd.h>

#include "model/cost/costs.h"
#include "parallel/control/control.h"
#include "tests/fuzz/fuzzer.h"
#include "tests/fuzz/mutate.h"
#include "tests/fuzz/rig.h"

enum { HEADER_BYTES = 4, MOST_INPUT_BYTES = 100 << 10, MOST_SIZE = 4096 };
#define ENGINE_MODEL "longcat-odd"

/* Takes the first message off `rest`. Its bytes are NULL if no whole one is there. */
static gl_text next_message(gl_text *rest) {
    uint32_t size;
    if (rest->size < HEADER_BYTES)
        return (gl_text){0};
    memcpy(&size, rest->bytes, HEADER_BYTES);
    size = ntohl(size);
    if (size > rest->size - HEADER_BYTES)
        return (gl_text){0};
    gl_text message = {rest->bytes + HEADER_BYTES, size};
    *rest = gl_text_slice(*rest, HEADER_BYTES + size, rest->size);
    return message;
}

static void append_frame(gl_text_buffer *to, gl_text message) {
    uint32_t size = htonl((uint32_t)message.size);
    gl_text_append(to, (gl_text){(char *)&size, HEADER_BYTES});
    gl_text_append(to, message);
}

static gl_text frame_of(gl_text message) {
    return (gl_text){message.bytes - HEADER_BYTES, message.size + HEADER_BYTES};
}

static gl_to_worker *unpack_request(gl_text message) {
    return gramline__control__to_worker__unpack(NULL, message.size, (const uint8_t *)message.bytes);
}

static void send_all(int socket, gl_text bytes) {
    (void)send(socket, bytes.bytes, bytes.size, MSG_NOSIGNAL); /* the reader may have given up */
}

static fuzz_outcome run_fixture(const char *fixture, const gl_model_options *options,
                                void (*work)(int socket)) {
    gl_model *model;
    gl_error err;
    fuzz_rig rig = {.work = work, .use = fuzz_send_requests};
    assert(gl_model_open(fixture, options, &model, &err) == GL_OK);
    assert(gl_request_defaults_load(fixture, &rig.defaults, &err) == GL_OK);
    rig.model = model;
    fuzz_outcome outcome = fuzz_rig_run(&rig);
    gl_request_defaults_clear(&rig.defaults);
    gl_model_close(model);
    return outcome;
}

/* ---- To a worker. */

/* A coordinator may rightly name any folder, and ask for much memory or time. */
static bool is_modest(const gl_to_worker *request) {
    if (request->kind_case == GRAMLINE__CONTROL__TO_WORKER__KIND_START)
        return request->start->kv_pages <= MOST_SIZE / 16 && request->start->state_slots <= 64;
    if (request->kind_case != GRAMLINE__CONTROL__TO_WORKER__KIND_SETUP)
        return request->kind_case != GRAMLINE__CONTROL__TO_WORKER__KIND_MEASURE;
    const Gramline__Control__Setup *setup = request->setup;
    bool modest = fuzz_stays_inside(setup->model) && setup->max_batch_tokens <= MOST_SIZE &&
                  setup->max_context <= MOST_SIZE && setup->max_sequences <= MOST_SIZE;
    for (size_t i = 0; i < setup->n_loras; i++)
        modest &= fuzz_stays_inside(setup->loras[i]->folder);
    return modest;
}

static void *discard_replies(void *socket) {
    for (char bytes[4096]; read(*(int *)socket, bytes, sizeof bytes) > 0;)
        continue;
    return NULL;
}

static void give_to_worker(gl_text requests) {
    bool modest = true;
    for (gl_text rest = requests, message; (message = next_message(&rest)).bytes;) {
        gl_to_worker *request = unpack_request(message);
        modest &= !request || is_modest(request);
        gl_control_free(request);
    }
    int sockets[2];
    pthread_t thread;
    if (!modest)
        return;
    assert(socketpair(AF_UNIX, SOCK_STREAM, 0, sockets) == 0);
    assert(pthread_create(&thread, NULL, discard_replies, &sockets[0]) == 0);
    send_all(sockets[0], requests);
    shutdown(sockets[0], SHUT_WR);
    fuzz_work(sockets[1]);
    pthread_join(thread, NULL);
    close(sockets[0]);
}

/* ---- To an engine. */

static gl_text replies;

static bool is_heartbeat(gl_text message) {
    gl_from_worker *reply =
        gramline__control__from_worker__unpack(NULL, message.size, (const uint8_t *)message.bytes);
    bool is = reply && reply->kind_case == GRAMLINE__CONTROL__FROM_WORKER__KIND_HEARTBEAT;
    gl_control_free(reply);
    return is;
}

/* Sends the first message, and then one more for each that it gets. */
static void play_worker(int socket) {
    gl_control *link = gl_control_adopt(socket);
    gl_to_worker *request = NULL;
    gl_error closed;
    for (gl_text message; (message = next_message(&replies)).bytes;) {
        send_all(socket, frame_of(message));
        if (is_heartbeat(message))
            continue;
        if (gl_control_receive(link, -1, &request, &closed) != GL_OK)
            break;
        gl_control_free(request);
    }
    send_all(socket, replies);
    gl_control_close(link);
}

void fuzz_try(gl_text input) {
    if (input.size == 0 || input.size > MOST_INPUT_BYTES || chdir(FIXTURES) != 0)
        return;
    replies = gl_text_slice(input, 1, input.size);
    if (input.bytes[0] == 'C')
        give_to_worker(replies);
    else
        run_fixture(ENGINE_MODEL, &(gl_model_options){.random_weights = true}, play_worker);
}

gl_text_buffer fuzz_mutate(gl_text input) {
    gl_text rest = gl_text_slice(input, GL_MIN(input.size, 1), input.size), chosen = {0}, message;
    for (size_t seen = 1; (message = next_message(&rest)).bytes; seen++)
        if (fuzz_choose(seen) == 0)
            chosen = message;
    gl_text_buffer frames = {0};
    if (!chosen.bytes)
        return frames;
    gl_text_buffer changed =
        fuzz_mutate_message(input.bytes[0] == 'C' ? &gramline__control__to_worker__descriptor
                                                  : &gramline__control__from_worker__descriptor,
                            chosen);
    if (fuzz_choose(16) == 0)
        append_frame(&frames, chosen);
    append_frame(&frames, gl_text_of(&changed));
    free(changed.bytes);
    return fuzz_splice(input, frame_of(chosen), frames);
}

/* ---- Seeds are recorded from real runs, so that they follow control.proto. */

static gl_text_buffer recorded[2]; /* from the coordinator, and from the worker */

static void *work_at(void *socket) {
    fuzz_work(*(int *)socket);
    return NULL;
}

static void work_and_record(int coordinator) {
    int sockets[2];
    pthread_t thread;
    assert(socketpair(AF_UNIX, SOCK_STREAM, 0, sockets) == 0);
    assert(pthread_create(&thread, NULL, work_at, &sockets[1]) == 0);
    struct pollfd ends[] = {{.fd = coordinator, .events = POLLIN},
                            {.fd = sockets[0], .events = POLLIN}};
    while (poll(ends, 2, -1) > 0) {
        char bytes[4096];
        int from = ends[1].revents != 0;
        ssize_t size = read(ends[from].fd, bytes, sizeof bytes);
        if (size <= 0)
            break;
        gl_text_append(&recorded[from], (gl_text){bytes, (size_t)size});
        send_all(ends[!from].fd, (gl_text){bytes, (size_t)size});
    }
    close(coordinator);
    close(sockets[0]);
    pthread_join(thread, NULL);
}

static void drop_fixtures_folder(char *path) {
    char *folder = realpath(FIXTURES, NULL);
    const char *rest = path + strlen(folder) + 1;
    memmove(path, rest, strlen(rest) + 1);
    free(folder);
}

static void append_request(gl_text_buffer *seed, const gl_to_worker *request) {
    uint8_t packed[4096];
    assert(protobuf_c_message_get_packed_size(&request->base) <= sizeof packed);
    append_frame(seed, (gl_text){(char *)packed, protobuf_c_message_pack(&request->base, packed)});
}

/* No recorded request drafts or has a mask. This step verifies two drafts, with masks, a penalty
 * and a snapshot. */
static void append_verifying_step(gl_text_buffer *seed, const gl_model_info *info,
                                  const gl_start_message *start, uint32_t position) {
    int32_t tokens[] = {1, 2, 1}, history[] = {1, 2};
    gl_sampling_params params = gl_neutral_sampling();
    params.presence_penalty = 1;
    gl_sampling_message sampling = GRAMLINE__CONTROL__SAMPLING__INIT;
    sampling.params = (ProtobufCBinaryData){sizeof params, (uint8_t *)&params};
    sampling.n_seen_tokens = sampling.n_seen_generated = 1;
    sampling.seen_tokens = tokens;
    sampling.seen_generated = &(uint32_t){1};
    sampling.masked = true;
    Gramline__Control__Snapshot snapshot = GRAMLINE__CONTROL__SNAPSHOT__INIT;
    snapshot.tokens = 2;
    snapshot.slot = 1;
    gl_span_message span = GRAMLINE__CONTROL__SPAN__INIT;
    span.first_position = (uint32_t)(span.n_history = position);
    span.history = history;
    span.n_tokens = 1 + (span.drafts = 2);
    span.tokens = tokens;
    span.n_pages = 1;
    span.pages = &(int32_t){0};
    span.sampling = &sampling;
    span.n_snapshots = start->state_slots > 1;
    span.snapshots = &(Gramline__Control__Snapshot *){&snapshot};
    gl_lane_message lane = GRAMLINE__CONTROL__LANE__INIT;
    lane.n_spans = 1;
    lane.spans = &(gl_span_message *){&span};
    gl_step_message step = GRAMLINE__CONTROL__STEP__INIT;
    step.n_lanes = 1;
    step.lanes = &(gl_lane_message *){&lane};
    step.masked = true;
    append_request(seed, GL_TO_WORKER(STEP, step, &step));
    Gramline__Control__Masks masks = GRAMLINE__CONTROL__MASKS__INIT;
    masks.words.len = GL_COUNT(tokens) * gl_mask_words(info) * sizeof(uint32_t);
    masks.words.data = memset(gl_alloc(masks.words.len, 1), 0x55, masks.words.len);
    append_request(seed, GL_TO_WORKER(MASKS, masks, &masks));
    free(masks.words.data);
}

/* With paths from the fixtures' folder, so that a kept input works in any checkout. With `drafts`,
 * the steps are two that verify, of which the second goes back into the first. */
static void add_coordinator_seed(gl_text rest, bool tables_on_disk, const gl_model_info *drafts) {
    gl_to_worker *first = unpack_request(next_message(&rest));
    drop_fixtures_folder(first->setup->model);
    for (size_t i = 0; i < first->setup->n_loras; i++)
        drop_fixtures_folder(first->setup->loras[i]->folder);
    first->setup->tables_on_disk = tables_on_disk;
    first->setup->max_drafts = drafts ? 2 : first->setup->max_drafts;
    gl_text_buffer seed = {0};
    gl_text_append(&seed, fuzz_text("C"));
    append_request(&seed, first);
    if (drafts) {
        gl_to_worker *second = unpack_request(next_message(&rest));
        assert(second->kind_case == GL_FOR_WORKER(START));
        append_request(&seed, second);
        append_verifying_step(&seed, drafts, second->start, 0);
        append_verifying_step(&seed, drafts, second->start, 2);
        gl_control_free(second);
    } else {
        gl_text_append(&seed, rest);
    }
    fuzz_add_seed(gl_text_of(&seed));
    free(seed.bytes);
    gl_control_free(first);
}

static void record(const char *fixture, const char *lora) {
    gl_model_options options = {.lora_count = lora != NULL, .loras = {{"adapter", lora}}};
    gl_text_append(&recorded[1], fuzz_text("W"));
    assert(run_fixture(fixture, &options, work_and_record) == FUZZ_SERVED);
    add_coordinator_seed(gl_text_of(&recorded[0]), false, NULL);
    gl_model *model;
    gl_error err;
    assert(gl_model_open(fixture, &options, &model, &err) == GL_OK);
    if (!gl_is_speech_model(gl_model_describe(model)))
        add_coordinator_seed(gl_text_of(&recorded[0]), false, gl_model_describe(model));
    gl_model_close(model);
    if (strcmp(fixture, ENGINE_MODEL) == 0) {
        add_coordinator_seed(gl_text_of(&recorded[0]), true, NULL);
        fuzz_add_seed(gl_text_of(&recorded[1]));
    }
    recorded[0].size = recorded[1].size = 0;
}

void fuzz_make_seeds(void) {
    assert(chdir(FIXTURES) == 0);
    record(ENGINE_MODEL, NULL);
    record("qwen4-exp-odd", NULL);
    record("parakeet-tdt-tiny", NULL);
    record("llama-tiny", "lora/llama-tiny/narrow");
}
