#include "coordinator/api/openai/exchange.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/json.h"
#include "base/memory.h"
#include "coordinator/api/json_text.h"
#include "coordinator/api/openai/choice.h"
#include "coordinator/api/openai/response.h"
#include "coordinator/api/openai/responses_output.h"

struct gl_openai_exchange {
    gl_openai_request request;
    gl_api_batch batch;
    const gl_served_model *served;
    uint64_t number; /* random, for the response's id */
    bool streams, streams_usage;
    gl_api_result *results; /* by choice; a stream keeps only what comes before an echo */

    /* A stream has `events` if it is a response's, and otherwise the rest. */
    gl_responses_stream *events;
    gl_text_buffer head;          /* what every chunk starts with */
    gl_openai_progress *progress; /* by choice */
    gl_openai_usage usage;
};

static gl_status read_body(gl_openai_exchange *x, json_t *body, gl_openai_endpoint endpoint,
                           gl_error *err) {
    const json_t *options = gl_json_field(body, "stream_options");
    if (options && !json_is_object(options))
        return gl_fail(err, GL_INVALID_ARGUMENT, "stream_options must be an object");
    GL_TRY(gl_json_optional_flag(body, "stream", &x->streams, err));
    GL_TRY(gl_json_optional_flag(options, "include_usage", &x->streams_usage, err));
    if (x->streams && gl_json_field(body, "prompt_logprobs"))
        return gl_fail(err, GL_INVALID_ARGUMENT, "prompt_logprobs cannot go with stream");
    if (getentropy(&x->number, sizeof x->number) != 0)
        return gl_fail(err, GL_INTERNAL, "cannot choose an id: %s", strerror(errno));
    return gl_openai_request_read(body, endpoint, &x->request, err);
}

gl_status gl_openai_exchange_create(json_t *body, gl_openai_endpoint endpoint,
                                    const gl_openai_model *model, gl_openai_exchange **out,
                                    gl_error *err) {
    gl_openai_exchange *x = gl_alloc(1, sizeof *x);
    *out = NULL;
    if (model->adapter && !gl_json_field(body, "adapter"))
        json_object_set_new(body, "adapter", json_string(model->adapter));
    gl_status status = read_body(x, body, endpoint, err);
    if (status != GL_OK) {
        gl_openai_exchange_destroy(x);
        return status;
    }
    free(x->request.model);
    x->request.model = gl_format("%s", model->name);
    x->served = model->served;
    gramline__v1__generate_request__init(&x->batch);
    x->batch.requests = x->request.requests;
    x->batch.n_requests = x->request.request_count;
    x->results = gl_alloc(x->batch.n_requests, sizeof *x->results);
    if (x->streams && endpoint == GL_OPENAI_RESPONSE) {
        x->events = gl_responses_stream_create(&x->request, x->request.model, x->number);
    } else if (x->streams) {
        x->progress = gl_alloc(x->batch.n_requests, sizeof *x->progress);
        gl_put(&x->head, "data: ");
        gl_openai_put_head(&x->head, &x->request, x->served, x->number, true);
    }
    *out = x;
    return GL_OK;
}

const gl_api_batch *gl_openai_exchange_batch(const gl_openai_exchange *exchange) {
    return &exchange->batch;
}

bool gl_openai_exchange_streams(const gl_openai_exchange *exchange) {
    return exchange->streams;
}

/* A token whose text is held back makes no chunk, unless the client wants the token itself. */
static bool is_news(const gl_openai_exchange *x, const gl_api_update *update) {
    return update->text.len > 0 || update->usage || update->n_tool_calls > 0 ||
           (update->reasoning_content.len > 0 && x->request.includes_reasoning) ||
           update->n_logprobs > 0 || (update->n_token_ids > 0 && x->request.returns_token_ids);
}

static void put_chunk(gl_openai_exchange *x, uint32_t index, const gl_api_update *piece,
                      gl_text_buffer *out) {
    gl_text_append(out, gl_text_of(&x->head));
    gl_openai_put_choice(out, &x->request, x->served, index, piece, &x->progress[index]);
    gl_put(out, x->streams_usage ? "], \"usage\": null}\n\n" : "]}\n\n");
}

/* The prompt's scores come in several updates, and go out as one chunk with the first token. A
 * text's ids come only with the last update, so its scores wait for that. */
static void add_to_echo(gl_openai_exchange *x, const gl_api_update *update, gl_text_buffer *out) {
    gl_api_result *result = &x->results[update->index];
    Gramline__V1__Usage nothing = GRAMLINE__V1__USAGE__INIT;
    gl_api_update piece = *update;
    const gl_api_request *asked = x->request.requests[update->index];
    if (piece.n_token_ids > 0 && !(asked->prompt_set_case && asked->logprobs_set_case))
        piece.usage = &nothing; /* this makes the result join what it has */
    gl_api_result_add(result, &piece);
    if (!result->whole)
        return;
    put_chunk(x, update->index, result->whole, out);
    gl_api_result_clear(result);
}

void gl_openai_exchange_add(gl_openai_exchange *exchange, const gl_api_update *update,
                            gl_text_buffer *out) {
    if (update->usage)
        gl_openai_usage_add(&exchange->usage, &exchange->request, update->index, update->usage);
    if (!exchange->streams)
        gl_api_result_add(&exchange->results[update->index], update);
    else if (exchange->events)
        gl_responses_stream_add(exchange->events, update, out);
    else if (exchange->request.echo && !exchange->progress[update->index].has_begun)
        add_to_echo(exchange, update, out);
    else if (is_news(exchange, update))
        put_chunk(exchange, update->index, update, out);
}

void gl_openai_exchange_finish(gl_openai_exchange *exchange, gl_text_buffer *out) {
    if (!exchange->streams)
        gl_openai_put_response(out, &exchange->request, exchange->results, exchange->served,
                               exchange->number);
    if (!exchange->streams || exchange->events)
        return;
    if (exchange->streams_usage) {
        gl_text_append(out, gl_text_of(&exchange->head));
        gl_put(out, "]");
        gl_openai_put_tail(out, exchange->usage);
        gl_put(out, "\n\n");
    }
    gl_put(out, "data: [DONE]\n\n");
}

void gl_openai_exchange_fail(gl_openai_exchange *exchange, int http_status, const char *message,
                             gl_text_buffer *out) {
    if (exchange->events) {
        gl_responses_stream_fail(exchange->events, http_status, message, out);
        return;
    }
    gl_put(out, "data: ");
    gl_openai_put_error_object(out, http_status, NULL, message);
    gl_put(out, "\n\ndata: [DONE]\n\n");
}

void gl_openai_exchange_destroy(gl_openai_exchange *exchange) {
    if (!exchange)
        return;
    for (size_t i = 0; i < exchange->batch.n_requests; i++)
        gl_api_result_clear(&exchange->results[i]);
    free(exchange->results);
    free(exchange->progress);
    free(exchange->head.bytes);
    gl_responses_stream_destroy(exchange->events);
    gl_openai_request_clear(&exchange->request);
    free(exchange);
}
