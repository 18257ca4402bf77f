/* The formats here spell a call as the models' templates do, so that they take a model where it
 * would have gone anyway. */
#include "coordinator/api/request/tool_format.h"

#include <stdlib.h>

#include "base/json.h"
#include "base/memory.h"
#include "coordinator/text/reply/values.h"

/* References can give every parameter one long enum, so its values are counted wherever they are
 * written out. */
enum { MOST_LITERAL_BYTES = 4 << 20, BYTES_PER_LITERAL = 32 };

/* These four take over the JSON that they are given. */

static json_t *constant(json_t *text) {
    return json_pack("{ss so}", "type", "const_string", "value", text);
}

static json_t *combine(const char *type, json_t *elements) {
    return json_pack("{ss so}", "type", type, "elements", elements);
}

static json_t *tag(json_t *begin, json_t *content, json_t *end) {
    return json_pack("{ss so so so}", "type", "tag", "begin", begin, "content", content, "end",
                     end);
}

static json_t *json_of(json_t *schema) {
    return json_pack("{ss so}", "type", "json_schema", "json_schema", schema);
}

static json_t *any_text(void) {
    return json_pack("{ss}", "type", "any_text");
}

/* A parameter's schema is compiled apart from its tool's, so it takes the definitions along. */
static json_t *with_definitions(const json_t *parameters, json_t *schema) {
    static const char *const keywords[] = {"$defs", "definitions"};
    json_t *copy = json_copy(schema);
    for (size_t i = 0; i < GL_COUNT(keywords); i++)
        json_object_set(copy, keywords[i], json_object_get(parameters, keywords[i]));
    return copy;
}

static json_t *one_of(const json_t *literals) {
    json_t *choices = json_array();
    for (size_t i = 0; i < json_array_size(literals); i++) {
        json_t *literal = json_array_get(literals, i);
        char *spelling = json_dumps(literal, JSON_ENCODE_ANY);
        json_array_append_new(choices, constant(json_is_string(literal) ? json_incref(literal)
                                                                        : json_string(spelling)));
        free(spelling);
    }
    return combine("or", choices);
}

/* Returns NULL if that takes *literal_bytes past its limit. */
static json_t *pair_format(const gl_call_syntax *syntax, const json_t *parameters, const char *key,
                           json_t *schema, size_t *literal_bytes) {
    gl_allowed_values allowed = gl_values_allowed(parameters, gl_text_of_string(key));
    *literal_bytes += json_array_size(allowed.literals) * BYTES_PER_LITERAL +
                      json_dumpb(allowed.literals, NULL, 0, JSON_COMPACT);
    if (*literal_bytes > MOST_LITERAL_BYTES) {
        json_decref(allowed.literals);
        return NULL;
    }
    json_t *value = allowed.any_string   ? any_text()
                    : allowed.types == 0 ? one_of(allowed.literals)
                                         : json_of(with_definitions(parameters, schema));
    json_decref(allowed.literals);
    /* Free text runs up to the closing tag itself, so that it cannot hold one. */
    const char *gap = syntax->values_have_own_lines && !allowed.any_string ? "\n" : "";
    json_t *pair = tag(
        json_sprintf("%s%s%s\n%s", syntax->key.open, key, syntax->key.close, syntax->value.open),
        value, json_sprintf("%s%s", gap, syntax->value.close));
    return combine("sequence", json_pack("[oo]", pair, constant(json_string("\n"))));
}

static json_t *any_pairs(const gl_call_syntax *syntax) {
    json_t *key = tag(json_string(syntax->key.open), any_text(), json_string(syntax->key.close));
    json_t *value =
        tag(json_sprintf("\n%s", syntax->value.open), any_text(), json_string(syntax->value.close));
    return json_pack(
        "{ss so}", "type", "star", "content",
        combine("sequence", json_pack("[ooo]", key, value, constant(json_string("\n")))));
}

static bool refers_to_itself(const json_t *parameters) {
    char *text = json_dumps(parameters, JSON_COMPACT);
    bool found =
        text && (strstr(text, "\"$ref\":\"#\"") || strstr(text, "\"$ref\":\"#/properties"));
    free(text);
    return found;
}

/* Adds a pair for each property, in the schema's order. */
static gl_status add_pairs(const gl_call_syntax *syntax, const char *name, json_t *parameters,
                           json_t *pairs, size_t *literal_bytes, gl_error *err) {
    json_t *properties = json_object_get(parameters, "properties"), *schema;
    const json_t *listed = json_object_get(parameters, "required");
    const char *key =
        gl_schema_other_keyword(parameters, " type properties required additionalProperties ");
    if (key || refers_to_itself(parameters))
        return gl_fail(
            err, GL_INVALID_ARGUMENT,
            "tools: the parameters of \"%s\" have \"%s\", which cannot be enforced there "
            "in this model's format of calls",
            name, key ? key : "$ref");
    json_t *required = json_object();
    for (size_t i = 0; i < json_array_size(listed); i++) {
        key = json_string_value(json_array_get(listed, i));
        if (json_object_set(required, key, key ? json_object_get(properties, key) : NULL) != 0) {
            json_decref(required);
            return gl_fail(err, GL_INVALID_ARGUMENT,
                           "tools: required[%zu] of \"%s\" is not among its properties", i, name);
        }
    }
    json_object_foreach(properties, key, schema) {
        json_t *pair = pair_format(syntax, parameters, key, schema, literal_bytes);
        if (!pair) {
            json_decref(required);
            return gl_fail(err, GL_INVALID_ARGUMENT,
                           "tools: the enums are too large once each $ref is written out");
        }
        json_array_append_new(pairs,
                              json_object_get(required, key)
                                  ? pair
                                  : json_pack("{ss so}", "type", "optional", "content", pair));
    }
    json_decref(required);
    return GL_OK;
}

static json_t *object_format(json_t *parameters, bool is_strict) {
    if (is_strict && !parameters)
        return constant(json_string("{}"));
    json_t *schema = is_strict ? json_copy(parameters) : json_object();
    if (!json_object_get(schema, "$ref"))
        json_object_set_new(schema, "type", json_string("object"));
    return json_of(schema);
}

/* Unless the call `is_strict`, only its name and its tags are enforced. */
static gl_status add_call(const gl_call_syntax *syntax, const char *name, json_t *parameters,
                          bool is_strict, json_t *calls, size_t *literal_bytes, gl_error *err) {
    const char *open = syntax->call.open, *close = syntax->call.close, *gap = *open ? "\n" : "";
    if (syntax->arguments_key) {
        json_array_append_new(calls, tag(json_sprintf("%s%s{\"name\": \"%s\", \"%s\": ", open, gap,
                                                      name, syntax->arguments_key),
                                         object_format(parameters, is_strict),
                                         json_sprintf("}%s%s", gap, close)));
        return GL_OK;
    }
    gap = syntax->values_have_own_lines ? "\n" : "";
    json_t *pairs = json_pack("[o]", constant(json_string("\n")));
    json_array_append_new(
        calls,
        tag(json_sprintf("%s%s%s%s%s", open, gap, syntax->name.open, name, syntax->name.close),
            combine("sequence", pairs), json_sprintf("%s%s%s", syntax->pairs_close, gap, close)));
    if (is_strict)
        return add_pairs(syntax, name, parameters, pairs, literal_bytes, err);
    json_array_append_new(pairs, any_pairs(syntax));
    return GL_OK;
}

static bool is_strict(const json_t *function) {
    return json_is_true(json_object_get(function, "strict"));
}

gl_status gl_tool_format_add(const gl_tools *tools, const gl_call_syntax *syntax, json_t **format,
                             gl_error *err) {
    const char *name;
    json_t *function;
    bool is_needed = tools->is_required || tools->is_single || *format;
    json_object_foreach(tools->callable, name, function) {
        is_needed |= is_strict(function);
    }
    if (!is_needed)
        return GL_OK;
    json_t *calls = json_array(), *answer = *format;
    /* Llama's template takes one call a turn. */
    bool is_single = tools->is_single || !*syntax->call.open;
    if (!answer && !tools->is_required) {
        *format = json_pack("{ss s[s] so sb}", "type", "triggered_tags", "triggers",
                            *syntax->call.open ? syntax->call.open : "{\"name\": ", "tags", calls,
                            "stop_after_first", is_single);
    } else {
        *format = json_pack("{ss so ss sb sb}", "type", "tags_with_separator", "tags", calls,
                            "separator", "\n", "at_least_one", true, "stop_after_first", is_single);
        if (tools->is_required)
            json_decref(answer);
        else
            *format = combine("or", json_pack("[oo]", *format, answer));
    }
    size_t literal_bytes = 0;
    json_object_foreach(tools->callable, name, function) {
        GL_TRY(add_call(syntax, name, gl_json_field(function, "parameters"),
                        tools->is_required || is_strict(function), calls, &literal_bytes, err));
    }
    return GL_OK;
}
