#include "coordinator/api/json_text.h"

#include <math.h>
#include <stdarg.h>
#include <stdbool.h>
#include <string.h>

#include "base/decimal.h"

void gl_put(gl_text_buffer *out, const char *piece) {
    gl_text_append(out, gl_text_of_string(piece));
}

void gl_put_format(gl_text_buffer *out, const char *format, ...) {
    char piece[256];
    va_list args;
    va_start(args, format);
    vsnprintf(piece, sizeof piece, format, args);
    va_end(args);
    gl_put(out, piece);
}

void gl_put_separator(gl_text_buffer *out, size_t index) {
    gl_put(out, index ? ", " : "");
}

/* Text that `is_json` already keeps its quotes and backslashes. */
static void put_printable(gl_text_buffer *out, gl_text text, bool is_json) {
    static const char special[] = "\"\\\n\r\t", letters[] = "\"\\nrt";
    for (size_t offset = 0; offset < text.size;) {
        int32_t c = gl_text_next(text, &offset);
        const char *escape = !is_json && c > 0 && c < 0x80 ? strchr(special, c) : NULL;
        if (c < 0) { /* an error may quote part of a character */
            offset++;
            gl_text_append_character(out, 0xFFFD);
        } else if (escape) {
            gl_put_format(out, "\\%c", letters[escape - special]);
        } else if (c < 0x20 || (c >= 0x7F && c < 0xA0) || c == 0x2028 || c == 0x2029) {
            /* Terminals obey these, or Python's splitlines breaks a line at them. */
            gl_put_format(out, "\\u%04x", (unsigned)c);
        } else {
            gl_text_append_character(out, c);
        }
    }
}

void gl_put_string(gl_text_buffer *out, gl_text text) {
    gl_put(out, "\"");
    put_printable(out, text, false);
    gl_put(out, "\"");
}

void gl_put_value(gl_text_buffer *out, const char *json) {
    put_printable(out, gl_text_of_string(json), true);
}

void gl_put_float(gl_text_buffer *out, float value) {
    gl_decimal decimal = gl_decimal_of(value);
    gl_put(out, isfinite(value) ? decimal.text : "null");
    if (isfinite(value) && !strpbrk(decimal.text, ".e"))
        gl_put(out, ".0");
}

void gl_put_integers(gl_text_buffer *out, const int32_t *values, size_t count) {
    gl_put(out, "[");
    for (size_t i = 0; i < count; i++)
        gl_put_format(out, i ? ", %d" : "%d", values[i]);
    gl_put(out, "]");
}
