#include "coordinator/server/http/generate.h"

#include <stdlib.h>

#include "coordinator/server/http/call.h"

/* An unpacked message takes about this many times its size on the wire. */
enum { UNPACKED_COPIES = 4 };

typedef struct {
    gl_openai_model model;
    gl_openai_exchange *exchange;
    gl_http_call call;
    uint64_t held; /* the bytes of the exchange: its requests, and the updates that it keeps */
} generation;

static void release(void *state) {
    generation *g = state;
    gl_http_call_cancel(&g->call);
    gl_openai_exchange_destroy(g->exchange);
    free(g);
}

static gl_status read_exchange(gl_http_request *request, generation *g, gl_error *err) {
    gl_openai_endpoint endpoint;
    json_t *body;
    GL_TRY(gl_openai_find_endpoint(request->path, &endpoint, err));
    GL_TRY(gl_http_read_json(request, &body, err));
    gl_status status = gl_http_choose_model(request, body, &g->model, err);
    if (status == GL_OK)
        status = gl_openai_exchange_create(body, endpoint, &g->model, &g->exchange, err);
    json_decref(body);
    return status;
}

/* Waits for the batch's next updates, and adds what they give to the reply. */
static gl_status advance(gl_http_request *request, gl_error *err) {
    generation *g = request->state;
    gl_api_response *response;
    GL_TRY(gl_http_call_read(&g->call, &response, err));
    if (!response) {
        gl_openai_exchange_finish(g->exchange, &request->reply);
    } else {
        for (size_t i = 0; i < response->n_updates; i++)
            gl_openai_exchange_add(g->exchange, response->updates[i], &request->reply);
        if (!gl_openai_exchange_streams(g->exchange))
            g->held += UNPACKED_COPIES * protobuf_c_message_get_packed_size(&response->base);
        gl_message_free(response);
    }
    return gl_http_reserve(request, g->held + request->reply.size, err);
}

static bool stream_more(gl_http_request *request) {
    generation *g = request->state;
    gl_error err;
    if (advance(request, &err) != GL_OK) {
        gl_http_call_cancel(&g->call);
        request->reply.size = 0; /* there may be no memory for it */
        gl_openai_exchange_fail(g->exchange, (int)gl_http_status(request, &err), err.message,
                                &request->reply);
    }
    return g->call.call != NULL;
}

gl_status gl_http_generate(gl_http_request *request, gl_error *err) {
    generation *g = request->state = gl_alloc(1, sizeof *g);
    request->release = release;
    GL_TRY(read_exchange(request, g, err));
    const gl_api_batch *batch = gl_openai_exchange_batch(g->exchange);
    g->held = batch->n_requests * sizeof(gl_api_request) +
              UNPACKED_COPIES * protobuf_c_message_get_packed_size(&batch->base);
    GL_TRY(gl_http_reserve(request, g->held, err));
    g->call = gl_http_call_start(request, batch);
    /* A stream's headers wait for its first update, so that a refusal gets a status of its own. */
    bool streams = gl_openai_exchange_streams(g->exchange);
    do
        GL_TRY(advance(request, err));
    while (!streams && g->call.call);
    request->type = streams ? GL_HTTP_EVENTS : GL_HTTP_JSON;
    request->more = g->call.call ? stream_more : NULL;
    return GL_OK;
}
