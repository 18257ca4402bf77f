/* docs/reference/api.md has these three lists as one table. */
#include "coordinator/api/openai/body_fields.h"

#include <string.h>

#include "base/json.h"
#include "base/memory.h"
#include "coordinator/api/request/fields.h"
#include "coordinator/api/request/unknown_field.h"

/* These are turned into native fields, or shape the response. */
static const char *const translated[] = {
    "model",
    "n",
    "max_completion_tokens",
    "top_logprobs",
    "echo",
    "reasoning_effort",
    "include_reasoning",
    "add_generation_prompt",
    "continue_final_message",
    "return_token_ids",
    "return_tokens_as_token_ids",
    "guided_json",
    "guided_regex",
    "guided_choice",
    "guided_grammar",
};

/* These have no bearing on the answer. An exchange has read `stream` and its options already. */
static const char *const ignored[] = {
    "user",
    "metadata",
    "store",
    "service_tier",
    "stream",
    "stream_options",
    "stream_interval",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "storage_routing",
    "prediction",
    "priority",
    "request_id",
    "session_id",
    "max_tool_calls",
    "guided_decoding_backend",
    "media_io_kwargs",
    "mm_processor_kwargs",
    "mm_payload",
    "return_mm_kwargs",
    "routed_experts_prompt_start",
    "length_penalty",                /* it ranks beams, and beam search is refused */
    "spaces_between_special_tokens", /* vLLM adds none with a byte-level tokenizer either */
};

/* These are refused, unless they have one of the listed values, which ask for nothing. */
static const char *const unsupported[][2] = {
    {"best_of", "[1, 1.0]"},
    {"suffix", "[\"\"]"},
    {"functions", "[[]]"},
    {"function_call", "[\"none\", \"auto\"]"},
    {"modalities", "[[\"text\"]]"},
    {"audio", "[]"},
    {"verbosity", "[\"medium\"]"},
    {"web_search_options", "[]"},
    {"moderation", "[]"},
    /* These are of responses, and most need stored state. */
    {"previous_response_id", "[]"},
    {"conversation", "[]"},
    {"background", "[false]"},
    {"background_options", "[]"},
    {"context_management", "[[]]"},
    {"access_programs", "[]"},
    {"image", "[]"},
    {"include", "[[], [\"reasoning.encrypted_content\"]]"},
    /* These are vLLM's own. */
    {"logprob_token_ids", "[[]]"},
    {"use_beam_search", "[false]"},
    {"truncation_side", "[\"left\"]"},
    {"allowed_token_ids", "[]"},
    {"bad_words", "[[]]"},
    {"documents", "[[]]"},
    {"chat_template", "[]"},
    {"thinking_token_budget", "[-1]"},
    {"repetition_detection", "[]"},
    {"watermarking", "[false]"},
    {"prompt_embeds", "[]"},
    {"return_token_offsets", "[false]"},
    {"return_prompt_text", "[false]"},
    {"enable_response_messages", "[false]"},
    {"previous_input_messages", "[[]]"},
    {"kv_transfer_params", "[{}]"},
    {"ec_transfer_params", "[{}]"},
    {"vllm_xargs", "[{}]"},
};

static bool is_among(const char *name, const char *const *names, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (strcmp(name, names[i]) == 0)
            return true;
    return false;
}

bool gl_openai_is_field(const char *name) {
    for (size_t i = 0; i < GL_COUNT(unsupported); i++)
        if (strcmp(name, unsupported[i][0]) == 0)
            return true;
    return gl_field_find(name) || is_among(name, translated, GL_COUNT(translated)) ||
           is_among(name, ignored, GL_COUNT(ignored));
}

bool gl_openai_is_listed(const json_t *value, const char *list) {
    json_t *values = value ? json_loads(list, 0, NULL) : NULL;
    bool found = false;
    for (size_t i = 0; i < json_array_size(values); i++)
        found = found || json_equal(value, json_array_get(values, i));
    json_decref(values);
    return found;
}

bool gl_openai_is_word(const json_t *value, const char *word) {
    return json_is_string(value) && json_string_length(value) == strlen(word) &&
           strcmp(json_string_value(value), word) == 0;
}

/* The checksums that --resume compares cover native fields, so one that asks for nothing must not
 * become one. */
static void drop_idle_native_fields(json_t *body) {
    if (gl_openai_is_listed(json_object_get(body, "tools"), "[[]]"))
        json_object_del(body, "tools");
    if (gl_openai_is_listed(json_object_get(body, "response_format"), "[{\"type\": \"text\"}]"))
        json_object_del(body, "response_format");
    if (gl_json_field(body, "tools"))
        return;
    json_object_del(body, "parallel_tool_calls");
    if (gl_openai_is_listed(json_object_get(body, "tool_choice"), "[\"none\", \"auto\"]"))
        json_object_del(body, "tool_choice");
}

gl_status gl_openai_sift_fields(json_t *body, gl_error *err) {
    for (size_t i = 0; i < GL_COUNT(ignored); i++)
        json_object_del(body, ignored[i]);
    for (size_t i = 0; i < GL_COUNT(unsupported); i++) {
        const json_t *value = gl_json_field(body, unsupported[i][0]);
        if (value && !gl_openai_is_listed(value, unsupported[i][1]))
            return gl_fail(err, GL_INVALID_ARGUMENT, "%s is not supported", unsupported[i][0]);
        json_object_del(body, unsupported[i][0]);
    }
    drop_idle_native_fields(body);
    const char *name;
    json_t *value, *next;
    json_object_foreach_safe(body, next, name, value) {
        if (json_is_null(value))
            json_object_del(body, name);
        else if (!gl_openai_is_field(name))
            return gl_refuse_unknown_field(name, &gramline__v1__request__descriptor, translated,
                                           GL_COUNT(translated), err);
    }
    return GL_OK;
}

void gl_openai_drop_translated(json_t *body) {
    for (size_t i = 0; i < GL_COUNT(translated); i++)
        json_object_del(body, translated[i]);
}
