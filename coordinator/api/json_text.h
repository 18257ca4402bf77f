/* json_text.h: writes JSON piece by piece. Jansson prints floats as doubles, at twice the length,
 * and lets through characters that terminals obey. */
#ifndef GL_COORDINATOR_API_JSON_TEXT_H
#define GL_COORDINATOR_API_JSON_TEXT_H
#include <protobuf-c/protobuf-c.h>

#include "base/text.h"

static inline gl_text gl_text_of_field(ProtobufCBinaryData field) {
    return (gl_text){(const char *)field.data, field.len};
}

void gl_put(gl_text_buffer *out, const char *piece);
/* The piece must be under 256 bytes. */
void gl_put_format(gl_text_buffer *out, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
/* Writes the comma that goes before item `index` of a list, if it is not the first. */
void gl_put_separator(gl_text_buffer *out, size_t index);
/* Writes the text in quotes. Invalid UTF-8 becomes U+FFFD. */
void gl_put_string(gl_text_buffer *out, gl_text text);
/* Writes a value that is JSON already, and escapes the characters that terminals obey. */
void gl_put_value(gl_text_buffer *out, const char *json);
/* Writes a number that reads back as the same float32, or null if the value is not finite. */
void gl_put_float(gl_text_buffer *out, float value);
void gl_put_integers(gl_text_buffer *out, const int32_t *values, size_t count);

#endif
