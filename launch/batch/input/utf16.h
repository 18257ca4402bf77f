/* utf16.h: a batch file's bytes as UTF-8. Windows PowerShell saves UTF-16. */
#ifndef GL_LAUNCH_BATCH_INPUT_UTF16_H
#define GL_LAUNCH_BATCH_INPUT_UTF16_H
#include <iconv.h>
#include <stdbool.h>

#include "base/status.h"
#include "base/text.h"

/* Starts zeroed. */
typedef struct {
    enum { GL_ENCODING_UNKNOWN, GL_ENCODING_UTF8, GL_ENCODING_UTF16 } encoding;
    iconv_t converter;
    gl_text_buffer held, text; /* the bytes that await more, and the last call's answer */
} gl_utf16;

/* Takes the file's next bytes, or none at its end. *text lasts until the next call. A broken
 * character comes out as invalid UTF-8, so that it fails only its own line. */
gl_status gl_utf16_push(gl_utf16 *decoder, gl_text bytes, gl_text *text, gl_error *err);
void gl_utf16_clear(gl_utf16 *decoder);

#endif
