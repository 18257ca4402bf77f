#include "coordinator/api/request/json.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "base/memory.h"
#include "coordinator/api/request/fields.h"
#include "coordinator/api/request/unknown_field.h"

enum { PARSE_FLAGS = JSON_DECODE_ANY | JSON_ALLOW_NUL | JSON_REJECT_DUPLICATES, SHOWN_BYTES = 40 };

/* An object with this key stands in for a value that Jansson cannot read, and describes it. */
#define UNREADABLE "(unreadable)"

static bool is_separator(char c) {
    return c && strchr("{}[]:, \t\r\n", c);
}

/* The length of the string, word or separator at the start of `text`. */
static size_t token_size(gl_text text) {
    size_t size = 1;
    if (text.bytes[0] == '"') {
        while (size < text.size && text.bytes[size] != '"')
            size += text.bytes[size] == '\\' ? 2 : 1;
        return GL_MIN(size + 1, text.size);
    }
    while (!is_separator(text.bytes[0]) && size < text.size && !is_separator(text.bytes[size]))
        size++;
    return size;
}

/* Returns NULL for a token that Jansson can read. */
static json_t *describe_unreadable(gl_text token) {
    json_error_t fault;
    json_t *value = json_loadb(token.bytes, token.size, PARSE_FLAGS, &fault);
    if (value) {
        json_decref(value);
        return NULL;
    }
    if (json_error_code(&fault) == json_error_invalid_utf8)
        return json_string("not valid UTF-8");
    if (token.bytes[0] == '"')
        return json_string("not valid JSON (a bad escape, or a raw control character)");
    return json_stringn(token.bytes, GL_MIN(token.size, SHOWN_BYTES));
}

static json_t *parse_with_stand_ins(gl_text text) {
    gl_text_buffer mended = {0};
    while (text.size > 0) {
        gl_text token = gl_text_slice(text, 0, token_size(text));
        text = gl_text_slice(text, token.size, text.size);
        json_t *description = is_separator(token.bytes[0]) ? NULL : describe_unreadable(token);
        json_t *stand_in = description ? json_pack("{so}", UNREADABLE, description) : NULL;
        char *replacement = json_dumps(stand_in, 0);
        gl_text_append(&mended, replacement ? gl_text_of_string(replacement) : token);
        free(replacement);
        json_decref(stand_in);
    }
    json_t *value = json_loadb(mended.bytes, mended.size, PARSE_FLAGS, NULL);
    free(mended.bytes);
    if (json_is_object(value) && !json_object_get(value, UNREADABLE))
        return value;
    json_decref(value);
    return NULL;
}

gl_status gl_request_parse_json(gl_text text, json_t **object, gl_error *err) {
    json_error_t fault;
    *object = json_loadb(text.bytes, text.size, PARSE_FLAGS, &fault);
    if (!*object)
        *object = parse_with_stand_ins(text);
    if (!*object)
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "not valid JSON at column %d (%s); a line must be one whole object",
                       fault.column, fault.text);
    if (json_is_object(*object))
        return GL_OK;
    json_decref(*object);
    *object = NULL;
    return gl_fail(err, GL_INVALID_ARGUMENT,
                   "not a JSON object, such as {\"prompt\": \"Hello\"}, on a line of its own");
}

static gl_status refuse(const char *name, const char *label, const json_t *value, gl_error *err) {
    const char *shown = json_string_value(json_object_get(value, UNREADABLE));
    char scalar[SHOWN_BYTES + 1] = "";
    if (shown)
        return gl_field_refuse(name, label, shown, err);
    if (json_is_object(value) || json_is_array(value))
        shown = json_is_array(value) ? "a list" : "an object";
    else if (json_dumpb(value, scalar, SHOWN_BYTES, JSON_ENCODE_ANY | JSON_REAL_PRECISION(15)) <=
             SHOWN_BYTES)
        shown = scalar;
    else
        shown = "a string";
    return gl_field_refuse(name, label, shown, err);
}

/* Takes 4.0 too, which data frames write for 4, as far as a double holds every integer. */
static bool read_integer(const json_t *value, int64_t *integer) {
    double real = json_real_value(value);
    bool whole = json_is_real(value) && fabs(real) <= 0x1p53 && real == floor(real);
    *integer = whole ? (int64_t)real : json_integer_value(value);
    return whole || json_is_integer(value);
}

/* Returns whether `value` suits `type`. */
static bool read_value(const json_t *value, ProtobufCType type, void *place) {
    int64_t integer;
    switch (type) {
    case PROTOBUF_C_TYPE_BOOL:
        *(protobuf_c_boolean *)place = json_is_true(value);
        return json_is_boolean(value);
    case PROTOBUF_C_TYPE_FLOAT:
        if (!json_is_number(value) || fabs(json_number_value(value)) > FLT_MAX)
            return false;
        *(float *)place = (float)json_number_value(value);
        return true;
    case PROTOBUF_C_TYPE_INT64:
        return read_integer(value, place);
    case PROTOBUF_C_TYPE_INT32:
        if (!read_integer(value, &integer) || integer < INT32_MIN || integer > INT32_MAX)
            return false;
        *(int32_t *)place = (int32_t)integer;
        return true;
    case PROTOBUF_C_TYPE_BYTES:
        if (json_is_string(value))
            *(ProtobufCBinaryData *)place = (ProtobufCBinaryData){
                json_string_length(value),
                gl_duplicate(json_string_value(value), json_string_length(value), 1)};
        return json_is_string(value);
    case PROTOBUF_C_TYPE_STRING:
        if (!json_is_string(value) || strlen(json_string_value(value)) < json_string_length(value))
            return false;
        *(char **)place = gl_format("%s", json_string_value(value));
        return true;
    default:
        return false;
    }
}

/* Lists hold ids or text. One string counts as a list of one. */
static gl_status read_list(const json_t *value, const ProtobufCFieldDescriptor *field, char **items,
                           size_t *count, gl_error *err) {
    bool of_text = field->type == PROTOBUF_C_TYPE_BYTES, single = of_text && json_is_string(value);
    if (!single && !json_is_array(value))
        return refuse(field->name, field->name, value, err);
    size_t size = of_text ? sizeof(ProtobufCBinaryData) : sizeof(int32_t);
    *count = single ? 1 : json_array_size(value);
    *items = gl_alloc(*count, size);
    for (size_t i = 0; i < *count; i++) {
        const json_t *item = single ? value : json_array_get(value, i);
        if (!read_value(item, field->type, *items + i * size)) {
            char label[64];
            snprintf(label, sizeof label, "%s[%zu]", field->name, i);
            return refuse(field->name, label, item, err);
        }
    }
    return GL_OK;
}

/* The .proto has no type for any JSON value, so such a field crosses the wire as JSON text. */
static gl_status read_json(const char *name, const json_t *value, json_type type,
                           ProtobufCBinaryData *out, gl_error *err) {
    if (json_typeof(value) != type || json_object_get(value, UNREADABLE))
        return refuse(name, name, value, err);
    char *text = json_dumps(value, JSON_COMPACT);
    *out = (ProtobufCBinaryData){strlen(text), (uint8_t *)text};
    if (strstr(text, "{\"" UNREADABLE "\":"))
        return gl_fail(err, GL_INVALID_ARGUMENT, "%s holds a value that is not valid JSON", name);
    return GL_OK;
}

/* OpenAI's clients may cut the text into parts, which vLLM joins with line breaks. */
static gl_status read_content(const json_t *value, const char *label, ProtobufCBinaryData *out,
                              gl_error *err) {
    if (!json_is_array(value))
        return read_value(value, PROTOBUF_C_TYPE_BYTES, out)
                   ? GL_OK
                   : refuse("messages", label, value, err);
    gl_text_buffer joined = {0};
    for (size_t i = 0; i < json_array_size(value); i++) {
        const json_t *text = json_object_get(json_array_get(value, i), "text");
        const char *type = json_string_value(json_object_get(json_array_get(value, i), "type"));
        if (!json_is_string(text))
            return gl_fail(err, GL_INVALID_ARGUMENT,
                           "%s[%zu] must be {\"type\": \"text\", \"text\": \"...\"}%s%s", label, i,
                           type ? ", but is a part without text, of the type " : "",
                           type ? type : "");
        gl_text_append(&joined, (gl_text){"\n", i > 0});
        gl_text_append(&joined, (gl_text){json_string_value(text), json_string_length(text)});
        *out = (ProtobufCBinaryData){joined.size, (uint8_t *)joined.bytes};
    }
    return GL_OK;
}

/* Leaves *place alone if the member is null or absent. `owner` is the label of the object. */
static gl_status read_string(const json_t *object, const char *owner, const char *key,
                             ProtobufCType type, void *place, gl_error *err) {
    const json_t *value = gl_json_field(object, key);
    if (value && !read_value(value, type, place))
        return gl_fail(err, GL_INVALID_ARGUMENT, "%s.%s must be a valid string", owner, key);
    return GL_OK;
}

/* Other members are passed over, since clients save such things as `index` and `parsed_arguments`
 * with a call. The arguments are JSON text for OpenAI, and an object for transformers. */
static gl_status read_call(const json_t *object, const char *label, gl_api_tool_call *call,
                           gl_error *err) {
    const json_t *function = json_object_get(object, "function");
    const json_t *arguments = json_object_get(function, "arguments");
    gramline__v1__function_call__init(call->function = gl_alloc(1, sizeof *call->function));
    GL_TRY(read_string(object, label, "id", PROTOBUF_C_TYPE_BYTES, &call->id, err));
    GL_TRY(read_string(object, label, "type", PROTOBUF_C_TYPE_STRING, &call->type, err));
    GL_TRY(
        read_string(function, label, "name", PROTOBUF_C_TYPE_STRING, &call->function->name, err));
    if (json_is_object(arguments))
        return read_json("messages", arguments, JSON_OBJECT, &call->function->arguments, err);
    return read_string(function, label, "arguments", PROTOBUF_C_TYPE_BYTES,
                       &call->function->arguments, err);
}

static gl_status read_calls(const json_t *list, const char *owner, gl_api_message *message,
                            gl_error *err) {
    if (!json_is_array(list))
        return gl_fail(err, GL_INVALID_ARGUMENT, "%s.tool_calls must be a list", owner);
    message->tool_calls = gl_alloc(json_array_size(list), sizeof(gl_api_tool_call *));
    for (size_t i = 0; i < json_array_size(list); i++) {
        gl_api_tool_call *call = gl_alloc(1, sizeof *call);
        gramline__v1__tool_call__init(message->tool_calls[message->n_tool_calls++] = call);
        char label[112];
        snprintf(label, sizeof label, "%s.tool_calls[%zu]", owner, i);
        GL_TRY(read_call(json_array_get(list, i), label, call, err));
    }
    return GL_OK;
}

/* A reply that OpenAI's client saved has such keys as "refusal": null, and `parsed`, which repeats
 * its content. vLLM's newer name for `reasoning_content` is `reasoning`. */
static gl_status read_message(json_t *object, size_t index, gl_api_message *message,
                              gl_error *err) {
    char label[64];
    const char *name;
    json_t *value;
    snprintf(label, sizeof label, "messages[%zu]", index);
    if (!json_is_object(object) || json_object_get(object, UNREADABLE))
        return refuse("messages", label, object, err);
    json_object_foreach(object, name, value) {
        bool unset = json_is_null(value) || (json_is_array(value) && !json_array_size(value));
        if (!unset && strcmp(name, "parsed") != 0 && strcmp(name, "reasoning") != 0 &&
            !protobuf_c_message_descriptor_get_field_by_name(message->base.descriptor, name))
            return gl_fail(err, GL_INVALID_ARGUMENT,
                           "%s has \"%s\", which the server does not take; the Python client can "
                           "render any conversation",
                           label, name);
    }
    read_value(json_object_get(object, "role"), PROTOBUF_C_TYPE_BYTES, &message->role);
    GL_TRY(read_string(object, label, "name", PROTOBUF_C_TYPE_STRING, &message->name, err));
    GL_TRY(read_string(object, label, "tool_call_id", PROTOBUF_C_TYPE_BYTES, &message->tool_call_id,
                       err));
    name = gl_json_field(object, "reasoning") ? "reasoning" : "reasoning_content";
    GL_TRY(
        read_string(object, label, name, PROTOBUF_C_TYPE_BYTES, &message->reasoning_content, err));
    if ((value = gl_json_field(object, "tool_calls")))
        GL_TRY(read_calls(value, label, message, err));
    value = gl_json_field(object, "content");
    if (!value && message->n_tool_calls + message->reasoning_content.len > 0)
        return GL_OK;
    if (!value)
        return gl_fail(err, GL_INVALID_ARGUMENT, "%s has no content", label);
    snprintf(label, sizeof label, "messages[%zu].content", index);
    return read_content(value, label, &message->content, err);
}

static gl_status read_messages(const json_t *list, gl_api_request *request, gl_error *err) {
    if (!json_is_array(list))
        return refuse("messages", "messages", list, err);
    request->messages = gl_alloc(json_array_size(list), sizeof *request->messages);
    for (size_t i = 0; i < json_array_size(list); i++) {
        request->messages[request->n_messages++] = gl_alloc(1, sizeof **request->messages);
        gramline__v1__message__init(request->messages[i]);
        GL_TRY(read_message(json_array_get(list, i), i, request->messages[i], err));
    }
    return GL_OK;
}

/* JSON's keys are strings, so the token ids are written out in decimal. */
static gl_status read_biases(json_t *object, gl_api_request *request, gl_error *err) {
    if (!json_is_object(object) || json_object_get(object, UNREADABLE))
        return refuse("logit_bias", "logit_bias", object, err);
    request->logit_bias = gl_alloc(json_object_size(object), sizeof(gl_api_bias *));
    const char *key;
    json_t *value;
    json_object_foreach(object, key, value) {
        if (json_is_null(value)) /* a data frame gives every line the keys of all */
            continue;
        gl_api_bias *entry = gl_alloc(1, sizeof *entry);
        gramline__v1__request__logit_bias_entry__init(entry);
        request->logit_bias[request->n_logit_bias++] = entry;
        if (!*key || key[strspn(key, "0123456789")] || strlen(key) > 9)
            return gl_fail(err, GL_INVALID_ARGUMENT,
                           "logit_bias has the key \"%s\", which is not a token id", key);
        entry->key = (int32_t)strtol(key, NULL, 10);
        char label[32];
        snprintf(label, sizeof label, "logit_bias[%d]", entry->key);
        if (!read_value(value, PROTOBUF_C_TYPE_FLOAT, &entry->value))
            return refuse("logit_bias", label, value, err);
    }
    return GL_OK;
}

static gl_status read_field(const char *name, json_t *value, gl_api_request *request,
                            gl_error *err) {
    const ProtobufCFieldDescriptor *field =
        protobuf_c_message_descriptor_get_field_by_name(request->base.descriptor, name);
    if (!field)
        return gl_refuse_unknown_field(name, request->base.descriptor, NULL, 0, err);
    if (json_is_null(value))
        return GL_OK;
    void *place = (char *)request + field->offset;
    void *quantifier = (char *)request + field->quantifier_offset;
    if (place == &request->messages)
        return read_messages(value, request, err);
    if (place == &request->logit_bias)
        return read_biases(value, request, err);
    if (place == &request->tools)
        return read_json(name, value, JSON_ARRAY, place, err);
    if (place == &request->chat_template_kwargs || place == &request->response_format ||
        place == &request->structured_outputs ||
        (place == &request->tool_choice && !json_is_string(value)))
        return read_json(name, value, JSON_OBJECT, place, err);
    if (field->label == PROTOBUF_C_LABEL_REPEATED)
        return read_list(value, field, place, quantifier, err);
    if (!read_value(value, field->type, place))
        return refuse(name, name, value, err);
    if (field->flags & PROTOBUF_C_FIELD_FLAG_ONEOF)
        *(uint32_t *)quantifier = field->id;
    return GL_OK;
}

gl_status gl_request_from_json(json_t *object, gl_api_request **out, gl_error *err) {
    *out = gl_alloc(1, sizeof **out);
    gramline__v1__request__init(*out);
    const char *name;
    json_t *value;
    json_object_foreach(object, name, value) {
        if (read_field(name, value, *out, err) != GL_OK) {
            gl_message_free(*out);
            *out = NULL;
            return err->status;
        }
    }
    return GL_OK;
}
