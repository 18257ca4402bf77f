#include "launch/batch/target.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "coordinator/api/call.h"

static void *start_here(const gl_batch_target *target, const gl_api_batch *requests) {
    gl_call *call = gl_call_create(target->engine, &target->rules, requests, 0);
    gl_call_admit(call);
    return call;
}

static gl_api_response *read_here(void *stream) {
    return gl_call_read(stream);
}

static gl_status finish_here(void *stream, gl_error *err) {
    return gl_call_finish(stream, err);
}

/* The copy owns all its parts, as a server's answer does. */
static gl_status describe_here(const gl_batch_target *target, bool with_tokens, void **model,
                               gl_error *err) {
    (void)err;
    gl_served_model *served = gl_served_model_describe(&target->rules, with_tokens);
    *model = gl_message_copy(&served->base);
    gl_served_model_destroy(served);
    return GL_OK;
}

typedef struct {
    const gl_batch_target *target;
    gl_rpc_stream *stream;
    bool from_another_model;
} remote_call;

/* One output must not mix the answers of two models, and the channel reconnects unseen. So every
 * call names the model, and every response is checked too, since an older server ignores that. */
static void *start_remote(const gl_batch_target *target, const gl_api_batch *requests) {
    gl_api_batch named = *requests;
    named.system_fingerprint = (char *)target->identity.fingerprint;
    remote_call *call = gl_alloc(1, sizeof *call);
    call->target = target;
    call->stream = gl_rpc_stream_start(target->client, GL_GENERATE, &named.base, 0);
    return call;
}

static gl_api_response *read_remote(void *stream) {
    remote_call *call = stream;
    gl_api_response *response =
        gl_rpc_stream_read(call->stream, &gramline__v1__generate_response__descriptor);
    if (!response || strcmp(response->system_fingerprint, call->target->identity.fingerprint) == 0)
        return response;
    call->from_another_model = true;
    gl_message_free(response);
    return NULL;
}

static gl_status name_difference(const gl_batch_target *target, gl_error *err) {
    gl_batch_target now;
    gl_error difference = {0};
    if (gl_target_of_server(target->client, &now, err) == GL_OK) {
        json_t *earlier = json_loads(target->identity.parts, 0, NULL);
        json_t *parts = json_loads(now.identity.parts, 0, NULL);
        gl_identity_compare(earlier, parts, &difference);
        json_decref(earlier);
        json_decref(parts);
    }
    gl_fail(err, GL_FAILED_PRECONDITION,
            "the server came back with the model %s, which differs in %s",
            now.model ? now.model->path : "of another job",
            difference.status != GL_OK ? difference.message : "system_fingerprint");
    gl_target_clear(&now);
    return GL_FAILED_PRECONDITION;
}

static gl_status finish_remote(void *stream, gl_error *err) {
    remote_call *call = stream;
    gl_status status = gl_rpc_stream_finish(call->stream, err);
    if (status == GL_FAILED_PRECONDITION || call->from_another_model)
        status = name_difference(call->target, err);
    free(call);
    return status;
}

static gl_status describe_remote(const gl_batch_target *target, bool with_tokens, void **model,
                                 gl_error *err) {
    Gramline__V1__GetModelInfoRequest request = GRAMLINE__V1__GET_MODEL_INFO_REQUEST__INIT;
    request.with_tokens = with_tokens;
    return gl_rpc_unary(target->client, GL_GET_MODEL_INFO, &request.base,
                        &gramline__v1__model_info__descriptor, model, err);
}

static gl_status fetch_model(gl_batch_target *target, bool with_tokens, gl_error *err) {
    void *model;
    GL_TRY(target->describe(target, with_tokens, &model, err));
    gl_message_free(target->model);
    target->model = model;
    target->identity.parts = *target->model->identity ? target->model->identity : "{}";
    snprintf(target->identity.fingerprint, sizeof target->identity.fingerprint, "%s",
             target->model->system_fingerprint);
    return GL_OK;
}

gl_batch_target gl_target_of_engine(gl_engine *engine, const gl_api_request *defaults) {
    gl_batch_target target = {start_here,       read_here,
                              finish_here,      describe_here,
                              .engine = engine, .rules = {gl_engine_describe(engine), *defaults}};
    gl_error unused; /* describe_here cannot fail */
    fetch_model(&target, false, &unused);
    return target;
}

gl_status gl_target_of_server(gl_rpc_client *client, gl_batch_target *target, gl_error *err) {
    *target = (gl_batch_target){start_remote, read_remote, finish_remote, describe_remote,
                                .client = client};
    return fetch_model(target, false, err);
}

gl_status gl_target_fetch_tokens(gl_batch_target *target, gl_error *err) {
    return target->model->has_tokenizer ? fetch_model(target, true, err) : GL_OK;
}

void gl_target_clear(gl_batch_target *target) {
    gl_message_free(target->model);
    target->model = NULL;
}
