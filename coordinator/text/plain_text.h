/* plain_text.h: makes a client's or a model's text safe to show on a terminal. */
#ifndef GL_COORDINATOR_TEXT_PLAIN_TEXT_H
#define GL_COORDINATOR_TEXT_PLAIN_TEXT_H
#include "base/text.h"

/* Appends text with a space for each line break, and for all else that a terminal obeys.
 * `spared` lists the ASCII characters that stay even so. */
void gl_put_plain(gl_text_buffer *out, gl_text text, const char *spared);

#endif
