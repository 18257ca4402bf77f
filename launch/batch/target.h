/* target.h: what runs a batch's requests: an engine in this process, or a server. */
#ifndef GL_LAUNCH_BATCH_TARGET_H
#define GL_LAUNCH_BATCH_TARGET_H
#include "coordinator/api/request/check.h"
#include "proto/rpc/client.h"

/* The calls are those of gl_rpc_stream. `requests` must outlive their stream. */
typedef struct gl_batch_target {
    void *(*start)(const struct gl_batch_target *target, const gl_api_batch *requests);
    gl_api_response *(*read)(void *stream);
    gl_status (*finish)(void *stream, gl_error *err);

    gl_identity identity; /* its parts belong to the engine or to `model` */
    gl_rpc_client *client;
    Gramline__V1__ModelInfo *model; /* the server's */
    gl_engine *engine;
    gl_request_rules rules;
} gl_batch_target;

gl_batch_target gl_target_of_engine(gl_engine *engine, const gl_api_request *defaults);
/* Fails if the server does not answer, or is not ready. Calls then fail if its model changes. */
gl_status gl_target_of_server(gl_rpc_client *client, gl_batch_target *target, gl_error *err);
/* Lets gl_target_token answer for a server. */
gl_status gl_target_fetch_tokens(gl_batch_target *target, gl_error *err);
void gl_target_clear(gl_batch_target *target);

/* The checkpoint's path. */
const char *gl_target_model(const gl_batch_target *target);
/* As gl_tokenizer_token. It is empty if the model has no tokenizer. */
gl_text gl_target_token(const gl_batch_target *target, int32_t id);

#endif
