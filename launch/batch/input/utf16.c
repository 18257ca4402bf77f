#include "launch/batch/input/utf16.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

/* Without a byte-order mark, the first character is ASCII, so UTF-16 has one zero byte. */
static const char *name_wide_encoding(const char first[2]) {
    if (memcmp(first, "\xFF\xFE", 2) == 0 || (first[0] > 0 && first[1] == 0))
        return "UTF-16LE";
    if (memcmp(first, "\xFE\xFF", 2) == 0 || (first[0] == 0 && first[1] > 0))
        return "UTF-16BE";
    return NULL;
}

static gl_status choose_encoding(gl_utf16 *decoder, gl_error *err) {
    const char *wide = decoder->held.size < 2 ? NULL : name_wide_encoding(decoder->held.bytes);
    if (wide && (intptr_t)(decoder->converter = iconv_open("UTF-8", wide)) == -1)
        return gl_fail(err, GL_INVALID_ARGUMENT, "this system has no converter for %s", wide);
    decoder->encoding = wide ? GL_ENCODING_UTF16 : GL_ENCODING_UTF8;
    return GL_OK;
}

static void convert(gl_utf16 *decoder, bool at_end) {
    char *next = decoder->held.bytes;
    size_t left = decoder->held.size;
    for (bool needs_more = false; left > 0 && !needs_more;) {
        char piece[4096], *end = piece;
        size_t room = sizeof piece;
        int fault = iconv(decoder->converter, &next, &left, &end, &room) == (size_t)-1 ? errno : 0;
        gl_text_append(&decoder->text, (gl_text){piece, end - piece});
        needs_more = fault == EINVAL && !at_end;
        if (fault && fault != E2BIG && !needs_more) {
            size_t unit = GL_MIN(left, 2);
            gl_text_append(&decoder->text, (gl_text){"\xFF", 1});
            next += unit;
            left -= unit;
        }
    }
    memmove(decoder->held.bytes, next, left);
    decoder->held.size = left;
}

gl_status gl_utf16_push(gl_utf16 *decoder, gl_text bytes, gl_text *text, gl_error *err) {
    *text = bytes;
    if (decoder->encoding == GL_ENCODING_UTF8)
        return GL_OK;
    gl_text_append(&decoder->held, bytes);
    if (decoder->encoding == GL_ENCODING_UNKNOWN && (decoder->held.size >= 2 || bytes.size == 0))
        GL_TRY(choose_encoding(decoder, err));
    decoder->text.size = 0;
    if (decoder->encoding == GL_ENCODING_UTF16)
        convert(decoder, bytes.size == 0);
    *text = gl_text_of(decoder->encoding == GL_ENCODING_UTF8 ? &decoder->held : &decoder->text);
    return GL_OK;
}

void gl_utf16_clear(gl_utf16 *decoder) {
    if (decoder->encoding == GL_ENCODING_UTF16)
        iconv_close(decoder->converter);
    free(decoder->held.bytes);
    free(decoder->text.bytes);
}
