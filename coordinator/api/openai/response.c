#include "coordinator/api/openai/response.h"

#include <inttypes.h>
#include <time.h>

#include "coordinator/api/json_text.h"
#include "coordinator/api/openai/choice.h"
#include "coordinator/api/openai/responses_output.h"

static const char *model_name(const gl_openai_request *request, const gl_served_model *served) {
    return request->model ? request->model : served->path;
}

void gl_openai_put_head(gl_text_buffer *out, const gl_openai_request *request,
                        const gl_served_model *served, uint64_t number, bool is_chunk) {
    bool is_chat = request->endpoint == GL_OPENAI_CHAT;
    const char *chat_object = is_chunk ? "chat.completion.chunk" : "chat.completion";
    gl_put_format(out, "{\"id\": \"%s-%" PRIu64 "\", \"object\": \"%s\", \"created\": %lld",
                  is_chat ? "chatcmpl" : "cmpl", number, is_chat ? chat_object : "text_completion",
                  (long long)time(NULL));
    gl_put(out, ", \"model\": ");
    gl_put_string(out, gl_text_of_string(model_name(request, served)));
    gl_put(out, ", \"system_fingerprint\": ");
    gl_put_string(out, gl_text_of_string(served->system_fingerprint));
    gl_put(out, ", \"choices\": [");
}

void gl_openai_usage_add(gl_openai_usage *sum, const gl_openai_request *request, uint32_t index,
                         const Gramline__V1__Usage *usage) {
    sum->completion += usage->completion_tokens;
    sum->reasoning += usage->reasoning_tokens;
    if (index % request->choices_per_prompt == 0) {
        sum->prompt += usage->prompt_tokens;
        sum->cached += usage->cached_tokens;
    }
}

void gl_openai_put_tail(gl_text_buffer *out, gl_openai_usage usage) {
    gl_put_format(out,
                  ", \"usage\": {\"prompt_tokens\": %" PRIu64 ", \"completion_tokens\": %" PRIu64
                  ", \"total_tokens\": %" PRIu64
                  ", \"prompt_tokens_details\": {\"cached_tokens\": %" PRIu64 "}",
                  usage.prompt, usage.completion, usage.prompt + usage.completion, usage.cached);
    gl_put_format(out, ", \"completion_tokens_details\": {\"reasoning_tokens\": %" PRIu64 "}}}",
                  usage.reasoning);
}

void gl_openai_put_response(gl_text_buffer *out, const gl_openai_request *request,
                            const gl_api_result *results, const gl_served_model *served,
                            uint64_t number) {
    if (request->endpoint == GL_OPENAI_RESPONSE) {
        gl_responses_put_whole(out, request, model_name(request, served), number, results->whole);
        return;
    }
    gl_openai_usage usage = {0};
    gl_openai_put_head(out, request, served, number, false);
    for (uint32_t i = 0; i < request->request_count; i++) {
        gl_put_separator(out, i);
        gl_openai_put_choice(out, request, served, i, results[i].whole, NULL);
        gl_openai_usage_add(&usage, request, i, results[i].whole->usage);
    }
    gl_put(out, "]");
    if (request->endpoint == GL_OPENAI_CHAT)
        gl_openai_put_prompt(out, request, served, results->whole);
    gl_openai_put_tail(out, usage);
}
