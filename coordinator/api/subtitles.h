/* subtitles.h: timed words as SRT or WebVTT. */
#ifndef GL_COORDINATOR_API_SUBTITLES_H
#define GL_COORDINATOR_API_SUBTITLES_H
#include <stdbool.h>

#include "base/text.h"
#include "proto/inference.h"

/* Appends a whole file. Its cues are in order, never overlap, and end within the recording. */
void gl_put_subtitles(gl_text_buffer *out, const gl_api_update *result, bool is_vtt);

#endif
