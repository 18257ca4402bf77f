/* dump.c: writes a value as Python's str, repr or json.dumps does. Each byte that comes from a
 * string keeps that string's origin. */
#include <float.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <utf8proc.h>

#include "base/memory.h"
#include "coordinator/text/jinja/value.h"

typedef struct {
    gl_work *work;
    gl_dump_style style;
    gl_traced_text out;
    int level;
} dumper;

gl_value gl_float(gl_work *work, double number) {
    enum { COST = 1024, LEAST_FIXED = -4, MOST_FIXED = 15 };
    char text[32];
    if (!gl_work_spend(work, COST))
        return GL_UNDEFINED;
    int decimals = number > -DBL_MIN && number < DBL_MIN ? 0 : DBL_DIG - 1;
    while (snprintf(text, sizeof text, "%.*e", decimals, number) && strtod(text, NULL) != number)
        decimals++;
    const char *mark = strchr(text, 'e');
    int exponent = (int)strtol(mark + 1, NULL, 10);
    while (decimals > 0 && *--mark == '0')
        decimals--;
    char *shown = exponent < LEAST_FIXED || exponent > MOST_FIXED
                      ? gl_format("%.*e", decimals, number)
                      : gl_format("%.*f", GL_MAX(decimals - exponent, 1), number);
    return (gl_value){.kind = GL_V_FLOAT, .text = gl_text_of_string(gl_work_own(work, shown))};
}

static void put(dumper *d, const char *text) {
    gl_work_put(d->work, &d->out, gl_string(gl_text_of_string(text)));
}

static bool is_printable(int32_t c) {
    char category = utf8proc_category_string(c)[0];
    return c == ' ' || (category != 'C' && category != 'Z');
}

enum { ESCAPE_BYTES = 16 };

/* Returns false if the character stands for itself. */
static bool escape(const dumper *d, int32_t c, char quote, char out[ESCAPE_BYTES]) {
    const char specials[] = {quote, '\\', '\n', '\r', '\t', '\b', '\f'};
    const char letters[] = {quote, '\\', 'n', 'r', 't', 'b', 'f'};
    bool is_json = d->style.is_json;
    const char *special = c < 0x80 ? memchr(specials, c, sizeof specials - 2 * !is_json) : NULL;
    if (special)
        snprintf(out, ESCAPE_BYTES, "\\%c", letters[special - specials]);
    else if (is_json ? c >= ' ' && (c <= '~' || !d->style.only_ascii) : is_printable(c))
        return false;
    else if (c <= 0xFFFF)
        snprintf(out, ESCAPE_BYTES, c <= 0xFF && !is_json ? "\\x%02x" : "\\u%04x", (unsigned)c);
    else if (is_json)
        snprintf(out, ESCAPE_BYTES, "\\u%04x\\u%04x", (uint16_t)(0xD7C0 + (c >> 10)),
                 (uint16_t)(0xDC00 + (c & 0x3FF)));
    else
        snprintf(out, ESCAPE_BYTES, "\\U%08x", (unsigned)c);
    return true;
}

static void put_string(dumper *d, gl_value string) {
    gl_text text = string.text;
    bool is_double = d->style.is_json ||
                     (memchr(text.bytes, '\'', text.size) && !memchr(text.bytes, '"', text.size));
    const char *quote = is_double ? "\"" : "'";
    size_t done = 0;
    put(d, quote);
    for (size_t at = 0, next = 0; at < text.size && !d->work->failed; at = next) {
        char escaped[ESCAPE_BYTES], origins[ESCAPE_BYTES];
        if (!escape(d, gl_text_next(text, &next), *quote, escaped))
            continue;
        gl_work_put(d->work, &d->out, gl_substring(string, gl_text_slice(text, done, at)));
        gl_value piece = gl_string(gl_text_of_string(escaped));
        if (string.origins)
            piece.origins = memset(origins, string.origins[at], sizeof origins);
        gl_work_put(d->work, &d->out, piece);
        done = next;
    }
    gl_work_put(d->work, &d->out, gl_substring(string, gl_text_slice(text, done, text.size)));
    put(d, quote);
}

static void break_line(dumper *d) {
    if (d->style.indent < 0)
        return;
    put(d, "\n");
    for (int64_t i = 0; i < (int64_t)d->level * d->style.indent && !d->work->failed; i++)
        put(d, " ");
}

static void put_value(dumper *d, gl_value value);

static void put_items(dumper *d, gl_value value) {
    bool is_dict = value.kind == GL_V_DICT;
    put(d, is_dict ? "{" : "[");
    d->level++;
    for (size_t i = 0; i < value.count && !d->work->failed; i++) {
        bool follows_key = is_dict && i % 2;
        if (i > 0)
            gl_work_put(d->work, &d->out, d->style.separators[follows_key]);
        if (!follows_key)
            break_line(d);
        if (is_dict && !follows_key && d->style.is_json && value.items[i].kind != GL_V_STRING)
            gl_work_refuse(d->work, "%s as a key in JSON", gl_kind_name(value.items[i]));
        put_value(d, value.items[i]);
    }
    d->level--;
    if (value.count > 0)
        break_line(d);
    put(d, is_dict ? "}" : "]");
}

static void put_value(dumper *d, gl_value value) {
    bool is_json = d->style.is_json;
    if (!gl_work_descend(d->work))
        return;
    if (value.kind == GL_V_STRING)
        put_string(d, value);
    else if (value.kind == GL_V_DICT || value.kind == GL_V_LIST || (is_json && gl_is_list(value)))
        put_items(d, value);
    else if (is_json && value.kind == GL_V_NONE)
        put(d, "null");
    else if (is_json && value.kind == GL_V_BOOL)
        put(d, value.number ? "true" : "false");
    else if (gl_is_number(value) || value.kind == GL_V_FLOAT || value.kind == GL_V_NONE)
        gl_work_put(d->work, &d->out, gl_value_print(d->work, value));
    else
        gl_work_refuse(d->work, "%s as %s", gl_kind_name(value), is_json ? "JSON" : "text");
    d->work->depth--;
}

gl_value gl_value_dump(gl_work *work, gl_value value, gl_dump_style style) {
    if (style.separators[0].kind != GL_V_STRING) {
        style.separators[0] = gl_string(gl_text_of_string(style.indent < 0 ? ", " : ","));
        style.separators[1] = gl_string(gl_text_of_string(": "));
    }
    dumper d = {.work = work, .style = style};
    put_value(&d, value);
    return gl_seal_text(work, d.out);
}

gl_value gl_value_print(gl_work *work, gl_value value) {
    const char *text = "";
    if (value.kind == GL_V_STRING)
        return value;
    if (value.kind == GL_V_FLOAT)
        return gl_string(value.text);
    if (value.kind == GL_V_LIST || value.kind == GL_V_DICT)
        return gl_value_dump(work, value, (gl_dump_style){.indent = -1});
    if (value.kind == GL_V_NONE)
        text = "None";
    else if (value.kind == GL_V_BOOL)
        text = value.number ? "True" : "False";
    else if (value.kind == GL_V_INTEGER)
        text = gl_work_own(work, gl_format("%" PRId64, value.number));
    else if (value.kind != GL_V_UNDEFINED)
        gl_work_refuse(work, "%s as text", gl_kind_name(value));
    return gl_string(gl_text_of_string(text));
}
