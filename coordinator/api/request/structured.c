#include "coordinator/api/request/structured.h"

#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "coordinator/grammar/format.h"

static json_t *schema_format(json_t *schema) {
    return json_pack("{sssO}", "type", "json_schema", "json_schema", schema);
}

static json_t *object_format(void) {
    return json_pack("{sss{ss}}", "type", "json_schema", "json_schema", "type", "object");
}

static json_t *regex_format(const char *pattern) {
    return json_pack("{ssss}", "type", "regex", "pattern", pattern);
}

static gl_status parse(const char *bytes, size_t size, json_t **out, gl_error *err) {
    json_error_t error;
    *out = json_loadb(bytes, size, JSON_DECODE_ANY, &error);
    if (!*out)
        return gl_fail(err, GL_INVALID_ARGUMENT, "it is not JSON, at byte %d", error.position);
    return GL_OK;
}

/* `known` ends with NULL. */
static gl_status check_keys(json_t *object, const char *const *known, gl_error *err) {
    if (!json_is_object(object))
        return gl_fail(err, GL_INVALID_ARGUMENT, "it must be an object");
    const char *key;
    json_t *value;
    json_object_foreach(object, key, value) {
        const char *const *name = known;
        while (*name && strcmp(*name, key) != 0)
            name++;
        if (!*name && !json_is_null(value))
            return gl_fail(err, GL_INVALID_ARGUMENT, "\"%s\" is not supported", key);
    }
    return GL_OK;
}

/* A schema is enforced whatever `strict` says. */
static gl_status read_response_format(json_t *asked, json_t **format, gl_error *err) {
    GL_TRY(check_keys(asked, (const char *[]){"type", "json_schema", NULL}, err));
    const char *type = json_string_value(json_object_get(asked, "type"));
    json_t *described = gl_json_field(asked, "json_schema");
    if (type && !described && (strcmp(type, "text") == 0 || strcmp(type, "json_object") == 0)) {
        *format = strcmp(type, "text") == 0 ? NULL : object_format();
        return GL_OK;
    }
    if (!type || strcmp(type, "json_schema") != 0)
        return gl_fail(err, GL_INVALID_ARGUMENT, "type must be %s",
                       described ? "json_schema" : "text, json_object or json_schema");
    if (!gl_json_field(described, "schema"))
        return gl_fail(err, GL_INVALID_ARGUMENT, "json_schema.schema is missing");
    if (check_keys(described, (const char *[]){"name", "description", "schema", "strict", NULL},
                   err) != GL_OK)
        return gl_fail_within(err, "json_schema");
    *format = schema_format(gl_json_field(described, "schema"));
    return GL_OK;
}

static gl_status read_choice(const json_t *choices, json_t **format, gl_error *err) {
    gl_text_buffer pattern = {0};
    size_t i = 0;
    for (const char *choice; (choice = json_string_value(json_array_get(choices, i))); i++) {
        gl_text_append(&pattern, gl_text_of_string(i > 0 ? "|" : "("));
        for (; *choice; choice++) {
            if (strchr("\\^$.|?*+()[]{}", *choice))
                gl_text_append_copies(&pattern, '\\', 1);
            gl_text_append(&pattern, (gl_text){choice, 1});
        }
    }
    gl_text_append_copies(&pattern, ')', 1);
    if (i > 0 && i == json_array_size(choices))
        *format = regex_format(pattern.bytes);
    free(pattern.bytes);
    return *format ? GL_OK
                   : gl_fail(err, GL_INVALID_ARGUMENT, "choice must list one or more strings");
}

/* As in vLLM, a grammar is in Lark's syntax unless it has EBNF's sign. */
static gl_status read_grammar(const char *text, json_t **format, gl_error *err) {
    bool is_lark = !strstr(text, "::=");
    if (is_lark && strstr(text, "%json"))
        return gl_fail(err, GL_INVALID_ARGUMENT, "%%json in a grammar is not supported");
    *format = json_pack("{ssssss}", "type", "grammar", "grammar", text, "syntax",
                        is_lark ? "lark" : "ebnf");
    return GL_OK;
}

static gl_status read_schema(json_t *schema, json_t **format, gl_error *err) {
    if (!json_is_string(schema))
        json_incref(schema);
    else if (parse(json_string_value(schema), json_string_length(schema), &schema, err) != GL_OK)
        return gl_fail_within(err, "json");
    *format = schema_format(schema);
    json_decref(schema);
    return GL_OK;
}

/* Properties that a schema does not list are never written unless it asks for them, and there is
 * nothing to fall back to, so two of vLLM's flags change nothing. */
static gl_status read_structured_outputs(json_t *asked, json_t **format, gl_error *err) {
    GL_TRY(check_keys(asked,
                      (const char *[]){"json", "json_object", "choice", "regex", "grammar",
                                       "disable_any_whitespace", "disable_additional_properties",
                                       "disable_fallback", NULL},
                      err));
    bool is_object = false, is_compact = false;
    GL_TRY(gl_json_optional_flag(asked, "json_object", &is_object, err));
    GL_TRY(gl_json_optional_flag(asked, "disable_any_whitespace", &is_compact, err));
    json_t *schema = gl_json_field(asked, "json"), *choices = gl_json_field(asked, "choice");
    json_t *regex = gl_json_field(asked, "regex"), *grammar = gl_json_field(asked, "grammar");
    if (is_object + !!schema + !!choices + !!regex + !!grammar != 1)
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "give just one of json, json_object, choice, regex and grammar");
    if (choices)
        return read_choice(choices, format, err);
    if ((regex || grammar) && !json_is_string(regex ? regex : grammar))
        return gl_fail(err, GL_INVALID_ARGUMENT, "%s must be a string",
                       regex ? "regex" : "grammar");
    if (grammar)
        return read_grammar(json_string_value(grammar), format, err);
    if (schema)
        GL_TRY(read_schema(schema, format, err));
    else
        *format = regex ? regex_format(json_string_value(regex)) : object_format();
    if (is_compact && !regex)
        json_object_set_new(*format, "max_whitespace_cnt", json_integer(1));
    return GL_OK;
}

typedef gl_status format_reader(json_t *asked, json_t **format, gl_error *err);

static gl_status read_field(const char *name, ProtobufCBinaryData text, format_reader *read,
                            json_t **format, gl_error *err) {
    if (text.len == 0)
        return GL_OK;
    json_t *asked;
    gl_status status = parse((const char *)text.data, text.len, &asked, err);
    if (status == GL_OK)
        status = read(asked, format, err);
    json_decref(asked);
    return status == GL_OK ? GL_OK : gl_fail_within(err, "%s", name);
}

gl_status gl_structured_read(const gl_api_request *request, json_t **format, gl_error *err) {
    *format = NULL;
    GL_TRY(
        read_field("response_format", request->response_format, read_response_format, format, err));
    if (!*format || request->structured_outputs.len == 0)
        return read_field("structured_outputs", request->structured_outputs,
                          read_structured_outputs, format, err);
    json_decref(*format);
    *format = NULL;
    return gl_fail(err, GL_INVALID_ARGUMENT,
                   "give response_format or structured_outputs, but not both");
}

json_t *gl_format_after_thinking(json_t *format, const char *open, const char *close,
                                 bool is_open) {
    json_t *thoughts = json_pack("{sss[{sssss{ss}ss}o]}", "type", "sequence", "elements", "type",
                                 "tag", "begin", is_open ? "" : open, "content", "type", "any_text",
                                 "end", close, regex_format("\\n{0,2}"));
    if (!is_open)
        thoughts = json_pack("{ssso}", "type", "optional", "content", thoughts);
    return json_pack("{sss[oo]}", "type", "sequence", "elements", thoughts, format);
}

gl_status gl_structured_take(const gl_request_rules *rules, const gl_api_request *request,
                             const char *field, json_t *format, gl_request *out, gl_error *err) {
    if (!format)
        return GL_OK;
    const gl_engine_info *engine = rules->engine;
    gl_grammar_request whose = {
        .caller = rules->caller,
        .salt = {(const char *)request->cache_salt.data, request->cache_salt.len},
        .cancelled = rules->cancelled};
    gl_status status =
        engine->grammars
            ? gl_format_compile(engine->grammars, engine->tokenizer, engine->model->vocab, format,
                                whose, &out->matcher, err)
            : gl_fail(err, GL_INVALID_ARGUMENT,
                      "it needs a tokenizer.json, which this model lacks");
    json_decref(format);
    return status == GL_OK ? GL_OK : gl_fail_within(err, "%s", field);
}
