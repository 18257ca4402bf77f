#include "coordinator/api/request/fields.h"

#include <assert.h>
#include <float.h>
#include <math.h>
#include <pthread.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>

#include "base/decimal.h"
#include "base/memory.h"
#include "base/text.h"
#include "kernels/ops.h"

static_assert(GL_MAX_TOP_LOGPROBS == 20, "the table and the manual spell this limit out");

#define FLAG "true or false"
#define IDS "a list of integers, each from 0 to the vocabulary's last id"
#define SPANS "a list of starts and ends in turn: ascending byte offsets of characters in prompt"

/* A sampling option has the same name in a request, in gl_sampling_params and in a checkpoint's
 * generation_config.json. */
// clang-format off
#define SAMPLING(member, neutral)                                                                  \
    .config_key = #member,                                                                         \
    .sampling = {true, _Generic((gl_sampling_params){0}.member, float: true, uint32_t: false),     \
                 offsetof(gl_sampling_params, member), (neutral)}
// clang-format on
/* Do not copy this to a new option: it would change every model's system_fingerprint. */
#define RELEASED_OPTION .in_vllm = true, .always_in_defaults = true

const gl_field gl_fields[] = {
    {"id", "a string or an integer", .longest = GL_MAX_ID_BYTES, .with_audio = true},
    {"prompt", "a string", .longest = GL_MAX_PROMPT_BYTES},
    {"prompt_ids", .expected = IDS},
    {"messages", "a list of objects, each with a role and a content that are strings",
     .longest = GL_MAX_MESSAGES},
    {"chat_template_kwargs", .expected = "an object, such as {\"enable_thinking\": false}"},
    {"tools", "a list of objects such as {\"type\": \"function\", \"function\": {\"name\": \"f\"}}",
     .longest = GL_MAX_JSON_BYTES},
    {"tool_choice",
     "\"none\", \"auto\", \"required\" or {\"type\": \"function\", \"function\": {\"name\": "
     "\"f\"}}",
     .longest = GL_MAX_JSON_BYTES},
    {"parallel_tool_calls", .expected = FLAG},
    {"separate_reasoning", .expected = FLAG},
    {"response_format", "an object, such as {\"type\": \"json_object\"}",
     .longest = GL_MAX_JSON_BYTES},
    {"structured_outputs", "an object, such as {\"choice\": [\"yes\", \"no\"]}",
     .longest = GL_MAX_JSON_BYTES},
    {"audio", "a string: the path of a file", .with_audio = true},
    {"attention", "\"full\", \"local:L,R\" or \"chunked:L,R\", with counts of frames",
     .with_audio = true},
    {"add_special_tokens", FLAG, .with_audio = true},
    {"truncate_prompt_tokens", "-1, or an integer from 1 to 2147483647", -1, .most = FLT_MAX},
    {"max_tokens", "an integer from 0 to the room left in the context", 0, FLT_MAX,
     .config_key = "max_new_tokens", .in_vllm = true},
    {"fill_context", .expected = FLAG},
    {"ignore_eos", FLAG, .in_vllm = true},
    {"stop", "a string or a list of strings", .longest = GL_MAX_STOPS, .config_key = "stop_strings",
     .in_vllm = true},
    {"stop_token_ids", IDS, .longest = GL_MAX_STOP_TOKENS, .in_vllm = true},
    {"include_stop_str_in_output", .expected = FLAG},
    {"min_tokens", "an integer from 0 to max_tokens", 0, FLT_MAX, .config_key = "min_new_tokens",
     .in_vllm = true},
    {"min_length", "an integer from 0 to 2147483647", 0, FLT_MAX, .config_key = "min_length"},
    {"max_length", "an integer from 1 to 2147483647", 1, FLT_MAX, .config_key = "max_length"},
    {"skip_special_tokens", FLAG, .in_vllm = true},
    {"logit_bias", "an object of token ids and numbers from -100 to 100, such as {\"17\": -5}",
     .longest = GL_MAX_LOGIT_BIASES, .in_vllm = true},
    {"suppress_tokens", IDS, .longest = GL_MAX_STOP_TOKENS, .config_key = "suppress_tokens"},
    {"begin_suppress_tokens", IDS, .longest = GL_MAX_STOP_TOKENS,
     .config_key = "begin_suppress_tokens"},
    {"user_spans", .expected = SPANS},
    {"assistant_spans", .expected = SPANS},
    {"temperature", "a number from 0 to 1000000", 0, 1e6F, SAMPLING(temperature, 1),
     RELEASED_OPTION},
    {"top_p", "a number above 0 and at most 1", FLT_TRUE_MIN, 1, SAMPLING(top_p, 1),
     RELEASED_OPTION},
    {"top_k", "an integer from -1 to 2147483647", -1, FLT_MAX, SAMPLING(top_k, 0), RELEASED_OPTION},
    {"min_p", "a number from 0 to 1", 0, 1, SAMPLING(min_p, 0), RELEASED_OPTION},
    {"seed", "an integer from -2^63 to 2^63 - 1", .in_vllm = true, .with_audio = true},
    /* The penalties are bounded so that no penalised logit overflows. */
    {"repetition_penalty", "a number from 0.001 to 1000", 0.001F, 1000,
     SAMPLING(repetition_penalty, 1), RELEASED_OPTION},
    {"presence_penalty", "a number from -2 to 2", -2, 2, SAMPLING(presence_penalty, 0),
     RELEASED_OPTION},
    {"frequency_penalty", "a number from -2 to 2", -2, 2, SAMPLING(frequency_penalty, 0),
     RELEASED_OPTION},
    {"logprobs", "an integer from 0 to 20", 0, GL_MAX_TOP_LOGPROBS, .in_vllm = true},
    {"prompt_logprobs", "an integer from 0 to 20", .most = GL_MAX_TOP_LOGPROBS},
    {"return_prompt_token_ids", .expected = FLAG},
    {"adapter", "a string: the name of an adapter that --lora loaded", .longest = GL_MAX_ID_BYTES},
    {"cache_salt", "a string", .longest = GL_MAX_ID_BYTES, .in_vllm = true, .with_audio = true},
};
const size_t gl_field_count = GL_COUNT(gl_fields);

const gl_field *gl_field_find(const char *name) {
    for (const gl_field *field = gl_fields; field < gl_fields + gl_field_count; field++)
        if (strcmp(field->name, name) == 0)
            return field;
    return NULL;
}

/* Every request reads most of these, so they are looked up by name only once. */
static const ProtobufCFieldDescriptor *descriptors[GL_COUNT(gl_fields)];

static void find_descriptors(void) {
    for (size_t i = 0; i < gl_field_count; i++) {
        descriptors[i] = protobuf_c_message_descriptor_get_field_by_name(
            &gramline__v1__request__descriptor, gl_fields[i].name);
        assert(descriptors[i]);
    }
}

const ProtobufCFieldDescriptor *gl_field_descriptor(const gl_field *field) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_descriptors);
    return descriptors[field - gl_fields];
}

static const void *value_of(const gl_api_request *request, const gl_field *field) {
    return (const char *)request + gl_field_descriptor(field)->offset;
}

/* This is a list's size_t count, or a oneof's uint32_t case. */
static const void *quantifier_of(const gl_api_request *request, const gl_field *field) {
    return (const char *)request + gl_field_descriptor(field)->quantifier_offset;
}

bool gl_field_is_set(const gl_api_request *request, const gl_field *field) {
    const ProtobufCFieldDescriptor *descriptor = gl_field_descriptor(field);
    if (descriptor->label == PROTOBUF_C_LABEL_REPEATED)
        return *(const size_t *)quantifier_of(request, field) > 0;
    if (descriptor->flags & PROTOBUF_C_FIELD_FLAG_ONEOF)
        return *(const uint32_t *)quantifier_of(request, field) == descriptor->id;
    const void *value = value_of(request, field);
    if (descriptor->type == PROTOBUF_C_TYPE_BYTES)
        return ((const ProtobufCBinaryData *)value)->len > 0;
    if (descriptor->type == PROTOBUF_C_TYPE_STRING)
        return **(char *const *)value;
    assert(descriptor->type == PROTOBUF_C_TYPE_BOOL); /* numbers are in oneofs */
    return *(const protobuf_c_boolean *)value;
}

gl_sampling_params gl_fields_sampling(const gl_api_request *request,
                                      const gl_api_request *defaults) {
    gl_sampling_params params = {0};
    for (const gl_field *field = gl_fields; field < gl_fields + gl_field_count; field++) {
        if (!field->sampling.is_option)
            continue;
        void *member = (char *)&params + field->sampling.offset;
        const gl_api_request *source = gl_field_is_set(request, field) ? request : defaults;
        if (gl_field_is_set(source, field))
            memcpy(member, value_of(source, field), sizeof(uint32_t));
        else if (field->sampling.is_float)
            *(float *)member = field->sampling.neutral;
        else
            *(uint32_t *)member = (uint32_t)field->sampling.neutral;
    }
    return params;
}

gl_status gl_field_refuse(const char *name, const char *label, const char *shown, gl_error *err) {
    const gl_field *field = gl_field_find(name);
    assert(field);
    return gl_fail(err, GL_INVALID_ARGUMENT, "%s is %s, but %s%smust be %s", label, shown,
                   strcmp(name, label) != 0 ? name : "", strcmp(name, label) != 0 ? " " : "",
                   field->expected);
}

/* Every field with a range is a float or an int32. */
static gl_status check_range(const gl_api_request *request, const gl_field *field, gl_error *err) {
    const void *value = value_of(request, field);
    bool is_float = gl_field_descriptor(field)->type == PROTOBUF_C_TYPE_FLOAT;
    float number = is_float ? *(const float *)value : (float)*(const int32_t *)value;
    if (number >= field->least && number <= field->most)
        return GL_OK;
    gl_decimal shown = gl_decimal_of(number);
    if (!is_float)
        snprintf(shown.text, sizeof shown.text, "%d", *(const int32_t *)value);
    return gl_field_refuse(field->name, field->name, shown.text, err);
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

static gl_status check_length(const gl_api_request *request, const gl_field *field, gl_error *err) {
    if (gl_field_descriptor(field)->label != PROTOBUF_C_LABEL_REPEATED)
        return check_text(field->name, *(const ProtobufCBinaryData *)value_of(request, field),
                          field->longest, err);
    size_t count = *(const size_t *)quantifier_of(request, field);
    if (count > field->longest)
        return gl_fail(err, GL_INVALID_ARGUMENT, "%s has %zu entries, but may have at most %zu",
                       field->name, count, field->longest);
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
    static const char *const roles[] = {"system", "developer", "user", "assistant", "tool"};
    for (size_t i = 0; i < GL_COUNT(roles); i++)
        if (role.len == strlen(roles[i]) && memcmp(role.data, roles[i], role.len) == 0)
            return true;
    return false;
}

static ProtobufCBinaryData bytes_of(const char *string) {
    return (ProtobufCBinaryData){strlen(string), (uint8_t *)string};
}

static gl_status check_call(const gl_api_tool_call *call, gl_error *err) {
    if (!call->function || !*call->function->name ||
        (*call->type && strcmp(call->type, "function") != 0))
        return gl_fail(err, GL_INVALID_ARGUMENT, "a call must be of a function that has a name");
    GL_TRY(check_text("id", call->id, GL_MAX_ID_BYTES, err));
    GL_TRY(check_text("name", bytes_of(call->function->name), GL_MAX_ID_BYTES, err));
    return check_text("arguments", call->function->arguments, GL_MAX_JSON_BYTES, err);
}

/* Some templates pass over a role that they do not know, and its message would be lost. */
static gl_status check_message(size_t index, const gl_api_message *message, gl_error *err) {
    const struct {
        const char *name;
        ProtobufCBinaryData text;
    } strings[] = {{"content", message->content},
                   {"reasoning_content", message->reasoning_content},
                   {"tool_call_id", message->tool_call_id},
                   {"name", bytes_of(message->name)}};
    if (message->base.n_unknown_fields > 0)
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "field number %u of messages[%zu] is unknown to this server",
                       message->base.unknown_fields[0].tag, index);
    if (!is_role(message->role))
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "messages[%zu].role must be \"system\", \"user\", \"assistant\" or \"tool\"",
                       index);
    for (size_t i = 0; i < GL_COUNT(strings); i++) {
        if (strings[i].text.len == 0)
            continue;
        char label[64];
        snprintf(label, sizeof label, "messages[%zu].%s", index, strings[i].name);
        GL_TRY(check_text(label, strings[i].text, GL_MAX_PROMPT_BYTES, err));
    }
    for (size_t i = 0; i < message->n_tool_calls; i++)
        if (check_call(message->tool_calls[i], err) != GL_OK)
            return gl_fail_within(err, "messages[%zu].tool_calls[%zu]", index, i);
    return GL_OK;
}

static gl_status check_biases(const gl_api_request *request, gl_error *err) {
    for (size_t i = 0; i < request->n_logit_bias; i++) {
        const gl_api_bias *entry = request->logit_bias[i];
        if (fabsf(entry->value) <= 100)
            continue;
        char label[32];
        snprintf(label, sizeof label, "logit_bias[%d]", entry->key);
        return gl_field_refuse("logit_bias", label, gl_decimal_of(entry->value).text, err);
    }
    return GL_OK;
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
    for (const gl_field *field = gl_fields; field < gl_fields + gl_field_count; field++)
        if (field->least < field->most && gl_field_is_set(request, field))
            GL_TRY(check_range(request, field, err));
    for (const gl_field *field = gl_fields; field < gl_fields + gl_field_count; field++)
        if (field->longest > 0 && gl_field_is_set(request, field))
            GL_TRY(check_length(request, field, err));
    GL_TRY(check_spans("user_spans", request->user_spans, request->n_user_spans, request, err));
    GL_TRY(check_spans("assistant_spans", request->assistant_spans, request->n_assistant_spans,
                       request, err));
    GL_TRY(check_biases(request, err));
    for (size_t i = 0; i < request->n_messages; i++)
        GL_TRY(check_message(i, request->messages[i], err));
    if (request->chat_template_kwargs.len > 0 && request->n_messages == 0)
        return gl_fail(err, GL_INVALID_ARGUMENT, "chat_template_kwargs needs messages");
    for (size_t i = 0; i < request->n_stop; i++)
        GL_TRY(check_stop(i, request->stop[i], err));
    return GL_OK;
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
