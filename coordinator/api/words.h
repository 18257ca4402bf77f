/* words.h: the text and the timed words of a transcript's tokens. */
#ifndef GL_COORDINATOR_API_WORDS_H
#define GL_COORDINATOR_API_WORDS_H
#include "coordinator/scheduler/update.h"
#include "model/speech.h"

/* Starts zeroed. */
typedef struct {
    gl_text_buffer text;
    gl_word *words; /* they point into `text` */
    size_t count;
} gl_timed_text;

/* `seconds` is the recording's length, which no word passes. Without a tokenizer there is no text
 * and no word. */
gl_timed_text gl_timed_text_of(const gl_transcript *transcript, const gl_tokenizer *tokenizer,
                               const gl_speech_info *speech, double seconds);
void gl_timed_text_free(gl_timed_text *timed);

#endif
