#include "coordinator/api/request/tools.h"

#include <string.h>

#include "base/json.h"
#include "coordinator/api/request/fields.h"

enum { MAX_NAME_BYTES = 256 };

static json_t *parse(ProtobufCBinaryData text) {
    return json_loadb((const char *)text.data, text.len, JSON_REJECT_DUPLICATES, NULL);
}

static bool has_type(const json_t *object, const char *type) {
    const char *given = json_string_value(json_object_get(object, "type"));
    return given && strcmp(given, type) == 0;
}

/* The Responses API puts a function's fields beside its type. */
static json_t *function_of(json_t *tool) {
    return gl_json_field(tool, "function") ? json_object_get(tool, "function") : tool;
}

/* The model writes a name between quotes or tags, with no way to escape them. */
static bool is_name(const char *name) {
    for (const char *c = name; c && *c; c++)
        if ((uint8_t)*c <= ' ' || strchr("\"\\<>[]{}", *c))
            return false;
    return name && *name && strlen(name) <= MAX_NAME_BYTES;
}

static gl_status add_tool(json_t *tool, size_t index, gl_tools *out, gl_error *err) {
    if (!json_is_object(tool) || (gl_json_field(tool, "type") && !has_type(tool, "function")))
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "tools[%zu] must be an object whose type is \"function\"", index);
    json_t *function = function_of(tool);
    const char *name = json_string_value(json_object_get(function, "name"));
    const json_t *parameters = gl_json_field(function, "parameters");
    if (!is_name(name))
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "tools[%zu].function.name must have 1 to %d bytes, and no spaces, quotes, "
                       "backslashes or brackets",
                       index, MAX_NAME_BYTES);
    if (json_object_get(out->callable, name))
        return gl_fail(err, GL_INVALID_ARGUMENT, "tools has two functions named \"%s\"", name);
    if (parameters && (!json_is_object(parameters) ||
                       (gl_json_field(parameters, "type") && !has_type(parameters, "object"))))
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "tools[%zu].function.parameters must be the JSON Schema of an object",
                       index);
    json_object_set(out->callable, name, function);
    if (function == tool)
        json_object_del(function, "type");
    json_array_append_new(
        out->list, function == tool ? json_pack("{ss sO}", "type", "function", "function", tool)
                                    : json_incref(tool));
    return GL_OK;
}

static gl_status read_list(json_t *given, gl_tools *out, gl_error *err) {
    if (!json_is_array(given))
        return gl_field_refuse("tools", "tools", "not a list in valid JSON", err);
    if (json_array_size(given) == 0)
        return GL_OK;
    out->list = json_array();
    out->callable = json_object();
    for (size_t i = 0; i < json_array_size(given); i++)
        GL_TRY(add_tool(json_array_get(given, i), i, out, err));
    return GL_OK;
}

static gl_status add_chosen(json_t *tool, const json_t *offered, json_t *chosen, gl_error *err) {
    const char *name = json_string_value(json_object_get(function_of(tool), "name"));
    if (!name || (gl_json_field(tool, "type") && !has_type(tool, "function")))
        return gl_field_refuse("tool_choice", "tool_choice", "something else", err);
    if (json_object_set(chosen, name, json_object_get(offered, name)) != 0)
        return gl_fail(err, GL_INVALID_ARGUMENT, "tool_choice names \"%s\", which is not in tools",
                       name);
    return GL_OK;
}

/* The choice is one function, or `allowed_tools`: some functions and a mode. */
static gl_status read_chosen(json_t *choice, json_t *chosen, gl_tools *out, gl_error *err) {
    if (!has_type(choice, "allowed_tools")) {
        out->is_required = out->is_single = true;
        return add_chosen(choice, out->callable, chosen, err);
    }
    if (gl_json_field(choice, "allowed_tools"))
        choice = json_object_get(choice, "allowed_tools");
    const char *mode = json_string_value(json_object_get(choice, "mode"));
    const json_t *allowed = json_object_get(choice, "tools");
    out->is_required = mode && strcmp(mode, "required") == 0;
    if (!mode || (!out->is_required && strcmp(mode, "auto") != 0) || !json_array_size(allowed))
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "tool_choice.allowed_tools must have some tools, and the mode \"auto\" or "
                       "\"required\"");
    for (size_t i = 0; i < json_array_size(allowed); i++)
        GL_TRY(add_chosen(json_array_get(allowed, i), out->callable, chosen, err));
    return GL_OK;
}

static bool spells(ProtobufCBinaryData text, const char *word) {
    return text.len == strlen(word) && memcmp(text.data, word, text.len) == 0;
}

static gl_status read_choice(ProtobufCBinaryData text, gl_tools *out, gl_error *err) {
    if (text.len == 0 || spells(text, "auto"))
        return GL_OK;
    out->is_required = spells(text, "required");
    if (out->is_required)
        return out->list
                   ? GL_OK
                   : gl_fail(err, GL_INVALID_ARGUMENT, "tool_choice \"required\" needs tools");
    json_t *choice = parse(text), *chosen = spells(text, "none") ? NULL : json_object();
    gl_status status = chosen ? read_chosen(choice, chosen, out, err) : GL_OK;
    json_decref(choice);
    json_decref(out->callable);
    out->callable = chosen;
    return status;
}

gl_status gl_tools_read(const gl_api_request *request, gl_tools *out, gl_error *err) {
    *out = (gl_tools){.is_single =
                          request->parallel_tool_calls_set_case && !request->parallel_tool_calls};
    if (request->tools.len > 0) {
        json_t *given = parse(request->tools);
        gl_status status = read_list(given, out, err);
        json_decref(given);
        GL_TRY(status);
    }
    if (out->list && request->n_messages == 0)
        return gl_fail(err, GL_INVALID_ARGUMENT, "tools needs messages");
    return read_choice(request->tool_choice, out, err);
}

bool gl_tools_names_one(const gl_api_request *request) {
    json_t *choice = parse(request->tool_choice);
    bool is_named = choice && !has_type(choice, "allowed_tools");
    json_decref(choice);
    return is_named;
}

void gl_tools_clear(gl_tools *tools) {
    json_decref(tools->list);
    json_decref(tools->callable);
    *tools = (gl_tools){0};
}
