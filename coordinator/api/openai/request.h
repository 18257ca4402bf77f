/* request.h: reads the body of an OpenAI completion, chat completion or response. It knows nothing
 * of how the body arrived, so any front end can use it. */
#ifndef GL_COORDINATOR_API_OPENAI_REQUEST_H
#define GL_COORDINATOR_API_OPENAI_REQUEST_H
#include <jansson.h>
#include <stdbool.h>

#include "base/status.h"
#include "proto/inference.h"

typedef enum { GL_OPENAI_COMPLETION, GL_OPENAI_CHAT, GL_OPENAI_RESPONSE } gl_openai_endpoint;

typedef struct {
    gl_openai_endpoint endpoint;
    char *model;        /* NULL unless the body has a string there */
    bool has_bad_model; /* the body's `model` is no string, or has a NUL */
    uint32_t choices_per_prompt;
    bool echo, includes_reasoning, returns_token_ids, names_tokens_by_id;
    bool lists_prompt_logprobs; /* as vLLM does, apart from any echo */
    char *settings;             /* for a response: the members that it repeats, as JSON */
    gl_api_request **requests;  /* one for each choice, prompt after prompt */
    uint32_t request_count;
} gl_openai_request;

/* Takes a path such as /v1/completions. NULL fails as a missing one. */
gl_status gl_openai_find_endpoint(const char *url, gl_openai_endpoint *endpoint, gl_error *err);
/* Checks names and types, and leaves ranges to the call. It changes `body`. After a failure *out
 * has the fields that were read before it, and no requests. Clear it in either case. */
gl_status gl_openai_request_read(json_t *body, gl_openai_endpoint endpoint, gl_openai_request *out,
                                 gl_error *err);
/* Frees the requests, and keeps the other fields. */
void gl_openai_request_drop_choices(gl_openai_request *request);
void gl_openai_request_clear(gl_openai_request *request);

#endif
