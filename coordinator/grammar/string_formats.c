#include "coordinator/grammar/string_formats.h"

#include <ctype.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "base/memory.h"

#define LEAP_YEAR "[12][0-9](0[48]|[2468][048]|[13579][26])|2000"
#define DATE                                                                                       \
    "([1-9][0-9]{3}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|"             \
    "(0[13578]|1[02])-31)|(" LEAP_YEAR ")-02-29)"
#define CLOCK "([01][0-9]|2[0-3]):[0-5][0-9]"
#define TIME CLOCK ":[0-5][0-9](\\.[0-9]{1,6})?(Z|[+-]" CLOCK ")"
#define BYTE "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
#define HEX(count) "[0-9a-f]{" #count "}"
#define HOST "([a-z0-9]([a-z0-9-]{0,30}[a-z0-9])?\\.){1,4}[a-z]{2,12}"
#define URI "https?://" HOST "(:[1-9][0-9]{0,3})?(/[A-Za-z0-9._~/?&=+,:@-]{0,96})?"
#define SOME "[0-9]{1,6}"

/* XGrammar's own patterns allow such values as February 31, and have no bound on their length. It
 * keeps the formats that have no pattern here. */
static const struct {
    const char *name, *pattern;
    json_int_t shortest, longest;
} FORMATS[] = {
    {"date", DATE, 10, 10},
    {"time", TIME, 9, 21},
    {"date-time", DATE "T" TIME, 20, 32},
    {"duration",
     "P(" SOME "[YMWD]|(" SOME "D)?T(" SOME "H(" SOME "M)?|(" SOME "M)?" SOME "S|" SOME "M))", 3,
     23},
    {"email", "[A-Za-z0-9_+-]{1,30}(\\.[A-Za-z0-9_+-]{1,30})?@" HOST, 6, 206},
    {"hostname", HOST, 4, 144},
    {"ipv4", "(" BYTE "\\.){3}" BYTE, 7, 15},
    {"uuid", HEX(8) "-" HEX(4) "-" HEX(4) "-" HEX(4) "-" HEX(12), 36, 36},
    {"uuid4", HEX(8) "-" HEX(4) "-4" HEX(3) "-[89ab]" HEX(3) "-" HEX(12), 36, 36},
    {"uri", URI, 11, 254},
    {"ipv6", NULL, 2, 45},
    {"uri-reference", NULL, 0, INT64_MAX},
    {"uri-template", NULL, 0, INT64_MAX},
    {"json-pointer", NULL, 0, INT64_MAX},
    {"relative-json-pointer", NULL, 1, INT64_MAX},
};

/* Any string is of these formats. */
static const char *const FREE_FORMATS[] = {"binary", "password", "path"};

/* Pydantic's pattern for a Decimal starts by looking ahead, which a grammar cannot do. */
static const char DECIMAL[] = "^(?!^[-+.]*$)[+-]?0*\\d*\\.?\\d*$";

static gl_status apply_format(json_t *schema, const char *name, json_int_t least, json_int_t most,
                              gl_error *err) {
    if (json_object_get(schema, "pattern"))
        return gl_fail(err, GL_INVALID_ARGUMENT, "format and pattern are not supported together");
    for (size_t i = 0; i < GL_COUNT(FORMATS); i++) {
        if (strcmp(name, FORMATS[i].name) != 0)
            continue;
        if (least > FORMATS[i].shortest || most < FORMATS[i].longest)
            return gl_fail(err, GL_INVALID_ARGUMENT,
                           "format %s is not supported with so tight a %s", name,
                           least > FORMATS[i].shortest ? "minLength" : "maxLength");
        if (FORMATS[i].pattern) {
            json_object_set_new(schema, "pattern", json_string(FORMATS[i].pattern));
            json_object_del(schema, "format");
        }
        return GL_OK;
    }
    return gl_fail(err, GL_INVALID_ARGUMENT, "format \"%s\" is not supported", name);
}

/* Returns the size of the class that starts the pattern, such as [a-z] or \d, or else 0. */
static size_t class_size(const char *pattern) {
    if (pattern[0] == '.' || isalnum((unsigned char)pattern[0]))
        return 1;
    if (pattern[0] == '\\')
        return pattern[1] && strchr("dDwWsS", pattern[1]) ? 2 : 0;
    for (size_t i = 1; pattern[0] == '[' && pattern[i];
         i += 1 + (pattern[i] == '\\' && pattern[i + 1]))
        if (pattern[i] == ']')
            return i + 1;
    return 0;
}

static gl_status bound_pattern(json_t *schema, const char *pattern, json_int_t least,
                               json_int_t most, gl_error *err) {
    pattern += *pattern == '^';
    size_t size = class_size(pattern);
    const char *rest = pattern + size;
    if (size == 0 || (*rest != '*' && *rest != '+') || (rest[1] && strcmp(rest + 1, "$") != 0))
        return gl_fail(err, GL_INVALID_ARGUMENT,
                       "minLength and maxLength go only with a pattern that repeats one class, as "
                       "^[a-z]+$ does; put the bounds in the pattern");
    least = GL_MAX(least, *rest == '+');
    json_object_set_new(schema, "pattern",
                        most == INT64_MAX
                            ? json_sprintf("%.*s{%lld,}", (int)size, pattern, least)
                            : json_sprintf("%.*s{%lld,%lld}", (int)size, pattern, least, most));
    return GL_OK;
}

gl_status gl_string_schema_simplify(json_t *schema, gl_error *err) {
    const char *format = json_string_value(json_object_get(schema, "format"));
    for (size_t i = 0; format && i < GL_COUNT(FREE_FORMATS); i++)
        if (strcmp(format, FREE_FORMATS[i]) == 0) {
            json_object_del(schema, "format");
            format = NULL;
        }
    const char *pattern = json_string_value(json_object_get(schema, "pattern"));
    json_t *longest = json_object_get(schema, "maxLength");
    json_int_t least = json_integer_value(json_object_get(schema, "minLength"));
    json_int_t most = longest ? json_integer_value(longest) : INT64_MAX;
    if (least > most)
        return gl_fail(err, GL_INVALID_ARGUMENT, "minLength is greater than maxLength");
    if (format)
        GL_TRY(apply_format(schema, format, least, most, err));
    else if (!pattern)
        return GL_OK;
    else if (least > 0 || longest)
        GL_TRY(bound_pattern(schema, pattern, least, most, err));
    else if (strcmp(pattern, DECIMAL) == 0)
        json_object_set_new(schema, "pattern", json_string("[+-]?[0-9]+(\\.[0-9]+)?"));
    json_object_del(schema, "minLength");
    json_object_del(schema, "maxLength");
    return GL_OK;
}
