/* fields.h: what each field of a request may hold, whatever the model. */
#ifndef GL_COORDINATOR_API_REQUEST_FIELDS_H
#define GL_COORDINATOR_API_REQUEST_FIELDS_H
#include <stdbool.h>

#include "base/status.h"
#include "proto/inference.h"

enum {
    GL_MAX_ID_BYTES = 1024,
    GL_MAX_PROMPT_BYTES = 16 << 20,
    GL_MAX_MESSAGES = 1 << 18,
    GL_MAX_STOPS = 256,
    GL_MAX_STOP_BYTES = 1024,
    GL_MAX_STOP_TOKENS = 4096, /* and of each list of suppressed tokens */
    GL_MAX_LOGIT_BIASES = 1024,
};

/* Fails with "LABEL is SHOWN, but must be ...", and what the field called `name` takes. */
gl_status gl_field_refuse(const char *name, const char *label, const char *shown, gl_error *err);
/* Checks numbers against their ranges, and text for its size and encoding. */
gl_status gl_fields_check(const gl_api_request *request, gl_error *err);
/* Checks the ids of the list called `name` against a vocabulary's size. */
gl_status gl_token_ids_check(const char *name, const int32_t *ids, size_t count, uint32_t vocab,
                             gl_error *err);
/* Whether an id can be sent back: a reply with bad UTF-8 would fail the client's whole call. */
bool gl_id_is_valid(ProtobufCBinaryData id);

#endif
