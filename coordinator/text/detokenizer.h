/* detokenizer.h: turns one request's generated tokens into text, a token at a time. */
#ifndef GL_COORDINATOR_TEXT_DETOKENIZER_H
#define GL_COORDINATOR_TEXT_DETOKENIZER_H
#include <stdbool.h>

#include "coordinator/text/tokenizer/tokenizer.h"

/* Every piece is whole UTF-8, and invalid bytes become U+FFFD as they do in Hugging Face. Text that
 * may begin a stop string is held back. The text ends before the first stop string to be completed.
 * A special token that adds no text is seen only by the stop strings that hold all of its text.
 * A piece is followed by a NUL, may contain one, and lasts until the next call on its detokenizer.
 * Threads: one at a time for each detokenizer. */
typedef struct gl_detokenizer gl_detokenizer;

/* Copies `stops`, which are UTF-8; an empty one never matches. The tokenizer must outlive the
 * detokenizer. With a NULL tokenizer every piece is empty. */
gl_detokenizer *gl_detokenizer_create(const gl_tokenizer *tokenizer, char *const *stops,
                                      size_t stop_count);
/* Before the first token: whether special tokens add their text, whether the text ends after a stop
 * string and not before it, and how many tokens come before the first that may complete one. */
void gl_detokenizer_configure(gl_detokenizer *detokenizer, bool keeps_special_tokens,
                              bool keeps_stop, uint32_t min_tokens);
/* Makes these special tokens add their text in any case. The list must outlive the detokenizer. */
void gl_detokenizer_show(gl_detokenizer *detokenizer, gl_int_list shown);
/* Accepts NULL. */
void gl_detokenizer_destroy(gl_detokenizer *detokenizer);

/* Adds a token, and returns the text that it releases, which may be empty. */
gl_text gl_detokenizer_push(gl_detokenizer *detokenizer, int32_t id);
/* Whether a stop string has matched. After that every piece is empty. */
bool gl_detokenizer_stopped(const gl_detokenizer *detokenizer);
/* Releases what is still held. Call it when the request ends, for whatever reason. */
gl_text gl_detokenizer_finish(gl_detokenizer *detokenizer);

#endif
