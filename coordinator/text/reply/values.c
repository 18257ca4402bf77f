#include "coordinator/text/reply/values.h"

#include <stdlib.h>

#include "base/memory.h"

/* References may go in circles, so only this many of a parameter's schemas are visited. */
enum { MOST_VISITS = 256 };
enum {
    NUMBERS = 1 << JSON_INTEGER | 1 << JSON_REAL,
    BOOLEANS = 1 << JSON_TRUE | 1 << JSON_FALSE,
    ALL_TYPES = (2 << JSON_NULL) - 1,
};

const char *gl_schema_other_keyword(const json_t *schema, const char *known) {
    static const char annotations[] = " title description default examples deprecated readOnly "
                                      "writeOnly $comment $schema $defs definitions ";
    const char *keyword;
    const json_t *value;
    json_object_foreach((json_t *)schema, keyword, value) {
        char *word = gl_format(" %s ", keyword);
        bool is_other = !strstr(annotations, word) && !strstr(known, word);
        free(word);
        if (is_other)
            return keyword;
    }
    return NULL;
}

static const json_t *resolve(const json_t *root, const char *reference) {
    if (strncmp(reference, "#/", 2) != 0)
        return NULL;
    for (const char *at = reference + 1; *at; at += 1 + strcspn(at + 1, "/"))
        root = json_object_getn(root, at + 1, strcspn(at + 1, "/"));
    return root;
}

static void add_type(const char *name, bool is_plain, gl_allowed_values *allowed) {
    static const struct {
        const char *name;
        unsigned bits;
    } types[] = {{"string", 1 << JSON_STRING}, {"null", 1 << JSON_NULL}, {"integer", NUMBERS},
                 {"number", NUMBERS},          {"boolean", BOOLEANS},    {"array", 1 << JSON_ARRAY},
                 {"object", 1 << JSON_OBJECT}};
    unsigned bits = ALL_TYPES;
    for (size_t i = 0; name && i < GL_COUNT(types); i++)
        if (strcmp(name, types[i].name) == 0)
            bits = types[i].bits;
    allowed->any_string |= is_plain && (bits & 1 << JSON_STRING);
    if (is_plain && bits == 1 << JSON_NULL)
        json_array_append_new(allowed->literals, json_null());
    else
        allowed->types |= bits;
}

/* `is_plain` says that no enclosing schema constrains the value further. */
static void visit(const json_t *root, const json_t *schema, bool is_plain, int *visits,
                  gl_allowed_values *allowed) {
    const char *reference = json_string_value(json_object_get(schema, "$ref"));
    json_t *listed = json_object_get(schema, "enum"), *only = json_object_get(schema, "const");
    const json_t *type = json_object_get(schema, "type"), *parts = json_object_get(schema, "anyOf");
    if (!parts)
        parts = json_object_get(schema, json_object_get(schema, "oneOf") ? "oneOf" : "allOf");
    if (++*visits > MOST_VISITS) {
        allowed->types = ALL_TYPES;
    } else if (reference) {
        const json_t *target = resolve(root, reference);
        visit(root, target, is_plain && target && !gl_schema_other_keyword(schema, " $ref "),
              visits, allowed);
    } else if (only || json_array_size(listed) > 0) {
        is_plain &= !gl_schema_other_keyword(schema, only ? " type const " : " type enum ");
        for (size_t i = 0; i < (only ? 1 : json_array_size(listed)); i++) {
            json_t *value = only ? only : json_array_get(listed, i);
            json_array_append(allowed->literals, value);
            allowed->types |= is_plain ? 0 : 1U << json_typeof(value);
        }
    } else if (!type && json_array_size(parts) > 0) {
        is_plain &= !gl_schema_other_keyword(schema, " anyOf ");
        for (size_t i = 0; i < json_array_size(parts); i++)
            visit(root, json_array_get(parts, i), is_plain, visits, allowed);
    } else {
        is_plain &= !json_is_false(schema) && !gl_schema_other_keyword(schema, " type ");
        for (size_t i = 0; i < GL_MAX(json_array_size(type), 1); i++)
            add_type(json_string_value(json_is_array(type) ? json_array_get(type, i) : type),
                     is_plain, allowed);
    }
}

gl_allowed_values gl_values_allowed(const json_t *parameters, gl_text key) {
    const json_t *properties = json_object_get(parameters, "properties");
    const json_t *schema = json_object_getn(properties, key.bytes, key.size);
    if (!schema && json_is_object(json_object_get(parameters, "additionalProperties")))
        schema = json_object_get(parameters, "additionalProperties");
    gl_allowed_values allowed = {.literals = json_array()};
    visit(parameters, schema, true, &(int){0}, &allowed);
    return allowed;
}

void gl_value_put_string(gl_text text, gl_text_buffer *out) {
    json_t *string = json_stringn_nocheck(text.bytes, text.size);
    char *quoted = json_dumps(string, JSON_ENCODE_ANY);
    gl_text_append(out, gl_text_of_string(quoted));
    free(quoted);
    json_decref(string);
}

/* Qwen's template writes these three as Python does, so the model has learnt to. */
static gl_text respell(gl_text text) {
    static const char *const words[][2] = {{"True", "true"}, {"False", "false"}, {"None", "null"}};
    for (size_t i = 0; i < GL_COUNT(words); i++)
        if (text.size == strlen(words[i][0]) && memcmp(text.bytes, words[i][0], text.size) == 0)
            return gl_text_of_string(words[i][1]);
    return text;
}

void gl_value_put_json(const json_t *parameters, gl_text key, gl_text text, gl_text_buffer *out) {
    gl_allowed_values allowed = gl_values_allowed(parameters, key);
    json_t *as_string = json_stringn_nocheck(text.bytes, text.size);
    unsigned types = allowed.types;
    bool is_listed = false;
    for (size_t i = 0; i < json_array_size(allowed.literals); i++) {
        const json_t *literal = json_array_get(allowed.literals, i);
        is_listed |= json_equal(literal, as_string);
        types |= json_is_string(literal) ? 0 : 1U << json_typeof(literal);
    }
    types |= types & NUMBERS ? NUMBERS : 0;
    types &= allowed.any_string ? ~(1U << JSON_STRING) : ~0U;

    gl_text json = respell(text);
    json_t *value = json_loadb(json.bytes, json.size,
                               JSON_DECODE_ANY | JSON_ALLOW_NUL | JSON_DECODE_INT_AS_REAL, NULL);
    if (value && !is_listed && (types >> json_typeof(value) & 1))
        gl_text_append(out, json);
    else
        gl_value_put_string(text, out);
    json_decref(value);
    json_decref(as_string);
    json_decref(allowed.literals);
}
