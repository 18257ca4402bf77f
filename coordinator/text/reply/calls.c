/* Each function here takes what it reads off the front of a text. */
#include "coordinator/text/reply/calls.h"

#include <stdlib.h>

#include "base/memory.h"
#include "coordinator/text/reply/values.h"

/* Values are only checked here, so an integer of any length may pass as a real. */
enum { JSON_FLAGS = JSON_DECODE_ANY | JSON_ALLOW_NUL | JSON_DECODE_INT_AS_REAL };

static gl_text take(gl_text *text, size_t size) {
    gl_text taken = gl_text_slice(*text, 0, size);
    *text = gl_text_slice(*text, size, text->size);
    return taken;
}

static gl_text trim(gl_text text) {
    while (text.size > 0 && gl_is_blank(*text.bytes))
        take(&text, 1);
    while (text.size > 0 && gl_is_blank(text.bytes[text.size - 1]))
        text.size--;
    return text;
}

/* Takes `word` and the white space before it, if they come next. */
static bool accept(gl_text *text, const char *word) {
    gl_text rest = *text;
    while (*word && rest.size > 0 && gl_is_blank(*rest.bytes))
        take(&rest, 1);
    if (rest.size < strlen(word) || memcmp(rest.bytes, word, strlen(word)) != 0)
        return false;
    take(&rest, strlen(word));
    *text = rest;
    return true;
}

static bool take_between(gl_text *text, gl_tags tags, gl_text *inside) {
    if (!accept(text, tags.open))
        return false;
    const char *end = memmem(text->bytes, text->size, tags.close, strlen(tags.close));
    if (!end)
        return false;
    *inside = take(text, (size_t)(end - text->bytes));
    return accept(text, tags.close);
}

/* Returns NULL unless a JSON value comes next. */
static json_t *take_json(gl_text *text, gl_text *spelling) {
    json_error_t end;
    json_t *value = json_loadb(text->bytes, text->size, JSON_FLAGS | JSON_DISABLE_EOF_CHECK, &end);
    if (value)
        *spelling = trim(take(text, (size_t)end.position));
    return value;
}

static gl_tool_call *add_call(gl_tool_calls *calls) {
    calls->items = gl_make_room(calls->items, calls->count, sizeof *calls->items);
    calls->items[calls->count] = (gl_tool_call){0};
    return &calls->items[calls->count++];
}

/* Returns the tool, or NULL if there is none of that name. */
static const json_t *name_call(const json_t *tools, gl_text name, gl_tool_call *call) {
    const json_t *tool = json_object_getn(tools, name.bytes, name.size);
    free(call->name);
    call->name = tool ? gl_format("%.*s", (int)name.size, name.bytes) : NULL;
    return tool;
}

static gl_text text_of(const json_t *string) {
    return (gl_text){json_string_value(string), json_string_length(string)};
}

/* Some models put the object in a string, as OpenAI's API does. */
static bool set_arguments(const json_t *value, gl_text spelling, gl_tool_call *call) {
    if (json_is_string(value))
        spelling = text_of(value);
    json_t *object = json_loadb(spelling.bytes, spelling.size, JSON_FLAGS, NULL);
    bool is_object = json_is_object(object);
    json_decref(object);
    call->arguments.size = 0;
    gl_text_append(&call->arguments, spelling);
    return is_object;
}

/* An unknown member fails the call, since it may be an argument that would be lost. */
static bool take_member(const json_t *tools, gl_text *text, gl_tool_call *call) {
    gl_text key, spelling;
    json_t *value = take_between(text, (gl_tags){"\"", "\""}, &key) && accept(text, ":")
                        ? take_json(text, &spelling)
                        : NULL;
    if (!value)
        return false;
    char *word = gl_format("%.*s", (int)key.size, key.bytes);
    bool is_valid = strcmp(word, "type") == 0 || strcmp(word, "id") == 0;
    if (strcmp(word, "name") == 0)
        is_valid = json_is_string(value) && name_call(tools, text_of(value), call);
    else if (strcmp(word, "arguments") == 0 || strcmp(word, "parameters") == 0)
        is_valid = set_arguments(value, spelling, call);
    free(word);
    json_decref(value);
    return is_valid;
}

static bool take_object(const gl_call_syntax *syntax, const json_t *tools, gl_text *text,
                        gl_tool_call *call) {
    if (*syntax->call.open) /* without tags, a name alone is just an answer in JSON */
        gl_text_append(&call->arguments, gl_text_of_string("{}"));
    if (!accept(text, "{"))
        return false;
    do {
        if (!take_member(tools, text, call))
            return false;
    } while (accept(text, ","));
    return accept(text, "}") && call->name && call->arguments.size > 0;
}

static bool take_list(const gl_call_syntax *syntax, const json_t *tools, gl_text *text,
                      gl_tool_calls *calls) {
    do {
        if (!take_object(syntax, tools, text, add_call(calls)))
            return false;
    } while (accept(text, ","));
    return accept(text, "]");
}

static gl_text without_line_breaks(gl_text value) {
    take(&value, value.size > 0 && *value.bytes == '\n');
    value.size -= value.size > 0 && value.bytes[value.size - 1] == '\n';
    return value;
}

static bool take_pairs(const gl_call_syntax *syntax, const json_t *tools, gl_text *text,
                       gl_tool_call *call) {
    gl_text name, key, value;
    if (!*syntax->name.close) {
        const char *tag = memchr(text->bytes, '<', text->size);
        name = take(text, tag ? (size_t)(tag - text->bytes) : text->size);
    } else if (!take_between(text, syntax->name, &name)) {
        return false;
    }
    const json_t *tool = name_call(tools, trim(name), call);
    if (!tool)
        return false;
    gl_text_append(&call->arguments, gl_text_of_string("{"));
    for (gl_text rest = *text; take_between(&rest, syntax->key, &key); *text = rest) {
        if (!take_between(&rest, syntax->value, &value))
            return false;
        gl_text_append(&call->arguments, gl_text_of_string(call->arguments.size > 1 ? ", " : ""));
        gl_value_put_string(trim(key), &call->arguments);
        gl_text_append(&call->arguments, gl_text_of_string(": "));
        gl_value_put_json(json_object_get(tool, "parameters"), trim(key),
                          syntax->values_have_own_lines ? without_line_breaks(value) : value,
                          &call->arguments);
    }
    gl_text_append(&call->arguments, gl_text_of_string("}"));
    return accept(text, syntax->pairs_close);
}

bool gl_tool_calls_read(const gl_call_syntax *syntax, const json_t *tools, gl_text body,
                        gl_tool_calls *calls) {
    size_t before = calls->count;
    gl_text peeked = body;
    bool is_valid;
    if (accept(&body, "["))
        is_valid = take_list(syntax, tools, &body, calls);
    else if (syntax->arguments_key || accept(&peeked, "{"))
        is_valid = take_object(syntax, tools, &body, add_call(calls));
    else
        is_valid = take_pairs(syntax, tools, &body, add_call(calls));
    if (is_valid && trim(body).size == 0)
        return true;
    gl_tool_calls_cut(calls, before);
    return false;
}

void gl_tool_calls_cut(gl_tool_calls *calls, size_t kept) {
    for (; calls->count > kept; calls->count--) {
        free(calls->items[calls->count - 1].name);
        free(calls->items[calls->count - 1].arguments.bytes);
    }
    if (kept == 0) {
        free(calls->items);
        calls->items = NULL;
    }
}
