/* identity.h: what decides a request's result: the weights, config, tokenizer, chat template,
 * adapters, dtype, quantisation and sampling defaults. The layout, the host and the build are no
 * part of it. Result files keep it, so an unchanged model must have the same one in every release.
 */
#ifndef GL_COORDINATOR_CLUSTER_IDENTITY_H
#define GL_COORDINATOR_CLUSTER_IDENTITY_H
#include <jansson.h>

#include "coordinator/text/chat_template.h"
#include "coordinator/text/tokenizer/tokenizer.h"
#include "model/fingerprint.h"
#include "proto/inference.h"

typedef struct {
    char *parts;          /* a JSON object on one line; its owner frees it */
    char fingerprint[20]; /* a hash of those, which users see as system_fingerprint */
} gl_identity;

/* `tokenizer` may be NULL. */
gl_identity gl_identity_of(const gl_model_info *model, const gl_fingerprint *files,
                           const gl_tokenizer *tokenizer, const gl_chat *chat,
                           const gl_api_request *defaults, gl_dtype dtype);
/* Takes the `parts` of two identities. If they differ, it fails with GL_FAILED_PRECONDITION and a
 * message that lists where, such as "the weights; --dtype (bf16, now f32)". */
gl_status gl_identity_compare(const json_t *earlier, const json_t *now, gl_error *err);

#endif
