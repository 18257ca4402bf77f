#include "base/text.h"

#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "base/memory.h"

/* Returns where the new bytes go. */
static char *extend(gl_text_buffer *buffer, size_t size) {
    if (buffer->size + size >= buffer->capacity) {
        buffer->capacity = 2 * (buffer->size + size) + 16;
        buffer->bytes = gl_resize(buffer->bytes, buffer->capacity, 1);
    }
    buffer->size += size;
    buffer->bytes[buffer->size] = '\0';
    return buffer->bytes + buffer->size - size;
}

void gl_text_append(gl_text_buffer *buffer, gl_text text) {
    char *end = extend(buffer, text.size);
    if (text.size)
        memcpy(end, text.bytes, text.size);
}

void gl_text_append_copies(gl_text_buffer *buffer, char byte, size_t count) {
    memset(extend(buffer, count), byte, count);
}

void gl_text_append_character(gl_text_buffer *buffer, int32_t code_point) {
    uint8_t bytes[4];
    size_t size = utf8proc_encode_char(code_point, bytes);
    gl_text_append(buffer, (gl_text){(char *)bytes, size});
}

int32_t gl_text_next(gl_text text, size_t *offset) {
    int32_t code_point;
    utf8proc_ssize_t size =
        utf8proc_iterate((const uint8_t *)text.bytes + *offset, text.size - *offset, &code_point);
    if (size <= 0)
        return -1;
    *offset += size;
    return code_point;
}

size_t gl_text_ascii_size(gl_text text) {
    size_t size = 0;
    for (uint64_t eight; size + sizeof eight <= text.size; size += sizeof eight) {
        memcpy(&eight, text.bytes + size, sizeof eight);
        if (eight & 0x8080808080808080)
            break;
    }
    while (size < text.size && (uint8_t)text.bytes[size] < 0x80)
        size++;
    return size;
}

size_t gl_text_valid_size(gl_text text) {
    size_t size = 0;
    while (size < text.size)
        if ((uint8_t)text.bytes[size] < 0x80)
            size += gl_text_ascii_size(gl_text_slice(text, size, text.size));
        else if (gl_text_next(text, &size) < 0)
            break;
    return size;
}

int32_t gl_text_previous(gl_text text, size_t *offset) {
    do
        --*offset;
    while ((text.bytes[*offset] & 0xC0) == 0x80);
    size_t start = *offset;
    return gl_text_next(text, &start);
}

void gl_traced_text_clear(gl_traced_text *traced) {
    free(traced->text.bytes);
    free(traced->origins.bytes);
    *traced = (gl_traced_text){0};
}

void gl_int_list_add(gl_int_list *list, int32_t value) {
    if (list->count == list->capacity) {
        list->capacity = 2 * list->capacity + 16;
        list->items = gl_resize(list->items, list->capacity, sizeof *list->items);
    }
    list->items[list->count++] = value;
}
