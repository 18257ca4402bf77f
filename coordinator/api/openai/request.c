/* A body is rewritten into the fields of a native request, which are then read as usual. So every
 * field of inference.proto's Request may stand in a body, with no change to this file. */
#include "coordinator/api/openai/request.h"

#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "base/memory.h"
#include "coordinator/api/request/json.h"
#include "coordinator/api/request/unknown_field.h"
#include "kernels/ops.h"

enum { MOST_CHOICES = 1024, MOST_CHOICE_BYTES = 32 << 20, DEFAULT_COMPLETION_TOKENS = 16 };

/* These are OpenAI's own, and are turned into native fields. */
static const char *const translated[] = {"model", "n", "max_completion_tokens", "top_logprobs",
                                         "echo"};
/* These have no bearing on the answer. */
static const char *const ignored[] = {"user",
                                      "metadata",
                                      "store",
                                      "service_tier",
                                      "stream",
                                      "stream_options",
                                      "prompt_cache_key",
                                      "safety_identifier",
                                      "parallel_tool_calls",
                                      "return_token_ids"};
/* These are refused, unless they have one of the listed values, which ask for nothing. */
static const char *const unsupported[][2] = {
    {"best_of", "[1, 1.0]"},
    {"suffix", "[\"\"]"},
    {"tools", "[[]]"},
    {"functions", "[[]]"},
    {"tool_choice", "[\"none\", \"auto\"]"},
    {"function_call", "[\"none\", \"auto\"]"},
    {"response_format", "[{\"type\": \"text\"}]"},
    {"modalities", "[[\"text\"]]"},
    {"reasoning_effort", "[]"},
    {"audio", "[]"},
    {"prompt_logprobs", "[]"},
};

static bool is_among(const char *name, const char *const *names, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (strcmp(name, names[i]) == 0)
            return true;
    return false;
}

/* Azure's files leave out the version. */
gl_status gl_openai_find_endpoint(const char *url, gl_openai_endpoint *endpoint, gl_error *err) {
    const char *path = !url ? "" : strncmp(url, "/v1/", 4) == 0 ? url + 3 : url;
    *endpoint = strcmp(path, "/chat/completions") == 0 ? GL_OPENAI_CHAT : GL_OPENAI_COMPLETION;
    if (*endpoint == GL_OPENAI_CHAT || strcmp(path, "/completions") == 0)
        return GL_OK;
    return gl_fail(err, GL_INVALID_ARGUMENT,
                   "url is %.100s, but must be /v1/completions or /v1/chat/completions",
                   url ? url : "missing");
}

static bool is_listed(const json_t *value, const char *list_as_json) {
    json_t *list = json_loads(list_as_json, 0, NULL);
    bool found = false;
    for (size_t i = 0; i < json_array_size(list); i++)
        found = found || json_equal(value, json_array_get(list, i));
    json_decref(list);
    return found;
}

static gl_status drop_ignored_fields(json_t *body, gl_error *err) {
    for (size_t i = 0; i < GL_COUNT(ignored); i++)
        json_object_del(body, ignored[i]);
    for (size_t i = 0; i < GL_COUNT(unsupported); i++) {
        const json_t *value = gl_json_field(body, unsupported[i][0]);
        if (value && !is_listed(value, unsupported[i][1]))
            return gl_fail(err, GL_INVALID_ARGUMENT, "%s is not supported", unsupported[i][0]);
        json_object_del(body, unsupported[i][0]);
    }
    const ProtobufCMessageDescriptor *native = &gramline__v1__request__descriptor;
    const char *name;
    json_t *value, *next;
    json_object_foreach_safe(body, next, name, value) {
        if (json_is_null(value))
            json_object_del(body, name);
        else if (!is_among(name, translated, GL_COUNT(translated)) &&
                 !protobuf_c_message_descriptor_get_field_by_name(native, name))
            return gl_refuse_unknown_field(name, native, translated, GL_COUNT(translated), err);
    }
    return GL_OK;
}

static gl_status translate_chat(json_t *body, const gl_openai_request *out, gl_error *err) {
    if (!json_object_get(body, "messages") || out->echo)
        return gl_fail(err, GL_INVALID_ARGUMENT, "a chat completion %s",
                       out->echo ? "has no echo" : "needs messages");
    bool logprobs = false;
    uint32_t alternatives = 0;
    GL_TRY(gl_json_optional_flag(body, "logprobs", &logprobs, err));
    if (json_object_get(body, "top_logprobs"))
        GL_TRY(gl_json_count(body, "top_logprobs", 0, GL_MAX_TOP_LOGPROBS, &alternatives, err));
    if (alternatives > 0 && !logprobs)
        return gl_fail(err, GL_INVALID_ARGUMENT, "top_logprobs needs \"logprobs\": true");
    json_object_set_new(body, "logprobs", logprobs ? json_integer(alternatives) : json_null());
    json_object_set_new(body, "fill_context", json_true());
    return GL_OK;
}

static gl_status translate_completion(json_t *body, const gl_openai_request *out, gl_error *err) {
    if (!json_object_get(body, "prompt"))
        return gl_fail(err, GL_INVALID_ARGUMENT, "a completion needs a prompt");
    if (json_object_get(body, "top_logprobs"))
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "top_logprobs is for chat; a completion gives that number as logprobs");
    if (!json_object_get(body, "max_tokens"))
        json_object_set_new(body, "max_tokens", json_integer(DEFAULT_COMPLETION_TOKENS));
    if (out->echo && json_object_get(body, "logprobs"))
        json_object_set(body, "prompt_logprobs", json_object_get(body, "logprobs"));
    return GL_OK;
}

static gl_status translate(json_t *body, gl_openai_request *out, gl_error *err) {
    const json_t *model = json_object_get(body, "model");
    if (json_is_string(model))
        out->model = gl_format("%s", json_string_value(model));
    out->has_bad_model = model && (!out->model || strlen(out->model) < json_string_length(model));
    out->choices_per_prompt = 1;
    if (json_object_get(body, "n"))
        GL_TRY(gl_json_count(body, "n", 1, MOST_CHOICES, &out->choices_per_prompt, err));
    GL_TRY(gl_json_optional_flag(body, "echo", &out->echo, err));
    json_t *length = json_object_get(body, "max_completion_tokens");
    if (length)
        json_object_set(body, "max_tokens", length);
    GL_TRY(out->endpoint == GL_OPENAI_CHAT ? translate_chat(body, out, err)
                                           : translate_completion(body, out, err));
    for (size_t i = 0; i < GL_COUNT(translated); i++)
        json_object_del(body, translated[i]);
    return GL_OK;
}

/* As in vLLM, a prompt's choices take consecutive seeds. `bytes` totals the requests so far. */
static gl_status add_choices(json_t *body, gl_openai_request *out, size_t *bytes, gl_error *err) {
    for (uint32_t choice = 0; choice < out->choices_per_prompt; choice++) {
        gl_api_request *request;
        GL_TRY(gl_request_from_json(body, &request, err));
        out->requests = gl_make_room(out->requests, out->request_count, sizeof *out->requests);
        out->requests[out->request_count++] = request;
        if (request->seed_set_case)
            request->seed = (int64_t)((uint64_t)request->seed + choice);
        if (request->prompt_logprobs_set_case && request->prompt_set_case)
            return gl_fail(err, GL_INVALID_ARGUMENT,
                           "echo with logprobs needs the prompt as token ids");
        *bytes += protobuf_c_message_get_packed_size(&request->base);
        if (out->request_count > MOST_CHOICES || *bytes > MOST_CHOICE_BYTES)
            return gl_fail(err, GL_INVALID_ARGUMENT,
                           "a line may ask for %d choices, whose requests take %d bytes in all",
                           MOST_CHOICES, MOST_CHOICE_BYTES);
    }
    return GL_OK;
}

/* `prompt` is text, token ids, or a list of either. */
static gl_status add_prompts(json_t *body, json_t *prompt, gl_openai_request *out, gl_error *err) {
    const json_t *first = json_array_get(prompt, 0);
    bool several = json_is_string(first) || json_is_array(first);
    size_t bytes = 0;
    for (size_t i = 0; i < (several ? json_array_size(prompt) : 1); i++) {
        json_t *one = several ? json_array_get(prompt, i) : prompt;
        const char *name = json_is_array(one) ? "prompt_ids" : "prompt";
        json_object_del(body, "prompt");
        json_object_set(body, name, one);
        GL_TRY(add_choices(body, out, &bytes, err));
        json_object_del(body, name);
    }
    return GL_OK;
}

static gl_status read_body(json_t *body, gl_openai_request *out, gl_error *err) {
    GL_TRY(drop_ignored_fields(body, err));
    GL_TRY(translate(body, out, err));
    if (out->endpoint == GL_OPENAI_CHAT)
        return add_choices(body, out, &(size_t){0}, err);
    json_t *prompt = json_incref(json_object_get(body, "prompt"));
    gl_status status = add_prompts(body, prompt, out, err);
    json_decref(prompt);
    return status;
}

gl_status gl_openai_request_read(json_t *body, gl_openai_endpoint endpoint, gl_openai_request *out,
                                 gl_error *err) {
    *out = (gl_openai_request){.endpoint = endpoint};
    gl_status status = read_body(body, out, err);
    if (status != GL_OK)
        gl_openai_request_drop_choices(out);
    return status;
}

void gl_openai_request_drop_choices(gl_openai_request *request) {
    while (request->request_count > 0)
        gl_message_free(request->requests[--request->request_count]);
    free(request->requests);
    request->requests = NULL;
}

void gl_openai_request_clear(gl_openai_request *request) {
    gl_openai_request_drop_choices(request);
    free(request->model);
    *request = (gl_openai_request){0};
}
