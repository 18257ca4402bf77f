/* rules.h: what a request is checked against. */
#ifndef GL_COORDINATOR_API_REQUEST_RULES_H
#define GL_COORDINATOR_API_REQUEST_RULES_H
#include "base/quota.h"
#include "coordinator/api/request/generation_config.h"
#include "coordinator/engine/engine.h"

/* All that a request is checked against, and the limits that its call counts against. */
typedef struct {
    const gl_engine_info *engine;
    gl_api_request defaults; /* from gl_request_defaults_load */
    /* What all of a server's calls share: places for requests, and bytes. NULL without a server. */
    gl_quota *queue, *memory;
    /* A hash of the caller's credentials, which scopes the prefix cache. Zero without a server. */
    uint8_t caller[32];
    const atomic_bool *cancelled; /* if not NULL, a check stops soon after this becomes true */
} gl_request_rules;

#endif
