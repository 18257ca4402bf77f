/* text.h: runs of bytes, UTF-8, and growing lists of token ids. */
#ifndef GL_BASE_TEXT_H
#define GL_BASE_TEXT_H
#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* Bytes that someone else owns. They may contain NUL. */
typedef struct {
    const char *bytes;
    size_t size;
} gl_text;

/* These two start zeroed, and grow. The owner frees `bytes` or `items`. */
typedef struct {
    char *bytes;
    size_t size, capacity;
} gl_text_buffer;

typedef struct {
    int32_t *items;
    size_t count, capacity;
} gl_int_list;

/* Who wrote a byte of a prompt that a chat template made. They are bits, so that sets are masks. */
enum {
    GL_FROM_TEMPLATE = 0,
    GL_FROM_ASSISTANT = 1, /* or the system turn */
    GL_FROM_USER = 2,      /* or a tool, or a variable */
};

/* Text, with a GL_FROM_ value in `origins` for each of its bytes. It starts zeroed, and grows. */
typedef struct {
    gl_text_buffer text, origins;
} gl_traced_text;

static inline gl_text gl_text_slice(gl_text text, size_t start, size_t end) {
    return (gl_text){text.bytes + start, end - start};
}

static inline gl_text gl_text_of(const gl_text_buffer *buffer) {
    return (gl_text){buffer->bytes, buffer->size};
}

static inline gl_text gl_text_of_string(const char *string) {
    return (gl_text){string, strlen(string)};
}

/* Also keeps a NUL after the buffer's last byte. */
void gl_text_append(gl_text_buffer *buffer, gl_text text);
void gl_text_append_copies(gl_text_buffer *buffer, char byte, size_t count);
void gl_text_append_character(gl_text_buffer *buffer, int32_t code_point);
/* Returns the character at *offset and steps over it. Invalid UTF-8 gives -1 and no step. */
int32_t gl_text_next(gl_text text, size_t *offset);
/* The size of the longest start of the text that is valid UTF-8. */
size_t gl_text_valid_size(gl_text text);
/* The size of the longest start of the text that is ASCII. */
size_t gl_text_ascii_size(gl_text text);
/* Returns the character before *offset and steps back over it. The text must be valid UTF-8. */
int32_t gl_text_previous(gl_text text, size_t *offset);
void gl_traced_text_clear(gl_traced_text *traced);
void gl_int_list_add(gl_int_list *list, int32_t value);

#endif
