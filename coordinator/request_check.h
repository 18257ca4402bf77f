/* request_check.h: turns what a client sent into a request that the engine can trust. */
#ifndef GL_REQUEST_CHECK_H
#define GL_REQUEST_CHECK_H
#include "base/quota.h"
#include "coordinator/engine.h"
#include "proto/inference.h"

typedef struct {
    const gl_engine_info *engine;
    gl_api_request defaults; /* max_tokens and every sampling field but the seed are set */
    /* What all of a server's calls share: places for requests, and bytes. NULL without a server. */
    gl_quota *queue, *memory;
    /* A hash of the caller's credentials, which scopes the prefix cache. Zero without a server. */
    uint8_t caller[32];
} gl_request_rules;

/* Takes them from the generation_config.json in a model's folder, if it has one. */
gl_status gl_request_defaults_load(const char *folder, gl_api_request *defaults, gl_error *err);
/* Any thread may call it. On failure the message names the field, and *out holds nothing. */
gl_status gl_request_check(const gl_request_rules *rules, const gl_api_request *request,
                           gl_request *out, gl_error *err);

#endif
