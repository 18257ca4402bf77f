/* A body is rewritten into the fields of a native request, which are then read as usual. So every
 * field of inference.proto's Request may stand in a body, with no change to this file. */
#include "coordinator/api/openai/request.h"

#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "base/memory.h"
#include "coordinator/api/openai/body_fields.h"
#include "coordinator/api/openai/responses_input.h"
#include "coordinator/api/request/json.h"
#include "kernels/ops.h"

enum { MOST_CHOICES = 1024, MOST_CHOICE_BYTES = 32 << 20, DEFAULT_COMPLETION_TOKENS = 16 };

/* Azure's files leave out the version. */
gl_status gl_openai_find_endpoint(const char *url, gl_openai_endpoint *endpoint, gl_error *err) {
    static const char *const paths[] = {[GL_OPENAI_COMPLETION] = "/completions",
                                        [GL_OPENAI_CHAT] = "/chat/completions",
                                        [GL_OPENAI_RESPONSE] = "/responses"};
    const char *path = !url ? "" : strncmp(url, "/v1/", 4) == 0 ? url + 3 : url;
    for (size_t i = 0; i < GL_COUNT(paths); i++) {
        *endpoint = (gl_openai_endpoint)i;
        if (strcmp(path, paths[i]) == 0)
            return GL_OK;
    }
    return gl_fail(err, GL_INVALID_ARGUMENT,
                   "url is %.100s, but must be /v1/completions, /v1/chat/completions or "
                   "/v1/responses",
                   url ? url : "missing");
}

/* Returns the body's object of that name, which it adds if there is none. */
static json_t *object_in(json_t *body, const char *name) {
    if (!json_object_get(body, name))
        json_object_set_new(body, name, json_object());
    return json_object_get(body, name);
}

/* As in vLLM, an effort also turns thinking on or off, for templates that know only that. */
static gl_status translate_template_variables(json_t *body, gl_error *err) {
    bool prompts = true, continues = false;
    GL_TRY(gl_json_optional_flag(body, "add_generation_prompt", &prompts, err));
    GL_TRY(gl_json_optional_flag(body, "continue_final_message", &continues, err));
    if (continues)
        json_object_set_new(object_in(body, "chat_template_kwargs"), "continue_final_message",
                            json_true());
    if (!prompts)
        json_object_set_new(object_in(body, "chat_template_kwargs"), "add_generation_prompt",
                            json_false());
    json_t *effort = json_object_get(body, "reasoning_effort");
    if (!effort)
        return GL_OK;
    static const char efforts[] =
        "[\"none\", \"minimal\", \"low\", \"medium\", \"high\", \"xhigh\", \"max\"]";
    if (!gl_openai_is_listed(effort, efforts))
        return gl_fail(err, GL_INVALID_ARGUMENT, "reasoning_effort must be one of %s", efforts);
    json_t *variables = object_in(body, "chat_template_kwargs");
    json_object_set(variables, "reasoning_effort", effort);
    if (!gl_json_field(variables, "enable_thinking"))
        json_object_set_new(variables, "enable_thinking",
                            json_boolean(!gl_openai_is_word(effort, "none")));
    return GL_OK;
}

/* vLLM's guided_NAME is another spelling of NAME in structured_outputs. */
static gl_status translate_guides(json_t *body, gl_error *err) {
    static const char *const names[] = {"guided_json", "guided_regex", "guided_choice",
                                        "guided_grammar"};
    for (size_t i = 0; i < GL_COUNT(names); i++) {
        json_t *guide = json_object_get(body, names[i]);
        if (guide && json_object_get(body, "structured_outputs"))
            return gl_fail(err, GL_INVALID_ARGUMENT,
                           "%s cannot go with structured_outputs or another guide", names[i]);
        if (guide)
            json_object_set(object_in(body, "structured_outputs"), names[i] + strlen("guided_"),
                            guide);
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
    if (!json_object_get(body, "separate_reasoning"))
        json_object_set_new(body, "separate_reasoning", json_true());
    return translate_template_variables(body, err);
}

static gl_status translate_completion(json_t *body, const gl_openai_request *out, gl_error *err) {
    if (!json_object_get(body, "prompt"))
        return gl_fail(err, GL_INVALID_ARGUMENT, "a completion needs a prompt");
    if (json_object_get(body, "top_logprobs"))
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "top_logprobs is for chat; a completion gives that number as logprobs");
    if (json_object_get(body, "reasoning_effort"))
        return gl_fail(err, GL_INVALID_ARGUMENT, "reasoning_effort is for chat");
    if (out->echo && json_object_get(body, "truncate_prompt_tokens"))
        return gl_fail(err, GL_INVALID_ARGUMENT, "echo cannot go with truncate_prompt_tokens");
    if (!json_object_get(body, "max_tokens"))
        json_object_set_new(body, "max_tokens", json_integer(DEFAULT_COMPLETION_TOKENS));
    if (out->echo && !out->lists_prompt_logprobs)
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
    out->includes_reasoning = true;
    GL_TRY(gl_json_optional_flag(body, "include_reasoning", &out->includes_reasoning, err));
    GL_TRY(
        gl_json_optional_flag(body, "return_tokens_as_token_ids", &out->names_tokens_by_id, err));
    out->lists_prompt_logprobs = json_object_get(body, "prompt_logprobs");
    out->returns_token_ids = json_is_true(json_object_get(body, "return_token_ids"));
    GL_TRY(translate_guides(body, err));
    json_t *length = json_object_get(body, "max_completion_tokens");
    if (length)
        json_object_set(body, "max_tokens", length);
    GL_TRY(out->endpoint == GL_OPENAI_COMPLETION ? translate_completion(body, out, err)
                                                 : translate_chat(body, out, err));
    gl_openai_drop_translated(body);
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
        request->return_prompt_token_ids =
            out->returns_token_ids || out->lists_prompt_logprobs ||
            (request->prompt_logprobs_set_case && request->prompt_set_case);
        *bytes += protobuf_c_message_get_packed_size(&request->base);
        if (out->request_count > MOST_CHOICES || *bytes > MOST_CHOICE_BYTES)
            return gl_fail(err, GL_INVALID_ARGUMENT,
                           "a body may ask for %d choices, whose requests take %d bytes in all",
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
    if (out->endpoint == GL_OPENAI_RESPONSE) {
        out->settings = gl_responses_settings(body);
        GL_TRY(gl_responses_to_chat(body, err));
    }
    GL_TRY(gl_openai_sift_fields(body, err));
    GL_TRY(translate(body, out, err));
    if (out->endpoint != GL_OPENAI_COMPLETION)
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
    free(request->settings);
    *request = (gl_openai_request){0};
}
