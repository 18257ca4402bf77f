#include "coordinator/text/plain_text.h"

#include <stdbool.h>

void gl_put_plain(gl_text_buffer *out, gl_text text, const char *spared) {
    for (size_t offset = 0; offset < text.size;) {
        int32_t c = gl_text_next(text, &offset);
        bool is_control = c < 0x20 || (c >= 0x7F && c < 0xA0) || c == 0x2028 || c == 0x2029;
        bool is_spared = c > 0 && c < 0x80 && strchr(spared, c);
        offset += c < 0;
        gl_text_append_character(out, c < 0 ? 0xFFFD : is_control && !is_spared ? ' ' : c);
    }
}
