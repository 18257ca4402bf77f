#include "coordinator/api/request/fields.h"

#include <assert.h>
#include <float.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/decimal.h"
#include "base/memory.h"
#include "base/text.h"
#include "kernels/ops.h"

typedef struct {
    const char *name;
    const char *expected;
    float least, most; /* both 0 where there is no range to check */
} field_rule;

static_assert(GL_MAX_TOP_LOGPROBS == 20, "the rules and docs/api.md spell this limit out");

#define SPANS "a list of starts and ends in turn: ascending byte offsets of characters in prompt"

static const field_rule rules[] = {
    {"id", "a string or an integer", 0, 0},
    {"prompt", "a string", 0, 0},
    {"prompt_ids", "a list of integers, each from 0 to the vocabulary's last id", 0, 0},
    {"messages", "a list of objects, each with a role and a content that are strings", 0, 0},
    {"chat_template_kwargs", "an object, such as {\"enable_thinking\": false}", 0, 0},
    {"audio", "a string: the path of a file", 0, 0},
    {"attention", "\"full\", \"local:L,R\" or \"chunked:L,R\", with counts of frames", 0, 0},
    {"add_special_tokens", "true or false", 0, 0},
    {"max_tokens", "an integer from 0 to the room left in the context", 0, FLT_MAX},
    {"fill_context", "true or false", 0, 0},
    {"ignore_eos", "true or false", 0, 0},
    {"stop", "a string or a list of strings", 0, 0},
    {"stop_token_ids", "a list of integers, each from 0 to the vocabulary's last id", 0, 0},
    {"min_tokens", "an integer from 0 to max_tokens", 0, FLT_MAX},
    {"min_length", "an integer from 0 to 2147483647", 0, FLT_MAX},
    {"max_length", "an integer from 1 to 2147483647", 1, FLT_MAX},
    {"skip_special_tokens", "true or false", 0, 0},
    {"logit_bias", "an object of token ids and numbers from -100 to 100, such as {\"17\": -5}", 0,
     0},
    {"suppress_tokens", "a list of integers, each from 0 to the vocabulary's last id", 0, 0},
    {"begin_suppress_tokens", "a list of integers, each from 0 to the vocabulary's last id", 0, 0},
    {"user_spans", SPANS, 0, 0},
    {"assistant_spans", SPANS, 0, 0},
    {"temperature", "a number from 0 to 1000000", 0, 1e6F},
    {"top_p", "a number above 0 and at most 1", FLT_TRUE_MIN, 1},
    {"top_k", "an integer from -1 to 2147483647", -1, FLT_MAX},
    {"min_p", "a number from 0 to 1", 0, 1},
    {"seed", "an integer from -2^63 to 2^63 - 1", 0, 0},
    /* Bounded so that no penalised logit overflows. */
    {"repetition_penalty", "a number from 0.001 to 1000", 0.001F, 1000},
    {"presence_penalty", "a number from -2 to 2", -2, 2},
    {"frequency_penalty", "a number from -2 to 2", -2, 2},
    {"logprobs", "an integer from 0 to 20", 0, GL_MAX_TOP_LOGPROBS},
    {"prompt_logprobs", "an integer from 0 to 20", 0, GL_MAX_TOP_LOGPROBS},
    {"adapter", "a string: the name of an adapter that --lora loaded", 0, 0},
    {"cache_salt", "a string", 0, 0},
};

gl_status gl_field_refuse(const char *name, const char *label, const char *shown, gl_error *err) {
    size_t row = 0;
    while (strcmp(rules[row].name, name) != 0) {
        row++;
        assert(row < GL_COUNT(rules));
    }
    return gl_fail(err, GL_INVALID_ARGUMENT, "%s is %s, but %s%smust be %s", label, shown,
                   strcmp(name, label) != 0 ? name : "", strcmp(name, label) != 0 ? " " : "",
                   rules[row].expected);
}

/* Every field with a range is a float or an int32, in a oneof. */
static gl_status check_range(const gl_api_request *request, const field_rule *rule, gl_error *err) {
    const ProtobufCFieldDescriptor *field =
        protobuf_c_message_descriptor_get_field_by_name(request->base.descriptor, rule->name);
    const void *is_set = (const char *)request + field->quantifier_offset;
    const void *value = (const char *)request + field->offset;
    if (!*(const uint32_t *)is_set)
        return GL_OK;
    bool is_float = field->type == PROTOBUF_C_TYPE_FLOAT;
    float number = is_float ? *(const float *)value : (float)*(const int32_t *)value;
    if (number >= rule->least && number <= rule->most)
        return GL_OK;
    gl_decimal shown = gl_decimal_of(number);
    if (!is_float)
        snprintf(shown.text, sizeof shown.text, "%d", *(const int32_t *)value);
    return gl_field_refuse(rule->name, rule->name, shown.text, err);
}

static gl_status check_text(const char *label, ProtobufCBinaryData text, size_t most,
                            gl_error *err) {
    if (text.len > most)
        return gl_fail(err, GL_INVALID_ARGUMENT, "%s has %zu bytes, but may have at most %zu",
                       label, text.len, most);
    size_t valid = gl_text_valid_size((gl_text){(const char *)text.data, text.len});
    if (valid < text.len)
        return gl_fail(err, GL_INVALID_ARGUMENT, "%s is not valid UTF-8 at byte %zu", label, valid);
    return GL_OK;
}

static gl_status check_count(const char *name, size_t count, size_t most, gl_error *err) {
    if (count > most)
        return gl_fail(err, GL_INVALID_ARGUMENT, "%s has %zu entries, but may have at most %zu",
                       name, count, most);
    return GL_OK;
}

static gl_status check_stop(size_t index, ProtobufCBinaryData stop, gl_error *err) {
    char label[32];
    snprintf(label, sizeof label, "stop[%zu]", index);
    if (stop.len == 0)
        return gl_fail(err, GL_INVALID_ARGUMENT, "%s is empty, but must have 1 to %d bytes", label,
                       GL_MAX_STOP_BYTES);
    if (memchr(stop.data, 0, stop.len))
        return gl_fail(err, GL_INVALID_ARGUMENT, "%s must not contain a NUL character", label);
    return check_text(label, stop, GL_MAX_STOP_BYTES, err);
}

static bool is_role(ProtobufCBinaryData role) {
    static const char *const roles[] = {"system", "user", "assistant"};
    for (size_t i = 0; i < GL_COUNT(roles); i++)
        if (role.len == strlen(roles[i]) && memcmp(role.data, roles[i], role.len) == 0)
            return true;
    return false;
}

/* Some templates pass over a role that they do not know, and its message would be lost. */
static gl_status check_message(size_t index, const Gramline__V1__Message *message, gl_error *err) {
    char label[48];
    snprintf(label, sizeof label, "messages[%zu].content", index);
    if (message->base.n_unknown_fields > 0)
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "field number %u of messages[%zu] is unknown to this server",
                       message->base.unknown_fields[0].tag, index);
    if (!is_role(message->role))
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "messages[%zu].role must be \"system\", \"user\" or \"assistant\"", index);
    return check_text(label, message->content, GL_MAX_PROMPT_BYTES, err);
}

static gl_status check_biases(const gl_api_request *request, gl_error *err) {
    GL_TRY(check_count("logit_bias", request->n_logit_bias, GL_MAX_LOGIT_BIASES, err));
    for (size_t i = 0; i < request->n_logit_bias; i++) {
        const gl_api_bias *entry = request->logit_bias[i];
        if (fabsf(entry->value) <= 100)
            continue;
        char label[32];
        snprintf(label, sizeof label, "logit_bias[%d]", entry->key);
        return gl_field_refuse("logit_bias", label, gl_decimal_of(entry->value).text, err);
    }
    GL_TRY(check_count("suppress_tokens", request->n_suppress_tokens, GL_MAX_STOP_TOKENS, err));
    return check_count("begin_suppress_tokens", request->n_begin_suppress_tokens,
                       GL_MAX_STOP_TOKENS, err);
}

static gl_status check_spans(const char *name, const int32_t *offsets, size_t count,
                             const gl_api_request *request, gl_error *err) {
    if (count > 0 && !request->prompt_set_case)
        return gl_fail(err, GL_INVALID_ARGUMENT, "%s needs prompt", name);
    if (count % 2)
        return gl_field_refuse(name, name, "of odd length", err);
    for (size_t i = 0; i < count; i++) {
        size_t at = (size_t)offsets[i], size = request->prompt.len;
        if (at <= size && (at == size || (request->prompt.data[at] & 0xC0) != 0x80) &&
            (i == 0 || offsets[i - 1] <= offsets[i]))
            continue;
        char label[48], shown[16];
        snprintf(label, sizeof label, "%s[%zu]", name, i);
        snprintf(shown, sizeof shown, "%d", offsets[i]);
        return gl_field_refuse(name, label, shown, err);
    }
    return GL_OK;
}

gl_status gl_fields_check(const gl_api_request *request, gl_error *err) {
    /* A newer client's field would change the answer, so it cannot be passed over. */
    if (request->base.n_unknown_fields > 0)
        return gl_fail(err, GL_INVALID_ARGUMENT, "field number %u is unknown to this server",
                       request->base.unknown_fields[0].tag);
    for (const field_rule *rule = rules; rule < rules + GL_COUNT(rules); rule++)
        if (rule->least < rule->most)
            GL_TRY(check_range(request, rule, err));
    GL_TRY(check_text("id", request->id, GL_MAX_ID_BYTES, err));
    GL_TRY(check_text("adapter", request->adapter, GL_MAX_ID_BYTES, err));
    GL_TRY(check_text("cache_salt", request->cache_salt, GL_MAX_ID_BYTES, err));
    if (request->prompt_set_case)
        GL_TRY(check_text("prompt", request->prompt, GL_MAX_PROMPT_BYTES, err));
    GL_TRY(check_spans("user_spans", request->user_spans, request->n_user_spans, request, err));
    GL_TRY(check_spans("assistant_spans", request->assistant_spans, request->n_assistant_spans,
                       request, err));
    GL_TRY(check_biases(request, err));
    GL_TRY(check_count("messages", request->n_messages, GL_MAX_MESSAGES, err));
    for (size_t i = 0; i < request->n_messages; i++)
        GL_TRY(check_message(i, request->messages[i], err));
    if (request->chat_template_kwargs.len > 0 && request->n_messages == 0)
        return gl_fail(err, GL_INVALID_ARGUMENT, "chat_template_kwargs needs messages");
    GL_TRY(check_count("stop", request->n_stop, GL_MAX_STOPS, err));
    for (size_t i = 0; i < request->n_stop; i++)
        GL_TRY(check_stop(i, request->stop[i], err));
    return check_count("stop_token_ids", request->n_stop_token_ids, GL_MAX_STOP_TOKENS, err);
}

gl_status gl_token_ids_check(const char *name, const int32_t *ids, size_t count, uint32_t vocab,
                             gl_error *err) {
    for (size_t i = 0; i < count; i++)
        if (ids[i] < 0 || (uint32_t)ids[i] >= vocab)
            return gl_fail(err, GL_INVALID_ARGUMENT,
                           "%s[%zu] is %d, but the vocabulary has %u tokens (ids 0 to %u)", name, i,
                           ids[i], vocab, vocab - 1);
    return GL_OK;
}

bool gl_id_is_valid(ProtobufCBinaryData id) {
    gl_error unused;
    return check_text("id", id, GL_MAX_ID_BYTES, &unused) == GL_OK;
}
