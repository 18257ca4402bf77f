/* target.h: what runs a batch's requests: an engine in this process, or a server. Both go through
 * coordinator/api, so the rest of a batch's code cannot tell them apart. */
#ifndef GL_LAUNCH_BATCH_TARGET_H
#define GL_LAUNCH_BATCH_TARGET_H
#include "coordinator/api/served_model.h"
#include "proto/rpc/client.h"

typedef struct gl_batch_target {
    /* These make one Generate call, as gl_rpc_stream's functions do. `requests` must outlive their
     * stream. */
    void *(*start)(const struct gl_batch_target *target, const gl_api_batch *requests);
    gl_api_response *(*read)(void *stream);
    gl_status (*finish)(void *stream, gl_error *err);
    /* This is GetModelInfo. *model is for gl_message_free. */
    gl_status (*describe)(const struct gl_batch_target *target, bool with_tokens, void **model,
                          gl_error *err);

    gl_served_model *model;
    gl_identity identity; /* its parts belong to `model` */

    gl_rpc_client *client; /* NULL unless it is a server */
    gl_engine *engine;     /* NULL if it is one */
    gl_request_rules rules;
} gl_batch_target;

gl_batch_target gl_target_of_engine(gl_engine *engine, const gl_api_request *defaults);
/* Fails if the server does not answer, or is not ready. Calls then fail if its model changes. */
gl_status gl_target_of_server(gl_rpc_client *client, gl_batch_target *target, gl_error *err);
/* Adds the vocabulary to `model`, for OpenAI's responses, which name their tokens. */
gl_status gl_target_fetch_tokens(gl_batch_target *target, gl_error *err);
/* Every target must be cleared, even one that failed to connect. */
void gl_target_clear(gl_batch_target *target);

#endif
