/* subtitles.h: timed words as SRT or WebVTT. */
#ifndef GL_COORDINATOR_API_SUBTITLES_H
#define GL_COORDINATOR_API_SUBTITLES_H
#include <stdbool.h>

#include "base/text.h"
#include "proto/inference.h"

/* How many of the words, of which there is at least one, go in the first cue. */
size_t gl_words_in_cue(Gramline__V1__Word *const *words, size_t count);
/* Appends a whole file. Its cues are in order, never overlap, and end within the recording. */
void gl_put_subtitles(gl_text_buffer *out, const gl_api_update *result, bool is_vtt);

#endif
