/* The four Unicode normal forms, and lower case. */
#include <stdlib.h>
#include <utf8proc.h>

#include "base/digest.h"
#include "base/memory.h"
#include "coordinator/text/tokenizer/internal.h"

/* Text is taken a piece at a time, since its characters take four bytes each on the way. */
enum { PIECE_BYTES = 1 << 14, MAX_RESULT_BYTES = 64 << 20, LONGEST_DECOMPOSITION = 18 };

static const struct {
    const char *type;
    utf8proc_option_t form; /* 0 for Lowercase */
} kinds[] = {
    {"NFC", UTF8PROC_COMPOSE},
    {"NFD", UTF8PROC_DECOMPOSE},
    {"NFKC", UTF8PROC_COMPOSE | UTF8PROC_COMPAT},
    {"NFKD", UTF8PROC_DECOMPOSE | UTF8PROC_COMPAT},
    {"Lowercase", 0},
};

struct gl_normalizer {
    gl_int_list forms; /* applied in turn */
};

static gl_status read_steps(gl_normalizer *normalizer, const json_t *json, gl_error *err) {
    if (gl_part_is(json, "Sequence")) {
        const json_t *steps = json_object_get(json, "normalizers");
        for (size_t i = 0; i < json_array_size(steps); i++)
            GL_TRY(read_steps(normalizer, json_array_get(steps, i), err));
        return GL_OK;
    }
    for (size_t i = 0; i < GL_COUNT(kinds); i++)
        if (gl_part_is(json, kinds[i].type)) {
            gl_int_list_add(&normalizer->forms, kinds[i].form);
            return GL_OK;
        }
    return gl_part_unsupported(json, "normalizer", err);
}

gl_status gl_normalizer_read(const json_t *json, gl_normalizer **out, gl_error *err) {
    *out = gl_alloc(1, sizeof **out);
    return json ? read_steps(*out, json, err) : GL_OK;
}

void gl_normalizer_destroy(gl_normalizer *normalizer) {
    if (normalizer)
        free(normalizer->forms.items);
    free(normalizer);
}

uint64_t gl_normalizer_digest(uint64_t digest, const gl_normalizer *normalizer) {
    for (size_t i = 0; i < normalizer->forms.count; i++)
        for (size_t kind = 0; kind < GL_COUNT(kinds); kind++)
            if ((int32_t)kinds[kind].form == normalizer->forms.items[i])
                digest = gl_digest_string(digest, kinds[kind].type);
    return digest;
}

static gl_int_list expand(gl_text text, utf8proc_option_t form) {
    enum { I_WITH_DOT = 0x130, COMBINING_DOT = 0x307 };
    gl_int_list characters = {0};
    for (size_t at = 0; at < text.size;) {
        int32_t c = gl_text_next(text, &at);
        int32_t parts[LONGEST_DECOMPOSITION] = {utf8proc_tolower(c), COMBINING_DOT};
        utf8proc_ssize_t count =
            form ? utf8proc_decompose_char(c, parts, LONGEST_DECOMPOSITION, form, NULL)
                 : 1 + (c == I_WITH_DOT);
        for (utf8proc_ssize_t i = 0; i < GL_MIN(count, LONGEST_DECOMPOSITION); i++)
            gl_int_list_add(&characters, parts[i]);
    }
    return characters;
}

static int mark_class(int32_t c) {
    return utf8proc_get_property(c)->combining_class;
}

/* A counting sort by class. The sort in utf8proc is quadratic in the length of the run. */
static void sort_marks(int32_t *marks, size_t count) {
    size_t starts[257] = {0};
    int32_t *unsorted = gl_duplicate(marks, count, sizeof *marks);
    for (size_t i = 0; i < count; i++)
        starts[mark_class(unsorted[i]) + 1]++;
    for (size_t i = 1; i < GL_COUNT(starts); i++)
        starts[i] += starts[i - 1];
    for (size_t i = 0; i < count; i++)
        marks[starts[mark_class(unsorted[i])]++] = unsorted[i];
    free(unsorted);
}

static void order_marks(gl_int_list *characters) {
    for (size_t start = 0, end; start < characters->count; start = end + 1) {
        for (end = start; end < characters->count && mark_class(characters->items[end]);)
            end++;
        if (end - start > 1)
            sort_marks(characters->items + start, end - start);
    }
}

/* utf8proc 2.8 swallows U+11A7 after a Hangul syllable, so each run ends before one. */
static void append_composed(gl_text_buffer *out, gl_int_list *characters, utf8proc_option_t form) {
    for (size_t start = 0, end; start < characters->count; start = end) {
        for (end = start + 1; end < characters->count && characters->items[end] != 0x11A7;)
            end++;
        int32_t *run = characters->items + start;
        utf8proc_ssize_t count = utf8proc_normalize_utf32(run, end - start, form | UTF8PROC_STABLE);
        for (utf8proc_ssize_t i = 0; i < count; i++)
            gl_text_append_character(out, run[i]);
    }
}

/* Whether no form joins a character to those before it, or moves it among them. Beyond marks, only
 * Hangul's vowels and finals are joined, and some letters of the scripts from U+10000. */
static bool starts_afresh(int32_t c) {
    int32_t parts[LONGEST_DECOMPOSITION] = {c};
    utf8proc_decompose_char(c, parts, LONGEST_DECOMPOSITION, UTF8PROC_DECOMPOSE | UTF8PROC_COMPAT,
                            NULL);
    c = parts[0];
    return utf8proc_category_string(c)[0] != 'M' && !(c >= 0x1160 && c < 0x1200) &&
           !(c >= 0x10000 && c < 0x1F000);
}

static size_t first_piece_size(gl_text text) {
    size_t size = GL_MIN(text.size, PIECE_BYTES);
    while (size < text.size && (text.bytes[size] & 0xC0) == 0x80)
        size++;
    for (size_t next = size; size < text.size && !starts_afresh(gl_text_next(text, &next));)
        size = next;
    return size;
}

static gl_status apply_form(utf8proc_option_t form, gl_text text, gl_text_buffer *out,
                            gl_error *err) {
    for (size_t size; text.size > 0; text = gl_text_slice(text, size, text.size)) {
        size = first_piece_size(text);
        gl_text piece = gl_text_slice(text, 0, size);
        if (form && gl_text_ascii_size(piece) == size) {
            gl_text_append(out, piece);
            continue;
        }
        gl_int_list characters = expand(piece, form);
        if (form)
            order_marks(&characters);
        append_composed(out, &characters, form);
        free(characters.items);
        if (out->size > MAX_RESULT_BYTES)
            return gl_fail(err, GL_INVALID_ARGUMENT, "the text is over %d bytes once normalised",
                           MAX_RESULT_BYTES);
    }
    return GL_OK;
}

gl_status gl_normalize(const gl_normalizer *normalizer, gl_text text, gl_text_buffer *out,
                       gl_error *err) {
    size_t count = normalizer->forms.count;
    if (count == 0)
        gl_text_append(out, text);
    gl_text_buffer before = {0};
    gl_status status = GL_OK;
    for (size_t i = 0; i < count && status == GL_OK; i++) {
        gl_text_buffer after = {0};
        status = apply_form(normalizer->forms.items[i], text, i + 1 == count ? out : &after, err);
        free(before.bytes);
        before = after;
        text = gl_text_of(&before);
    }
    free(before.bytes);
    return status;
}

/* At worst, three characters of four bytes each become one of two bytes. */
uint64_t gl_normalizer_shrinkage(const gl_normalizer *normalizer) {
    uint64_t ratio = 1;
    for (size_t i = 0; i < normalizer->forms.count; i++)
        ratio = GL_MIN(6 * ratio, UINT32_MAX);
    return ratio;
}
