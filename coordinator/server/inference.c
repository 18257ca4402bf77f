#include "coordinator/server/inference.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "coordinator/api/call.h"
#include "coordinator/api/served_model.h"
#include "coordinator/api/update_pack.h"
#include "coordinator/cluster/cluster.h"
#include "kernels/ops.h"

static void interrupt(void *api_call) {
    gl_call_interrupt(api_call);
}

static gl_status check_fingerprint(const gl_api_batch *batch, const char *own, gl_error *err) {
    if (!*batch->system_fingerprint || strcmp(batch->system_fingerprint, own) == 0)
        return GL_OK;
    return gl_fail(err, GL_FAILED_PRECONDITION,
                   "the call is for another model: this server's system_fingerprint is %s", own);
}

/* Packed messages that follow each other unpack as one, so the response need not be packed
 * again. */
static void append_fingerprint(gl_text_buffer *response, const gl_identity *identity) {
    gl_api_response tail = GRAMLINE__V1__GENERATE_RESPONSE__INIT;
    tail.system_fingerprint = (char *)identity->fingerprint;
    gl_put_message(response, &tail.base);
}

static gl_status generate(gl_rpc_call *call, const gl_inference *service, gl_error *err) {
    void *batch;
    GL_TRY(gl_rpc_read_one(call, &gramline__v1__generate_request__descriptor, &batch, err));
    const gl_identity *identity = service->rules.engine->identity;
    if (check_fingerprint(batch, identity->fingerprint, err) != GL_OK) {
        gl_message_free(batch);
        return err->status;
    }
    gl_call *api_call =
        gl_call_create(service->engine, &service->rules, batch, gl_rpc_call_deadline(call));
    gl_rpc_on_cancel(call, interrupt, api_call);
    /* A client that waits for the headers before its next call keeps its requests in order. */
    gl_call_admit(api_call);
    gl_rpc_acknowledge(call);
    for (gl_text_buffer response; (response = gl_call_read_packed(api_call)).bytes;) {
        append_fingerprint(&response, identity);
        if (gl_rpc_write_packed(call, response.bytes, response.size, err) != GL_OK)
            gl_call_interrupt(api_call);
        free(response.bytes);
    }
    gl_rpc_on_cancel(call, NULL, NULL);
    gl_status status = gl_call_finish(api_call, err);
    gl_message_free(batch);
    return status;
}

typedef struct {
    Gramline__V1__Worker message;
    uint32_t layers[2];
} worker_row;

static Gramline__V1__Worker *describe_worker(const gl_worker_info *worker, worker_row *row) {
    *row = (worker_row){GRAMLINE__V1__WORKER__INIT, {worker->first_layer, worker->end_layer}};
    Gramline__V1__Worker *message = &row->message;
    message->rank = worker->rank;
    message->stage = worker->stage;
    message->lane = worker->lane;
    message->tp_rank = worker->tp_rank;
    message->n_layers = GL_COUNT(row->layers);
    message->layers = row->layers;
    message->experts = worker->experts;
    message->table_rows = worker->table_rows;
    message->bytes = worker->bytes;
    message->pid = worker->pid;
    message->host = (char *)worker->host;
    message->device = (char *)worker->device;
    return message;
}

static Gramline__V1__Quota describe_quota(const gl_quota *quota) {
    Gramline__V1__Quota message = GRAMLINE__V1__QUOTA__INIT;
    message.total = quota->most;
    message.used = quota->used;
    return message;
}

static char *name_phase(gl_engine_phase phase) {
    return phase == GL_ENGINE_SERVING      ? "serving"
           : phase == GL_ENGINE_RECOVERING ? "recovering"
                                           : "draining";
}

/* Adds the requests to the reply, and sends it. */
static gl_status write_status(gl_rpc_call *call, Gramline__V1__Status reply,
                              const gl_open_requests *list, gl_error *err) {
    reply.n_requests = list ? list->count : 0;
    reply.requests = gl_alloc(reply.n_requests, sizeof(Gramline__V1__OpenRequest *));
    Gramline__V1__OpenRequest *rows = gl_alloc(reply.n_requests, sizeof *rows);
    for (size_t i = 0; i < reply.n_requests; i++) {
        const gl_open_request *request = &list->items[i];
        Gramline__V1__OpenRequest *row = reply.requests[i] = &rows[i];
        gramline__v1__open_request__init(row);
        row->number = request->number;
        row->state = (char *)request->state;
        row->lane = request->lane;
        row->age_seconds = (float)request->age_seconds;
        row->prompt_tokens = request->prompt_tokens;
        row->completion_tokens = request->completion_tokens;
    }
    gl_status status = gl_rpc_write(call, &reply.base, err);
    free(rows);
    free(reply.requests);
    return status;
}

static gl_status get_status(gl_rpc_call *call, const gl_inference *service, gl_error *err) {
    void *request;
    GL_TRY(gl_rpc_read_one(call, &gramline__v1__get_status_request__descriptor, &request, err));
    bool with_requests = ((Gramline__V1__GetStatusRequest *)request)->with_requests;
    gl_message_free(request);
    gl_open_requests *list = with_requests ? gl_alloc(1, sizeof *list) : NULL;
    gl_engine_status now = gl_engine_list_requests(service->engine, list);
    Gramline__V1__Queue queue = GRAMLINE__V1__QUEUE__INIT;
    queue.waiting = now.waiting;
    queue.running = now.running;
    Gramline__V1__Pages pages = GRAMLINE__V1__PAGES__INIT;
    pages.total = now.total_pages;
    pages.used = now.used_pages;
    pages.cached = now.cached_pages;
    pages.free = now.free_pages;
    pages.tokens_per_page = GL_PAGE_TOKENS;
    Gramline__V1__States states = GRAMLINE__V1__STATES__INIT;
    states.total = now.total_states;
    states.used = now.used_states;
    states.cached = now.cached_states;
    states.free = now.free_states;
    Gramline__V1__Counters counters = GRAMLINE__V1__COUNTERS__INIT;
    counters.prompt_tokens = now.prompt_tokens;
    counters.completion_tokens = now.completion_tokens;
    counters.cached_tokens = now.cached_tokens;
    counters.preemptions = now.preemptions;
    counters.drafted_tokens = now.drafted_tokens;
    counters.accepted_tokens = now.accepted_tokens;
    counters.restarts = now.restarts;
    Gramline__V1__Quota places = describe_quota(service->rules.queue);
    Gramline__V1__Quota memory = describe_quota(service->rules.memory);

    gl_cluster *cluster = gl_engine_hold_cluster(service->engine);
    Gramline__V1__Status reply = GRAMLINE__V1__STATUS__INIT;
    reply.queue = &queue;
    reply.pages = &pages;
    reply.states = &states;
    reply.state = name_phase(gl_engine_get_phase(service->engine));
    reply.system_fingerprint = (char *)service->rules.engine->identity->fingerprint;
    reply.counters = &counters;
    reply.places = &places;
    reply.memory = &memory;
    reply.n_workers = cluster->worker_count;
    reply.workers = gl_alloc(reply.n_workers, sizeof(Gramline__V1__Worker *));
    worker_row *rows = gl_alloc(reply.n_workers, sizeof *rows);
    for (size_t i = 0; i < reply.n_workers; i++)
        reply.workers[i] = describe_worker(&cluster->workers[i], &rows[i]);
    gl_status status = write_status(call, reply, list, err);
    free(list);
    free(rows);
    free(reply.workers);
    gl_cluster_release(cluster);
    return status;
}

static gl_status get_model_info(gl_rpc_call *call, const gl_inference *service, gl_error *err) {
    void *request;
    GL_TRY(gl_rpc_read_one(call, &gramline__v1__get_model_info_request__descriptor, &request, err));
    bool with_tokens = ((Gramline__V1__GetModelInfoRequest *)request)->with_tokens;
    gl_message_free(request);
    gl_served_model *model = gl_served_model_describe(&service->rules, with_tokens);
    gl_status status = gl_rpc_write(call, &model->base, err);
    gl_served_model_destroy(model);
    return status;
}

static const gl_method methods[] = {
    {"Generate", .handle = generate},
    {"GetStatus", .handle = get_status, .while_draining = true},
    {"GetModelInfo", .handle = get_model_info, .while_draining = true},
    {0},
};

const gl_service gl_inference_service = {GL_INFERENCE_SERVICE, methods};
