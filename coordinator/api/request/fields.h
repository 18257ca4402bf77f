/* fields.h: the table of a request's fields, and the checks that hold whatever the model.
 *
 * A new field is a line in proto/inference.proto, a row in the table in fields.c, and a line in the
 * Python client's Request; tests hold the last two to the first. JSON lines, OpenAI's bodies and
 * Triton's parameters then take it, and it is checked and given its default. A scalar sampling
 * option also needs its member of gl_sampling_params, which its row fills. */
#ifndef GL_COORDINATOR_API_REQUEST_FIELDS_H
#define GL_COORDINATOR_API_REQUEST_FIELDS_H
#include <stdbool.h>

#include "base/status.h"
#include "kernels/sampling_params.h"
#include "proto/inference.h"

enum {
    GL_MAX_ID_BYTES = 1024,
    GL_MAX_PROMPT_BYTES = 16 << 20,
    GL_MAX_MESSAGES = 1 << 18,
    GL_MAX_JSON_BYTES = 1 << 20, /* of tools, and of each other field that is JSON text */
    GL_MAX_STOPS = 256,
    GL_MAX_STOP_BYTES = 1024,
    GL_MAX_STOP_TOKENS = 4096, /* and of each list of suppressed tokens */
    GL_MAX_LOGIT_BIASES = 1024,
};

/* Where an option of the sampling kernel goes, and its value if nobody sets it. */
typedef struct {
    bool is_option;
    bool is_float; /* or else the member is a uint32_t, and the field an int32 */
    size_t offset; /* in gl_sampling_params */
    float neutral;
} gl_field_sampling;

/* All that is known of a field of Request, beyond what protobuf's descriptor says. */
typedef struct {
    const char *name;
    const char *expected;   /* it ends the sentence "NAME is ..., but must be" */
    float least, most;      /* of a number, which must be in a oneof; both are 0 for any value */
    size_t longest;         /* a string's bytes, or a list's entries; 0 for any length */
    const char *config_key; /* the key of generation_config.json that gives its default, or NULL */
    gl_field_sampling sampling;
    /* The model's defaults have its neutral value even if the checkpoint is silent. Leave this off
     * in a new row, because the defaults are part of every model's system_fingerprint. */
    bool always_in_defaults;
    bool in_vllm;    /* vLLM's SamplingParams has it too, so Triton's clients may send it */
    bool with_audio; /* a request for a speech model may have it */
} gl_field;

extern const gl_field gl_fields[];
extern const size_t gl_field_count;

/* Returns NULL if a request has no such field. */
const gl_field *gl_field_find(const char *name);
const ProtobufCFieldDescriptor *gl_field_descriptor(const gl_field *field);
/* A field outside a oneof counts as set unless it is empty or false. */
bool gl_field_is_set(const gl_api_request *request, const gl_field *field);
/* Takes each sampling option from the request, or else from the defaults, or else its neutral
 * value. */
gl_sampling_params gl_fields_sampling(const gl_api_request *request,
                                      const gl_api_request *defaults);

/* Fails with "LABEL is SHOWN, but must be ...", and what the field called `name` takes. */
gl_status gl_field_refuse(const char *name, const char *label, const char *shown, gl_error *err);
/* Checks the ranges of numbers, the lengths of lists, and the size and encoding of text. */
gl_status gl_fields_check(const gl_api_request *request, gl_error *err);
/* Checks the ids of the list called `name` against a vocabulary's size. */
gl_status gl_token_ids_check(const char *name, const int32_t *ids, size_t count, uint32_t vocab,
                             gl_error *err);
/* Whether an id can be sent back: a reply with bad UTF-8 would fail the client's whole call. */
bool gl_id_is_valid(ProtobufCBinaryData id);

#endif
