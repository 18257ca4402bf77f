#include "coordinator/api/openai/responses_input.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/json.h"
#include "base/memory.h"
#include "base/text.h"
#include "coordinator/api/openai/body_fields.h"

char *gl_responses_settings(const json_t *body) {
    static const char *const repeated[] = {
        "instructions", "max_output_tokens",
        "metadata",     "parallel_tool_calls",
        "reasoning",    "temperature",
        "text",         "tool_choice",
        "tools",        "top_p",
        "truncation",   "user",
    };
    json_t *settings =
        json_pack("{sbsss[]}", "parallel_tool_calls", true, "tool_choice", "auto", "tools");
    for (size_t i = 0; i < GL_COUNT(repeated); i++)
        json_object_set(settings, repeated[i], gl_json_field(body, repeated[i]));
    char *text = json_dumps(settings, JSON_EMBED);
    json_decref(settings);
    return text;
}

/* Text is a string, or a list of parts. It becomes the message's field of that name. */
static gl_status set_text(json_t *message, const char *name, json_t *value, const char *label,
                          gl_error *err) {
    if (!json_is_string(value) && !json_is_array(value))
        return gl_fail(err, GL_INVALID_ARGUMENT, "%s must be a string or a list of parts", label);
    size_t count = json_is_array(value) ? json_array_size(value) : 1;
    for (size_t i = 0; i < json_array_size(value); i++) {
        const json_t *part = json_array_get(value, i);
        const char *type = json_string_value(json_object_get(part, "type"));
        if (!json_is_string(json_object_get(part, "text")))
            return gl_fail(
                err, GL_INVALID_ARGUMENT,
                "%s[%zu] is of type \"%.40s\" and has no text, but only text is supported", label,
                i, type ? type : "");
    }
    gl_text_buffer text = {0};
    for (size_t i = 0; i < count; i++) {
        const json_t *part =
            json_is_array(value) ? json_object_get(json_array_get(value, i), "text") : value;
        gl_text_append(&text, (gl_text){"\n", i > 0});
        gl_text_append(&text, (gl_text){json_string_value(part), json_string_length(part)});
    }
    json_object_set_new(message, name, json_stringn(text.bytes ? text.bytes : "", text.size));
    free(text.bytes);
    return GL_OK;
}

static json_t *add_turn(json_t *messages, const char *role) {
    json_t *message = json_pack("{ssss}", "role", role, "content", "");
    json_array_append_new(messages, message);
    return message;
}

/* A turn of the assistant's comes as several items: thoughts, text and calls. An item joins the
 * turn before it, unless that has its `field` already. NULL joins any. */
static json_t *assistant_turn(json_t *messages, const char *field) {
    json_t *last = json_array_get(messages, json_array_size(messages) - 1);
    bool joins = gl_openai_is_word(json_object_get(last, "role"), "assistant") &&
                 !(field && json_string_length(json_object_get(last, field)) > 0);
    return joins ? last : add_turn(messages, "assistant");
}

static gl_status add_message(json_t *messages, json_t *item, size_t index, gl_error *err) {
    const json_t *role = json_object_get(item, "role");
    if (!gl_openai_is_listed(role, "[\"user\", \"assistant\", \"system\", \"developer\"]"))
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "input[%zu].role must be \"user\", \"assistant\", \"system\" or "
                       "\"developer\"",
                       index);
    char label[48];
    snprintf(label, sizeof label, "input[%zu].content", index);
    json_t *message = gl_openai_is_word(role, "assistant")
                          ? assistant_turn(messages, "content")
                          : add_turn(messages, json_string_value(role));
    return set_text(message, "content", json_object_get(item, "content"), label, err);
}

static gl_status add_call(json_t *messages, json_t *item, size_t index, gl_error *err) {
    json_t *call = json_pack("{sOsss{sOsO}}", "id", json_object_get(item, "call_id"), "type",
                             "function", "function", "name", json_object_get(item, "name"),
                             "arguments", json_object_get(item, "arguments"));
    if (!call)
        return gl_fail(err, GL_INVALID_ARGUMENT, "input[%zu] needs call_id, name and arguments",
                       index);
    json_t *message = assistant_turn(messages, NULL);
    if (!json_object_get(message, "tool_calls"))
        json_object_set_new(message, "tool_calls", json_array());
    json_array_append_new(json_object_get(message, "tool_calls"), call);
    return GL_OK;
}

static gl_status add_call_output(json_t *messages, json_t *item, size_t index, gl_error *err) {
    char label[48];
    snprintf(label, sizeof label, "input[%zu].output", index);
    json_t *message = add_turn(messages, "tool");
    json_object_set(message, "tool_call_id", json_object_get(item, "call_id"));
    return set_text(message, "content", json_object_get(item, "output"), label, err);
}

/* Another server's item may have only a summary of the thoughts, or nothing that can be read. */
static gl_status add_reasoning(json_t *messages, json_t *item, size_t index, gl_error *err) {
    const char *name = json_array_size(json_object_get(item, "content")) ? "content" : "summary";
    if (json_array_size(json_object_get(item, name)) == 0)
        return GL_OK;
    char label[48];
    snprintf(label, sizeof label, "input[%zu].%s", index, name);
    return set_text(assistant_turn(messages, "reasoning_content"), "reasoning_content",
                    json_object_get(item, name), label, err);
}

static gl_status add_item(json_t *messages, json_t *item, size_t index, gl_error *err) {
    const json_t *type = gl_json_field(item, "type");
    if (!type || gl_openai_is_word(type, "message"))
        return add_message(messages, item, index, err);
    if (gl_openai_is_word(type, "function_call"))
        return add_call(messages, item, index, err);
    if (gl_openai_is_word(type, "function_call_output"))
        return add_call_output(messages, item, index, err);
    if (gl_openai_is_word(type, "reasoning"))
        return add_reasoning(messages, item, index, err);
    return gl_fail(err, GL_INVALID_ARGUMENT,
                   "input[%zu] is of type \"%.40s\", but must be a message, function_call, "
                   "function_call_output or reasoning",
                   index, json_is_string(type) ? json_string_value(type) : "");
}

static gl_status translate_input(json_t *body, gl_error *err) {
    json_t *input = json_object_get(body, "input"), *messages = json_array();
    json_t *instructions = gl_json_field(body, "instructions");
    json_object_set_new(body, "messages", messages);
    if (!json_is_string(input) && json_array_size(input) == 0)
        return gl_fail(err, GL_INVALID_ARGUMENT, "input must be a string or a list of items");
    if (instructions && !gl_openai_is_word(instructions, ""))
        GL_TRY(
            set_text(add_turn(messages, "system"), "content", instructions, "instructions", err));
    if (json_is_string(input))
        json_object_set(add_turn(messages, "user"), "content", input);
    for (size_t i = 0; i < json_array_size(input); i++)
        GL_TRY(add_item(messages, json_array_get(input, i), i, err));
    return GL_OK;
}

/* Turns {"type": T, ...} into {"type": T, T: {...}}, as a chat completion has it. */
static json_t *nest(json_t *flat, const char *type) {
    json_t *inner = json_object(), *value;
    const char *name;
    json_object_foreach(flat, name, value) {
        if (!json_is_null(value) && strcmp(name, "type") != 0)
            json_object_set(inner, name, value);
    }
    return json_pack("{ssso}", "type", type, type, inner);
}

static bool has_type(const json_t *object, const char *type) {
    return gl_openai_is_word(json_object_get(object, "type"), type);
}

static gl_status translate_tools(json_t *body, gl_error *err) {
    json_t *tools = json_object_get(body, "tools"), *choice = json_object_get(body, "tool_choice");
    for (size_t i = 0; i < json_array_size(tools); i++) {
        json_t *tool = json_array_get(tools, i);
        const char *type = json_string_value(json_object_get(tool, "type"));
        if (!has_type(tool, "function"))
            return gl_fail(err, GL_INVALID_ARGUMENT,
                           "tools[%zu] is of type \"%.40s\", but only functions are supported", i,
                           type ? type : "");
        json_array_set_new(tools, i, nest(tool, "function"));
    }
    if (has_type(choice, "function"))
        json_object_set_new(body, "tool_choice", nest(choice, "function"));
    return GL_OK;
}

/* The object called `name` may have the member `used`, and others that are among the `idle`, which
 * is a JSON list of pairs of a name and a value. */
static gl_status check_options(json_t *body, const char *name, const char *used, const char *idle,
                               gl_error *err) {
    json_t *options = gl_json_field(body, name), *value;
    if (options && !json_is_object(options))
        return gl_fail(err, GL_INVALID_ARGUMENT, "%s must be an object", name);
    const char *key;
    json_object_foreach(options, key, value) {
        json_t *pair = json_pack("[sO]", key, value);
        bool fits =
            json_is_null(value) || strcmp(key, used) == 0 || gl_openai_is_listed(pair, idle);
        json_decref(pair);
        if (!fits)
            return gl_fail(err, GL_INVALID_ARGUMENT, "%s.%.40s is not supported", name, key);
    }
    return GL_OK;
}

static gl_status translate_options(json_t *body, gl_error *err) {
    /* The thoughts come in full, in place of any summary. */
    json_t *reasoning = json_object_get(body, "reasoning");
    json_object_del(reasoning, "summary");
    json_object_del(reasoning, "generate_summary");
    GL_TRY(check_options(body, "reasoning", "effort",
                         "[[\"context\", \"auto\"], [\"mode\", \"standard\"]]", err));
    json_object_set(body, "reasoning_effort", gl_json_field(reasoning, "effort"));

    GL_TRY(check_options(body, "text", "format", "[[\"verbosity\", \"medium\"]]", err));
    json_t *format = gl_json_field(json_object_get(body, "text"), "format");
    json_object_set_new(body, "response_format",
                        has_type(format, "json_schema") ? nest(format, "json_schema")
                                                        : json_incref(format));

    const json_t *truncation = gl_json_field(body, "truncation");
    if (gl_openai_is_word(truncation, "auto"))
        json_object_set_new(body, "truncate_prompt_tokens", json_integer(-1));
    else if (truncation && !gl_openai_is_word(truncation, "disabled"))
        return gl_fail(err, GL_INVALID_ARGUMENT, "truncation must be \"auto\" or \"disabled\"");

    json_t *length = gl_json_field(body, "max_output_tokens");
    json_object_set(body, "max_tokens", length);
    return length ? gl_json_count(body, "max_output_tokens", 0, INT32_MAX, &(uint32_t){0}, err)
                  : GL_OK;
}

/* These may have no effect, but a response repeats them, and clients check their types. */
static gl_status check_repeated(const json_t *body, gl_error *err) {
    const json_t *metadata = gl_json_field(body, "metadata"), *user = gl_json_field(body, "user");
    if (metadata && !json_is_object(metadata))
        return gl_fail(err, GL_INVALID_ARGUMENT, "metadata must be an object");
    if (user && !json_is_string(user))
        return gl_fail(err, GL_INVALID_ARGUMENT, "user must be a string");
    return gl_json_optional_flag(body, "parallel_tool_calls", &(bool){0}, err);
}

gl_status gl_responses_to_chat(json_t *body, gl_error *err) {
    static const char *const refused[] = {"prompt",   "messages",     "n",
                                          "logprobs", "top_logprobs", "prompt_logprobs"};
    static const char *const used[] = {"input", "instructions", "reasoning",
                                       "text",  "truncation",   "max_output_tokens"};
    if (gl_openai_is_listed(json_object_get(body, "top_logprobs"), "[0]"))
        json_object_del(body, "top_logprobs");
    for (size_t i = 0; i < GL_COUNT(refused); i++)
        if (gl_json_field(body, refused[i]))
            return gl_fail(err, GL_INVALID_ARGUMENT, "%s is not supported in a response",
                           refused[i]);
    GL_TRY(check_repeated(body, err));
    GL_TRY(translate_input(body, err));
    GL_TRY(translate_tools(body, err));
    GL_TRY(translate_options(body, err));
    for (size_t i = 0; i < GL_COUNT(used); i++)
        json_object_del(body, used[i]);
    return GL_OK;
}
