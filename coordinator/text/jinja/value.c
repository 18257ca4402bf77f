#include "coordinator/text/jinja/value.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/memory.h"

enum { DEPTH_LIMIT = 200, ALLOCATION_COST = 32 };

gl_value gl_work_refuse(gl_work *work, const char *format, ...) {
    if (work->failed)
        return GL_UNDEFINED;
    char what[sizeof work->error.message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(what, sizeof what, format, arguments);
    va_end(arguments);
    work->failed = true;
    gl_fail(&work->error, GL_INVALID_ARGUMENT,
            "line %d of the chat template has %s, which the server does not know; render the "
            "template with the Python client",
            work->line, what);
    return GL_UNDEFINED;
}

bool gl_work_spend(gl_work *work, size_t amount) {
    work->spent += amount;
    if (work->spent > work->limit && !work->failed) {
        work->failed = true;
        gl_fail(&work->error, GL_INVALID_ARGUMENT,
                "the chat template takes too much time or memory on this conversation");
    }
    return !work->failed;
}

bool gl_work_descend(gl_work *work) {
    if (work->depth >= DEPTH_LIMIT)
        gl_work_refuse(work, "nesting over %d deep", DEPTH_LIMIT);
    bool allowed = gl_work_spend(work, sizeof(void *));
    work->depth += allowed;
    return allowed;
}

void *gl_work_own(gl_work *work, void *memory) {
    gl_work_spend(work, ALLOCATION_COST);
    work->owned = gl_make_room(work->owned, work->owned_count, sizeof *work->owned);
    work->owned[work->owned_count++] = memory;
    return memory;
}

gl_status gl_work_finish(gl_work *work, gl_error *err) {
    for (size_t i = 0; i < work->owned_count; i++)
        free(work->owned[i]);
    free(work->owned);
    if (!work->failed)
        return GL_OK;
    *err = work->error;
    return err->status;
}

void gl_work_put(gl_work *work, gl_traced_text *buffer, gl_value string) {
    size_t size = string.text.size, known = buffer->origins.size;
    bool traced = string.origins || known > 0;
    if (!gl_work_spend(work, size + (traced ? buffer->text.size + size - known : 0)))
        return;
    gl_text_append(&buffer->text, string.text);
    if (!traced)
        return;
    size_t own = buffer->text.size - known - (string.origins ? size : 0);
    gl_text_append_copies(&buffer->origins, GL_FROM_TEMPLATE, own);
    if (string.origins)
        gl_text_append(&buffer->origins, (gl_text){string.origins, size});
}

gl_value gl_string_from(gl_work *work, gl_text text, char origin) {
    gl_value value = gl_string(text);
    if (origin != GL_FROM_TEMPLATE && text.size > 0 && gl_work_spend(work, text.size))
        value.origins = memset(gl_work_own(work, gl_resize(NULL, text.size, 1)), origin, text.size);
    return value;
}

void gl_work_push(gl_work *work, gl_value_list *list, gl_value value) {
    if (!gl_work_spend(work, sizeof value))
        return;
    list->items = gl_make_room(list->items, list->count, sizeof value);
    list->items[list->count++] = value;
}

gl_value gl_seal_text(gl_work *work, gl_traced_text buffer) {
    gl_value value = gl_string((gl_text){gl_work_own(work, buffer.text.bytes), buffer.text.size});
    if (buffer.origins.bytes)
        value.origins = gl_work_own(work, buffer.origins.bytes);
    return value;
}

/* A failure may have left a dict's last key without its value. */
gl_value gl_seal_list(gl_work *work, gl_value_kind kind, gl_value_list list) {
    gl_work_own(work, list.items);
    return (gl_value){.kind = kind, .items = list.items, .count = work->failed ? 0 : list.count};
}

const char *gl_kind_name(gl_value value) {
    static const char *const names[] = {"an undefined value",
                                        "none",
                                        "a boolean",
                                        "an integer",
                                        "a string",
                                        "a list",
                                        "a tuple",
                                        "an iterator",
                                        "a dict",
                                        "a namespace",
                                        "a loop",
                                        "a macro",
                                        "a function",
                                        "a float",
                                        "an unknown value",
                                        "a missing argument"};
    return names[value.kind];
}

bool gl_is_among(gl_text word, const char *words) {
    for (size_t size; (size = strcspn(words, " ")) > 0; words += size + (words[size] == ' '))
        if (gl_same_text(word, (gl_text){words, size}))
            return true;
    return false;
}

static bool is_stripped(gl_text character, int32_t c, const gl_text *characters) {
    if (characters)
        return memmem(characters->bytes, characters->size, character.bytes, character.size);
    return (c >= '\t' && c <= '\r') || (c >= 0x1C && c <= ' ') || c == 0x85 || c == 0xA0 ||
           c == 0x1680 || (c >= 0x2000 && c <= 0x200A) || c == 0x2028 || c == 0x2029 ||
           c == 0x202F || c == 0x205F || c == 0x3000;
}

gl_text gl_text_strip(gl_text text, const gl_text *characters, bool left, bool right) {
    size_t start = 0, end = text.size;
    for (size_t next = start; left && start < end; start = next) {
        int32_t c = gl_text_next(text, &next);
        if (!is_stripped(gl_text_slice(text, start, next), c, characters))
            break;
    }
    for (size_t next = end; right && start < end; end = next) {
        int32_t c = gl_text_previous(text, &next);
        if (!is_stripped(gl_text_slice(text, next, end), c, characters))
            break;
    }
    return gl_text_slice(text, start, end);
}

bool gl_value_truth(gl_work *work, gl_value value) {
    if (value.kind == GL_V_LAZY)
        gl_work_refuse(work, "an iterator as a condition");
    if (gl_is_number(value))
        return value.number != 0;
    if (value.kind == GL_V_STRING)
        return value.text.size > 0;
    if (value.kind == GL_V_FLOAT)
        return !gl_is_among(value.text, "0.0 -0.0");
    if (gl_is_list(value) || value.kind == GL_V_DICT)
        return value.count > 0;
    return value.kind != GL_V_UNDEFINED && value.kind != GL_V_NONE && value.kind != GL_V_ABSENT;
}

gl_value gl_value_items(gl_work *work, gl_value value) {
    if (value.kind == GL_V_LAZY && value.index == GL_MARKED_SHARED)
        gl_work_refuse(work, "an iterator in a variable");
    if (gl_is_list(value) || value.kind == GL_V_LAZY)
        return (gl_value){.kind = GL_V_LIST, .items = value.items, .count = value.count};
    gl_value_list list = {0};
    if (value.kind == GL_V_DICT) {
        for (size_t i = 0; i < value.count; i += 2)
            gl_work_push(work, &list, value.items[i]);
    } else if (value.kind == GL_V_STRING) {
        for (size_t start = 0, end = 0; start < value.text.size && !work->failed; start = end) {
            gl_text_next(value.text, &end);
            gl_work_push(work, &list, gl_substring(value, gl_text_slice(value.text, start, end)));
        }
    } else if (value.kind != GL_V_UNDEFINED) {
        gl_work_refuse(work, "%s as a sequence", gl_kind_name(value));
    }
    return gl_seal_list(work, GL_V_LIST, list);
}

static bool same_items(gl_work *work, gl_value a, gl_value b) {
    bool is_dict = a.kind == GL_V_DICT;
    for (size_t i = is_dict; i < a.count; i += 1 + is_dict) {
        const gl_value *other = is_dict ? gl_value_find(work, b, a.items[i - 1]) : &b.items[i];
        if (!other || !gl_value_equal(work, a.items[i], *other))
            return false;
    }
    return true;
}

bool gl_value_equal(gl_work *work, gl_value a, gl_value b) {
    if (gl_is_number(a) && gl_is_number(b))
        return a.number == b.number;
    if (a.kind == GL_V_UNSURE || b.kind == GL_V_UNSURE)
        gl_work_refuse(work, "%.*s", GL_SHOWN((a.kind == GL_V_UNSURE ? a : b).text));
    if ((a.kind == GL_V_FLOAT && gl_is_number(b)) || (b.kind == GL_V_FLOAT && gl_is_number(a)))
        gl_work_refuse(work, "a comparison of a float");
    if (a.kind != b.kind)
        return false;
    if (a.kind == GL_V_STRING)
        return gl_same_text(a.text, b.text);
    if (a.kind == GL_V_UNDEFINED || a.kind == GL_V_NONE)
        return true;
    if (!gl_is_list(a) && a.kind != GL_V_DICT)
        gl_work_refuse(work, "a comparison of %s", gl_kind_name(a));
    if (!gl_work_descend(work))
        return false;
    bool same = a.count == b.count && same_items(work, a, b);
    work->depth--;
    return same;
}

const gl_value *gl_value_find(gl_work *work, gl_value dict, gl_value key) {
    if (key.kind > GL_V_STRING)
        gl_work_refuse(work, "%s as a key", gl_kind_name(key));
    gl_work_spend(work, dict.count);
    for (size_t i = 0; i + 1 < dict.count; i += 2)
        if (gl_value_equal(work, dict.items[i], key))
            return &dict.items[i + 1];
    return NULL;
}
