/* tokenizer.h: byte-level BPE as a Hugging Face tokenizer.json describes it. */
#ifndef GL_TOKENIZER_H
#define GL_TOKENIZER_H
#include "base/status.h"
#include "coordinator/text.h"

/* Threads: a loaded tokenizer never changes, so any number of threads may use it at once. */
typedef struct gl_tokenizer gl_tokenizer;

/* Reads the tokenizer.json in `folder`. Where there is none, it succeeds and *out is NULL.
 * A damaged file, or a part that is not supported, is refused by name. */
gl_status gl_tokenizer_load(const char *folder, gl_tokenizer **out, gl_error *err);
/* The same for a speech model, which never encodes. Tokens are the vocabulary's names as they are.
 */
gl_status gl_tokenizer_load_pieces(const char *folder, gl_tokenizer **out, gl_error *err);
/* Accepts NULL. */
void gl_tokenizer_destroy(gl_tokenizer *tokenizer);

/* Gives a prompt's ids: the template's leading tokens (BOS), then the text's, and never a trailing
 * EOS. Text that is not UTF-8 is refused. On success the caller frees *ids; *count may be 0.
 * The ids are the file's, so check them against the model's vocabulary. */
gl_status gl_tokenizer_encode(const gl_tokenizer *tokenizer, gl_text text, int32_t **ids,
                              size_t *count, gl_error *err);
/* How many of a prompt's ids are those leading tokens. */
size_t gl_tokenizer_leading_count(const gl_tokenizer *tokenizer);
/* A hash of all that decides ids and text, but for the chat template. How the files spell it does
 * not count, and result files keep it, so it must be the same in every release. NULL gives 0. */
uint64_t gl_tokenizer_digest(const gl_tokenizer *tokenizer);
/* The chat template that was beside the file; see chat.h. */
const struct gl_chat *gl_tokenizer_chat(const gl_tokenizer *tokenizer);
/* The bytes that `id` adds to generated text, which need not be whole UTF-8. They are empty for a
 * special token, and for any id that has no token. */
gl_text gl_tokenizer_token(const gl_tokenizer *tokenizer, int32_t id);

#endif
