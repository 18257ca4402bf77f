/* joined.h: takes apart files that were joined end to end, as by cat. FFmpeg would read the first
 * of most kinds, and pass over the others in silence. */
#ifndef GL_COORDINATOR_AUDIO_JOINED_H
#define GL_COORDINATOR_AUDIO_JOINED_H
#include <stdbool.h>

#include "base/status.h"
#include "base/text.h"

/* Moves the first file of `rest` into `part`, without its ID3 tags. It is empty at the end. */
gl_status gl_joined_next(gl_text *rest, gl_text *part, gl_error *err);
/* Whether the bytes start with a mark that is too long for bare samples to have by chance. */
bool gl_has_audio_header(gl_text bytes);

#endif
