/* logit_rules.h: gathers all that biases or forbids a request's tokens into one rule a token. */
#ifndef GL_COORDINATOR_API_REQUEST_LOGIT_RULES_H
#define GL_COORDINATOR_API_REQUEST_LOGIT_RULES_H
#include "base/status.h"
#include "coordinator/scheduler/request.h"
#include "proto/inference.h"

/* Fills out->logit_rules and out->min_tokens, once `out` has its lengths. The request's fields must
 * have been checked. `ends` are the model's end-of-text ids. */
gl_status gl_logit_rules_take(const gl_api_request *request, const gl_api_request *defaults,
                              const int32_t *ends, size_t end_count, uint32_t vocab,
                              gl_request *out, gl_error *err);

#endif
